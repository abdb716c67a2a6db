"""Beam search, by transformers' rules. The host ranks hypotheses, and each open one is a text in the cache."""

import math
from collections.abc import Collection
from typing import NamedTuple

from optimum_gen.cache.pages import PageAllocator, PageTable
from optimum_gen.engine.buckets import Span
from optimum_gen.engine.sequence import Sequence, Vocabulary
from optimum_gen.engine.state import Results
from optimum_gen.errors import BannedError
from optimum_gen.params import SamplingParams
from optimum_gen.results import Completion
from optimum_gen.sampling import faults


def candidate_count(beams: int, eos_ids: Collection[int]) -> int:
    """Enough that `beams` candidates stay open even if every beam's best tokens are EOS."""
    return beams * max(2, 1 + len(eos_ids))


class Hypothesis(NamedTuple):
    score: float
    sequence: Sequence


class BeamSearch(Sequence):
    def __init__(self, prompt: list[int], params: SamplingParams, vocabulary: Vocabulary, streams: bool = False):
        super().__init__(prompt, params, vocabulary)
        self.width, self.candidates = params.beams, candidate_count(params.beams, vocabulary.eos_ids)
        self._root = Sequence(prompt, params, vocabulary)
        self._open: list[Hypothesis] = []
        self._closed: list[Hypothesis] = []  # best first, scored with the length penalty

    def sequences(self) -> list[Sequence]:
        """The open hypotheses. At first there is one: the prompt."""
        return [hypothesis.sequence for hypothesis in self._open] or [self]

    def tables(self) -> list[PageTable]:
        return [beam.table for beam in self.sequences()]

    def prefill_span(self) -> Span | None:
        return None if self._open else super().prefill_span()

    def leave(self, trained_length: int | None) -> None:
        """The search has shown nothing yet, so it simply starts again."""
        for beam in (self, *self.sequences()):
            beam.sampler_rows = []
        if not self.finished:
            self._open, self._closed, self.num_sampled = [], [], 0

    def advance(self, options: Results, pages: PageAllocator) -> None:
        """Extend the beams by their best `options`. A child shares its parent's pages."""
        parents, tables = self._open or [Hypothesis(0.0, self)], self.tables()
        ranked = [(score + option.score, beam, option) for score, beam in parents for option in options[beam]]
        if any(math.isnan(option.logprob) for _, _, option in ranked):
            self.fail(faults.explain(faults.NOT_FINITE))
            return
        self.num_sampled, self._root.cached_tokens = self.num_sampled + 1, self.cached_tokens
        survivors: list[Hypothesis] = []
        for rank, (score, beam, option) in enumerate(sorted(ranked, key=lambda entry: -entry[0])[: self.candidates]):
            if len(survivors) == self.width or score == -math.inf:
                break
            child = (self._root if beam is self else beam).fork()
            child.num_sampled += 1
            child.accept(option)
            if not child.finished:
                child.table, child.sampler_rows = pages.fork(beam.table), [self.sampler_rows[len(survivors)]]
                survivors.append(Hypothesis(score, child))
            elif rank < self.width:
                self._closed.append(Hypothesis(self._normalized(score, self.num_sampled), child))
        for table in tables:
            pages.release(table)
        self._open, self._closed = survivors, sorted(self._closed, key=lambda each: -each.score)[: self.width]
        if not survivors or self._cannot_improve(survivors[0].score):
            self._finish()

    def completion(self) -> Completion:
        return self._closed[0].sequence.completion()

    def completions(self) -> list[Completion]:
        return [hypothesis.sequence.completion() for hypothesis in self._closed[: self.params.num_return_sequences]]

    def _finish(self) -> None:
        found, wanted = len(self._closed), self.params.num_return_sequences
        if not found:
            self.fail(faults.explain(faults.ALL_BANNED))
        elif found < wanted:
            self.fail(BannedError(f"The bans leave {found} texts, and num_return_sequences is {wanted}."))
        else:
            best = self._closed[0].sequence
            self.token_ids, self.finish_reason, self.finished = best.token_ids, best.finish_reason, True

    def _cannot_improve(self, best_open_score: float) -> bool:
        if len(self._closed) < self.width:
            return False
        if self.params.early_stopping is True:
            return True
        favours_length = self.params.early_stopping == "never" and (self.params.length_penalty or 0) > 0
        best_possible = self._normalized(best_open_score, self.max_new_tokens if favours_length else self.num_sampled)
        return best_possible <= self._closed[-1].score

    def _normalized(self, score: float, length: int) -> float:
        return score / length ** (self.params.length_penalty or 0)
