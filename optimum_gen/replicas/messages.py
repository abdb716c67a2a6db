"""What passes between the driver and a replica. A request exists on both sides, and the replica's leads."""

from __future__ import annotations

import functools
from collections.abc import Callable
from collections.abc import Sequence as Listed
from typing import Any, NamedTuple

from optimum_gen.engine.beam import BeamSearch
from optimum_gen.engine.sequence import Sequence
from optimum_gen.engine.session import Stats
from optimum_gen.engine.state import RequestState, Scoring, TokenResult
from optimum_gen.errors import GenerationError
from optimum_gen.results import Completion, Score


class Submit(NamedTuple):
    key: int
    recipe: Callable[[Any], RequestState]
    known: list[int]  # the tokens that a replica made before it died


class Cancel(NamedTuple):
    key: int


class Call(NamedTuple):
    key: int | None  # None for a stage of starting
    function: Callable[[Any], Any]  # of the replica's `Copy`


class Progress(NamedTuple):
    """What a request has produced since its last."""

    key: int
    finished: bool
    failure: BaseException | None = None
    cached_tokens: int = 0
    tokens: Listed[int] = ()
    logprobs: Listed[float] = ()
    top_logprobs: Listed[dict[int, float]] = ()
    scores: Listed[Score] = ()
    completions: Listed[Completion] = ()  # in place of tokens, for one that is awaited


class Answer(NamedTuple):
    key: int | None
    value: Any


class Log(NamedTuple):
    name: str
    level: int
    text: str


class LastWords(NamedTuple):
    error: BaseException


Order = Submit | Cancel | Call
News = Progress | Answer | Log | LastWords | Stats


class Awaited(Sequence):
    """The driver's side of a text that comes whole, which spares it a second pass over each token."""

    found: Listed[Completion] = ()

    @classmethod
    def in_place_of(cls, sequence: Sequence) -> Awaited:
        kind = _AwaitedSearch if isinstance(sequence, BeamSearch) else Awaited
        twin = kind.__new__(kind)
        vars(twin).update(vars(sequence))
        return twin

    def recipe(self) -> Callable[[Any], RequestState]:
        return functools.partial(BeamSearch if self.is_beam else Sequence, self.prompt, self.params)

    def receive(self, completions: Listed[Completion]) -> None:
        self.found, best = completions, completions[0]
        self.token_ids, self.logprobs, self.top_logprobs = best.token_ids, best.logprobs or [], best.top_logprobs or []
        self.finish_reason, self.finished = best.finish_reason, True

    def take_text(self) -> str:
        return self.found[0].text if self.found else ""

    def completion(self) -> Completion:
        return self.found[0]

    def completions(self) -> list[Completion]:
        return list(self.found)


class _AwaitedSearch(Awaited, BeamSearch):
    """Warm-up tells a search by its class."""


def progress_of(key: int, request: RequestState, reported: int, is_live: bool) -> Progress:
    """On the replica. The driver has the first `reported` tokens."""
    common = key, request.finished, request.failure, request.cached_tokens
    is_answered = request.finished and not request.failure
    if isinstance(request, Sequence) and (request.is_beam or not is_live):
        return Progress(*common, completions=request.completions() if is_answered else [])
    if isinstance(request, Sequence):
        new = slice(reported, None)
        return Progress(*common, request.token_ids[new], request.logprobs[new], request.top_logprobs[new])
    assert isinstance(request, Scoring)
    return Progress(*common, scores=request.scores() if is_answered else [])


def catch_up(request: RequestState, progress: Progress) -> None:
    """On the driver. It makes a live text and finds its end itself, so none of that is lost with a replica."""
    request.note_cached(progress.cached_tokens)
    if isinstance(request, Awaited) and progress.completions:
        request.receive(progress.completions)
    elif isinstance(request, Sequence):
        for result in _results(progress.tokens, progress.logprobs, progress.top_logprobs):
            if not request.finished:
                request.num_sampled += 1
                request.accept(result)
    elif isinstance(request, Scoring):
        for score in progress.scores:
            request.accept(_results(request.continuation, score.token_logprobs, score.top_logprobs, score.is_greedy))
    if progress.failure is not None:
        request.fail(progress.failure)
    elif request.finished != progress.finished:
        request.fail(
            GenerationError("A replica and the driver disagree on where a text ends. Compare their tokenizers.")
        )


def _results(
    tokens: Listed[int], logprobs: Listed[float], top_logprobs: Listed[dict[int, float]] | None, is_greedy: bool = False
) -> list[TokenResult]:
    if not logprobs and not top_logprobs:
        return list(map(TokenResult, tokens))
    alternatives = [tuple(each.items()) for each in top_logprobs] if top_logprobs else [()] * len(tokens)
    details = zip(tokens, logprobs or [0.0] * len(tokens), alternatives, strict=True)
    return [TokenResult(*each, is_greedy) for each in details]
