"""What the scheduler needs of any request, and what it hands to the runner."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from optimum_gen.cache.pages import Copy, PageTable
from optimum_gen.cache.states import Move
from optimum_gen.engine.buckets import Shape, Span
from optimum_gen.results import Score
from optimum_gen.sampling import faults

if TYPE_CHECKING:
    from optimum_gen.engine.sequence import Sequence

ON_DEVICE = -1  # stands for a token that was picked, and is still on the device alone


class Work(NamedTuple):
    """One row of a step: `tokens` go into the request's cache, from position `start` on."""

    request: RequestState
    start: int
    tokens: list[int]
    length: int  # of the text that they are read in, which some RoPE variants depend on
    targets: list[int] | None = None  # when scoring, the token that follows each one
    move: Move | None = None  # of its recurrent state

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)


class Batch(NamedTuple):
    """One step, planned. A request's row here is neither its address in the cache nor its row in the sampler."""

    shape: Shape
    rows: dict[int, Work]
    picks: dict[int, Sequence]  # the rows that get a token, or whose beams get their options
    reads: dict[Sequence, int]  # how many of each one's tokens the host then waits for
    copies: list[Copy]
    column: int = 0  # of a draft. The model runs for the first, and the others use its logits


class TokenResult(NamedTuple):
    """One token as read from the device. `alternatives` lists the likeliest tokens, best first."""

    token: int
    logprob: float = 0.0
    alternatives: tuple[tuple[int, float], ...] = ()
    is_greedy: bool = False
    score: float = 0.0  # for a beam, the log-probability after penalties


class RequestState:
    def __init__(self, max_length: int, common_length: int, salt: str | None = None) -> None:
        self.max_length, self.common_length = max_length, common_length  # of a text; of what all its texts share
        self.salt = salt or ""  # it shares pages only with requests of the same
        self.adapter: str | None = None  # the name of its LoRA adapter
        self.cached_tokens = 0  # of its prompt, which it did not have to read
        self._has_started = False
        self.width = 1  # how many rows it needs
        self.table = PageTable()
        self.sampler_rows: list[int] = []
        self.finished = False
        self.failure: BaseException | None = None

    @property
    def length(self) -> int:
        """How much of the cache it needs by now."""
        return self.max_length - 1

    @property
    def slot_length(self) -> int:
        """The length to make its slot for by now, in a cache with a slot for each text."""
        return self.max_length

    def prefix(self) -> list[int]:
        """The known tokens whose logits it does not need, and so may find in the cache."""
        raise NotImplementedError

    def prefill_span(self) -> Span | None:
        """The known tokens that the model must read next, if there are any."""
        raise NotImplementedError

    def work(self, span: Span) -> Work:
        """The row that reads this much of them."""
        raise NotImplementedError

    def recipe(self) -> Callable[[Any], RequestState]:
        """Makes the same request from another rank's vocabulary. It can be pickled."""
        raise NotImplementedError

    def goes_on_from(self, work: Work) -> bool:
        """False if what it reads next will follow an earlier position, and so a recurrent state should stay there."""
        return True

    def tables(self) -> list[PageTable]:
        return [self.table]

    def note_cached(self, count: int) -> None:
        if not self._has_started:  # what it finds of its own after being set aside does not count
            self.cached_tokens, self._has_started = count, True

    def leave(self, trained_length: int | None) -> None:
        """It has lost its pages and its rows. Unless it has finished, it is read again later."""
        self.sampler_rows = []

    def fail(self, error: BaseException) -> None:
        self.failure, self.finished = error, True


Results = dict[RequestState, list[TokenResult]]  # new tokens, scored targets or a beam's options


class Scoring(RequestState):
    """Continuations of one context. The context is read once, and each continuation overwrites the last."""

    def __init__(
        self, context: list[int], continuations: list[list[int]], top_logprobs: int = 0, adapter: str | None = None
    ) -> None:
        super().__init__(len(context) + max(map(len, continuations)), len(context))
        self.context, self.continuations, self.top_logprobs = context, continuations, top_logprobs
        self.adapter = adapter
        self._shared = len(context) - 1  # the context's last token predicts each continuation's first
        self._results: list[list[TokenResult]] = [[]]

    @property
    def continuation(self) -> list[int]:
        """The one that is being scored."""
        return self.continuations[len(self._results) - 1]

    def prefix(self) -> list[int]:
        return self.context[:-1]

    def leave(self, trained_length: int | None) -> None:
        super().leave(trained_length)
        if not self.finished:
            self._results[-1] = []

    def prefill_span(self) -> Span:
        if self.table.length < self._shared:
            return Span(self.table.length, self._shared)
        return Span(self.table.length, self._shared + len(self.continuation), scored=True)

    def work(self, span: Span) -> Work:
        if not span.scored:
            return Work(self, span.start, self.context[span.start : span.stop], self.max_length - 1)
        text = (self.context[-1:] + self.continuation)[span.start - self._shared : span.stop - self._shared + 1]
        return Work(self, span.start, text[:-1], self._shared + len(self.continuation), text[1:])

    def goes_on_from(self, work: Work) -> bool:
        return work.stop < self._shared + len(self.continuation)

    def recipe(self) -> Callable[[Any], RequestState]:
        return partial(_scoring, (self.context, self.continuations, self.top_logprobs, self.adapter))

    def accept(self, results: list[TokenResult]) -> None:
        self._results[-1] += results
        if any(math.isnan(result.logprob) for result in results):
            self.fail(faults.explain(faults.NOT_FINITE))
        elif len(self._results[-1]) == len(self.continuation):
            self.finished = len(self._results) == len(self.continuations)
            self._results += [] if self.finished else [[]]
            self.table.length = self._shared

    def scores(self) -> list[Score]:
        count = self.top_logprobs
        return [
            Score(
                logprob=sum(result.logprob for result in results),
                is_greedy=all(result.is_greedy for result in results),
                token_logprobs=[result.logprob for result in results],
                top_logprobs=[dict(result.alternatives[:count]) for result in results] if count else None,
            )
            for results in self._results
        ]


def _scoring(arguments: tuple[Any, ...], _vocabulary: Any) -> Scoring:
    return Scoring(*arguments)
