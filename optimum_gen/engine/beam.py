"""Beam search, by transformers' rules. The host ranks hypotheses; each open one lives in a slot of the cache."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from optimum_gen.engine import faults
from optimum_gen.engine.params import SamplingParams
from optimum_gen.engine.sequence import Sequence, TokenResult, Vocabulary
from optimum_gen.errors import BannedError
from optimum_gen.results import Completion


class Option(NamedTuple):
    """A token that could extend a beam."""

    token: int
    score: float  # its log-probability after penalties
    logprob: float


class Hypothesis(NamedTuple):
    score: float
    sequence: Sequence


class BeamSearch(Sequence):
    def __init__(self, prompt: list[int], params: SamplingParams, vocabulary: Vocabulary) -> None:
        super().__init__(prompt, params, vocabulary)
        self.width = params.num_beams
        # Enough that `width` candidates stay open even if every beam's best tokens are EOS.
        self.candidates = self.width * max(2, 1 + len(vocabulary.eos_ids))
        self._open: dict[int, Hypothesis] = {}
        self._root = Hypothesis(0.0, Sequence(prompt, params, vocabulary))
        self._closed: list[Hypothesis] = []  # best first, scored with the length penalty

    def beams(self) -> dict[int, Sequence]:
        """The open hypotheses by slot. At first there is one: the prompt."""
        return {slot: hypothesis.sequence for slot, hypothesis in self._hypotheses().items()}

    def advance(self, options: Mapping[int, list[Option]]) -> list[tuple[int, int]]:
        """Extend the beams by their best `options`. Returns the (source, target) slots whose cache must be copied."""
        parents = self._hypotheses()
        if any(math.isnan(option.logprob) for slot in parents for option in options[slot]):
            self.failure, self.finished = faults.explain(faults.NOT_FINITE), True
            return []
        ranked = [(parents[slot].score + option.score, slot, option) for slot in parents for option in options[slot]]
        ranked = sorted(ranked, key=lambda entry: -entry[0])[: self.candidates]
        self.picked += 1
        survivors: list[tuple[int, Hypothesis]] = []
        for rank, (score, slot, option) in enumerate(ranked):
            if len(survivors) == self.width or score == -math.inf:
                break
            child = parents[slot].sequence.fork()
            child.picked += 1
            child.accept(TokenResult(option.token, option.logprob))
            if not child.finished:
                survivors.append((slot, Hypothesis(score, child)))
            elif rank < self.width:
                self._closed.append(Hypothesis(self._normalized(score, self.picked), child))
        self._closed = sorted(self._closed, key=lambda hypothesis: -hypothesis.score)[: self.width]
        if not survivors or self._cannot_improve(survivors[0][1].score):
            self._finish()
            return []
        return self._seat(survivors)

    def completion(self) -> Completion:
        return self._closed[0].sequence.completion()

    def completions(self) -> list[Completion]:
        return [hypothesis.sequence.completion() for hypothesis in self._closed[: self.params.num_return_sequences]]

    def _finish(self) -> None:
        self.finished, found, wanted = True, len(self._closed), self.params.num_return_sequences
        if not found:
            self.failure = faults.explain(faults.ALL_BANNED)
        elif found < wanted:
            self.failure = BannedError(f"The bans leave {found} texts, and num_return_sequences is {wanted}.")
        else:
            best = self._closed[0].sequence
            self.token_ids, self.finish_reason = best.token_ids, best.finish_reason

    def _hypotheses(self) -> dict[int, Hypothesis]:
        return self._open or {self.slots[0]: self._root}

    def _seat(self, survivors: list[tuple[int, Hypothesis]]) -> list[tuple[int, int]]:
        """A beam's first child stays in its slot. The others move into the slots of beams that died."""
        spare = sorted(set(self.slots) - {slot for slot, _ in survivors})
        self._open, copies = {}, []
        for slot, hypothesis in survivors:
            if slot in self._open:
                copies.append((slot, spare.pop()))
                slot = copies[-1][1]
            self._open[slot] = hypothesis
        return copies

    def _cannot_improve(self, best_open_score: float) -> bool:
        if len(self._closed) < self.width:
            return False
        if self.params.early_stopping is True:
            return True
        favours_length = self.params.early_stopping == "never" and (self.params.length_penalty or 0) > 0
        best_possible = self._normalized(best_open_score, self.max_new_tokens if favours_length else self.picked)
        return best_possible <= self._closed[-1].score

    def _normalized(self, score: float, length: int) -> float:
        return score / length ** (self.params.length_penalty or 0)
