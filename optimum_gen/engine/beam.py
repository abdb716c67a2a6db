"""Beam search, by transformers' rules. The host ranks hypotheses, and each open one is a sequence in the KV cache."""

import math
from typing import NamedTuple

from optimum_gen.cache.pages import PageAllocator, PageTable
from optimum_gen.engine.batch import Results
from optimum_gen.engine.sequence import Sequence
from optimum_gen.engine.shapes import Span
from optimum_gen.engine.state import RopeLimits
from optimum_gen.errors import BannedError
from optimum_gen.request import Output, Request
from optimum_gen.sampling import faults
from optimum_gen.sampling.candidates import beam_candidates
from optimum_gen.text.vocabulary import Vocabulary


class Hypothesis(NamedTuple):
    score: float
    sequence: Sequence


class BeamSearch(Sequence):
    """The state of a request with several beams. It prefills the prompt itself, and its beams then decode."""

    def __init__(self, request_id: int, request: Request, vocabulary: Vocabulary, limits: RopeLimits) -> None:
        super().__init__(request_id, request, vocabulary, limits)
        self.num_beams = self.params.beams
        self._num_candidates = beam_candidates(self.num_beams, vocabulary.eos_ids)
        self._root = Sequence(request_id, request, vocabulary, limits)
        self._open: list[Hypothesis] = []
        self._closed: list[Hypothesis] = []  # best first, scored with the length penalty

    def sequences(self) -> list[Sequence]:
        """The open hypotheses. At first there is one: the prompt."""
        return [hypothesis.sequence for hypothesis in self._open] or [self]

    def tables(self) -> list[PageTable]:
        return [beam.table for beam in self.sequences()]

    def prefill_span(self) -> Span | None:
        return None if self._open else super().prefill_span()

    def leave(self) -> None:
        """The search has shown nothing yet, so after preemption it simply starts again."""
        for beam in (self, *self.sequences()):
            beam.sampler_rows = []
        if not self.finished:
            self._open, self._closed = [], []
            self.num_sampled = 0

    def accept(self, results: Results, pages: PageAllocator) -> bool:
        if self.sequences()[0] not in results:
            return False
        self._advance(results, pages)
        return True

    def output(self) -> Output:
        """Empty until the search ends, since no token is final before that."""
        if self.error or not self.finished:
            return Output(self.id, cached_tokens=self.cached_tokens, error=self.error)
        returned = [hypothesis.sequence for hypothesis in self._closed[: self.params.num_return_sequences]]
        return returned[0].output()._replace(result=[sequence.completion() for sequence in returned])

    def _advance(self, candidates: Results, pages: PageAllocator) -> None:
        """Extend the beams by their best candidates. A child shares its parent's pages."""
        parents = self._open or [Hypothesis(0.0, self)]
        parent_tables = self.tables()
        ranked = [(score + token.score, beam, token) for score, beam in parents for token in candidates[beam]]
        if any(math.isnan(token.logprob) for _, _, token in ranked):
            self.fail(faults.explain(faults.NOT_FINITE))
            return
        ranked.sort(key=lambda entry: -entry[0])
        self.num_sampled += 1
        self._root.cached_tokens = self.cached_tokens
        survivors: list[Hypothesis] = []
        for rank, (score, beam, token) in enumerate(ranked[: self._num_candidates]):
            if len(survivors) == self.num_beams or score == -math.inf:
                break
            child = (self._root if beam is self else beam).fork()
            child.num_sampled += 1
            child.append(token)
            if not child.finished:
                child.table = pages.fork(beam.table)
                child.sampler_rows = [self.sampler_rows[len(survivors)]]
                survivors.append(Hypothesis(score, child))
            elif rank < self.num_beams:
                self._closed.append(Hypothesis(self._normalized(score, self.num_sampled), child))
        for table in parent_tables:
            pages.release(table)
        self._open = survivors
        self._closed = sorted(self._closed, key=lambda each: -each.score)[: self.num_beams]
        if not survivors or self._cannot_improve(survivors[0].score):
            self._finish()

    def _finish(self) -> None:
        found, wanted = len(self._closed), self.params.num_return_sequences
        if not found:
            self.fail(faults.explain(faults.ALL_BANNED))
        elif found < wanted:
            self.fail(BannedError(f"The bans leave {found} texts, and num_return_sequences is {wanted}."))
        else:
            self.token_ids = self._closed[0].sequence.token_ids
            self.finished = True

    def _cannot_improve(self, best_open_score: float) -> bool:
        if len(self._closed) < self.num_beams:
            return False
        if self.params.early_stopping is True:
            return True
        favours_length = self.params.early_stopping == "never" and (self.params.length_penalty or 0) > 0
        best_length = self.max_new_tokens if favours_length else self.num_sampled
        return self._normalized(best_open_score, best_length) <= self._closed[-1].score

    def _normalized(self, score: float, length: int) -> float:
        return score / length ** (self.params.length_penalty or 0)
