"""Prefix caching: when a request takes its first pages from the pool, and when it publishes its own."""

import math

from optimum_gen.cache.pages import PageAllocator
from optimum_gen.engine.batch import Results
from optimum_gen.engine.state import RequestState
from optimum_gen.request import prefix_key

WORTH_A_WAIT = 16  # tokens
LONGEST_WAIT = 8  # times its own prefill, so that a common header does not hold a short chat behind a long one


class PrefixCache:
    """The scheduler's policy on shared prefixes.

    A prompt is published once a step has come out sound behind it, since a NaN would have reached that step.
    """

    def __init__(self, pages: PageAllocator, is_on: bool) -> None:
        self._pages, self._is_on = pages, is_on
        self._unpublished: dict[RequestState, list[int]] = {}  # their prefixes, oldest first
        self._unstarted: set[RequestState] = set()

    def admit(self, request: RequestState) -> None:
        if self._is_on:
            self._unpublished[request] = _key(request)
            self._unstarted.add(request)
            self._pages.match(request.table, self._unpublished[request], _scope(request))

    def may_start(self, request: RequestState) -> bool:
        """False while an older request prefills a prefix that this one would repeat. Else it takes its own."""
        if request not in self._unstarted:
            return True
        table, tokens = request.table, self._unpublished[request]
        rest = self._pages.match(table, tokens, _scope(request))
        gain = max(min(WORTH_A_WAIT, self._pages.size), self._pages.reuse_unit)
        start, stop = table.length, table.length + rest.length + gain
        for older, theirs in self._unpublished.items():
            if older is request or stop > len(tokens):
                break
            if (
                theirs[start:stop] == tokens[start:stop]
                and len(theirs) - older.table.length <= LONGEST_WAIT * max(len(tokens) - start, WORTH_A_WAIT)
                and _scope(older) == _scope(request)
                and theirs[:start] == tokens[:start]
            ):
                return False
        self._pages.copy_in(table, rest)
        self._unstarted.remove(request)
        request.note_cached(table.length)
        return True

    def note(self, results: Results) -> None:
        for request, tokens in results.items():
            if request in self._unpublished and all(
                each.token >= 0 and not math.isnan(each.logprob) for each in tokens
            ):
                self._pages.publish(request.table, self._unpublished.pop(request), _scope(request))

    def release(self, request: RequestState) -> None:
        """Call it while the request still holds its pages."""
        self._unstarted.discard(request)
        if self._unpublished.pop(request, None) is None and self._is_on and request.error is None:
            self._pages.publish(request.table, _key(request), _scope(request))


def _key(request: RequestState) -> list[int]:
    return prefix_key(request.cacheable_tokens(), request.images)


def _scope(request: RequestState) -> str:
    """Pages are shared only within one of these, since an adapter changes the keys and values."""
    return repr((request.adapter, request.salt))
