"""The state of a request that scores continuations."""

import math

from optimum_gen.cache.pages import PageAllocator
from optimum_gen.engine.batch import Results, TokenResult, Work
from optimum_gen.engine.shapes import Span
from optimum_gen.engine.state import RequestState
from optimum_gen.request import Output, Request, ScoreTask
from optimum_gen.results import Score
from optimum_gen.sampling import faults


class Scoring(RequestState):
    """Continuations of one prompt. The prompt is prefilled once, and each continuation overwrites the one before."""

    def __init__(self, request_id: int, request: Request) -> None:
        assert isinstance(request.task, ScoreTask)
        super().__init__(request_id, request)
        self._task = request.task
        self._shared = len(self.prompt) - 1  # the prompt's last token predicts each continuation's first
        self._scores: list[Score] = []
        self._results: list[TokenResult] = []  # of the current continuation

    @property
    def continuation(self) -> list[int]:
        """The one that is being scored."""
        return self._task.continuations[len(self._scores)]

    @property
    def earliest_start(self) -> int:
        return min(self.table.length, self._shared)

    def cacheable_tokens(self) -> list[int]:
        return self.prompt[:-1]

    def prefill_span(self) -> Span:
        if self.table.length < self._shared:
            return Span(self.table.length, self._shared)
        return Span(self.table.length, self._shared + len(self.continuation), scored=True)

    def work(self, span: Span) -> Work:
        if not span.scored:
            return Work(self, span.start, self.prompt[span.start : span.stop], self.max_length - 1)
        tokens = (self.prompt[-1:] + self.continuation)[span.start - self._shared : span.stop - self._shared + 1]
        return Work(self, span.start, tokens[:-1], self._shared + len(self.continuation), targets=tokens[1:])

    def goes_on_from(self, work: Work) -> bool:
        return work.stop < self._shared + len(self.continuation)

    def leave(self) -> None:
        super().leave()
        self._results = []

    def accept(self, results: Results, pages: PageAllocator) -> bool:
        if self not in results:
            return False
        self._results += results[self]
        if any(math.isnan(result.logprob) for result in results[self]):
            self.fail(faults.explain(faults.NOT_FINITE))
        elif len(self._results) == len(self.continuation):
            self._scores.append(self._score(self._results))
            self._results = []
            self.table.length = self._shared
            self.finished = len(self._scores) == len(self._task.continuations)
        return self.finished

    def output(self) -> Output:
        result = None if self.error else self._scores
        return Output(self.id, cached_tokens=self.cached_tokens, result=result, error=self.error)

    def _score(self, results: list[TokenResult]) -> Score:
        count = self._task.top_logprobs
        return Score(
            logprob=sum(result.logprob for result in results),
            is_greedy=all(result.is_greedy for result in results),
            token_logprobs=[result.logprob for result in results],
            top_logprobs=[dict(result.alternatives[:count]) for result in results] if count else None,
        )
