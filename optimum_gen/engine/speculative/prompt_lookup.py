"""Drafts the next tokens from earlier text, for the model to check in one step.

A draft token is kept only if the sampler picks that very token anyway. Sampling noise depends on nothing but the seed
and the token's index, so speculation changes no output, greedy or sampled.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import accumulate, cycle, islice
from operator import mul
from typing import NamedTuple

from optimum_gen.engine.sequence import Sequence
from optimum_gen.engine.shapes import Shapes
from optimum_gen.engine.speculative.proposer import Drafts, Proposer
from optimum_gen.engine.state import RequestState

RECENT_OCCURRENCES = 16
LONGEST_MATCH = 32
PRIOR_MISSES = 2.0  # a sequence starts as if it had missed this often, and as often as usual


class Draft(NamedTuple):
    tokens: list[int]
    match: int  # how many tokens before it repeat earlier text

    def expected_gain(self, count: int, doubt: float = 1.0) -> float:
        """How many of the first `count` tokens will likely be kept, if misses are `doubt` times as common as usual."""
        runs = range(self.match, self.match + min(count, len(self.tokens)))
        return sum(accumulate((max(1 - doubt * miss_chance(run), 0) for run in runs), mul))


NO_DRAFT = Draft([], 0)


def miss_chance(match: int) -> float:
    """The usual chance that a repeat of this many tokens ends here. A longer one is likelier to go on."""
    return 2 / (match + 2)


class PromptLookup:
    """Finds where the end of a sequence occurred before, and proposes what followed it there."""

    def __init__(self, prompt: list[int]) -> None:
        self._tokens = list(prompt)
        self._prompt_length = len(prompt)
        self._after_pair: dict[tuple[int, int], list[int]] = defaultdict(list)
        self._indexed = 2
        self._last = NO_DRAFT
        self._misses = self._usual_misses = PRIOR_MISSES

    @property
    def doubt(self) -> float:
        """How many times as often as usual its drafts have begun with a wrong token, whether they were run or not."""
        return self._misses / self._usual_misses

    def draft(self, generated: list[int], most: int) -> Draft:
        tokens = self._tokens
        new = generated[len(tokens) - self._prompt_length :]
        if new and self._last.tokens:
            self._misses += new[0] != self._last.tokens[0]
            self._usual_misses += miss_chance(self._last.match)
        tokens += new
        for position in range(self._indexed, len(tokens)):
            self._after_pair[tokens[position - 2], tokens[position - 1]].append(position)
        self._indexed = max(self._indexed, len(tokens))
        starts = self._after_pair.get((tokens[-2], tokens[-1]))
        self._last = self._after_longest_match(starts[-RECENT_OCCURRENCES:], most) if starts else NO_DRAFT
        return self._last

    def _after_longest_match(self, starts: list[int], most: int) -> Draft:
        match, start = max((self._match_length(start), start) for start in starts)
        # A repeat that runs into the end of the text is a loop, which goes round again.
        return Draft(list(islice(cycle(self._tokens[start : start + most]), most)), match)

    def _match_length(self, start: int) -> int:
        length, limit = 2, min(start, LONGEST_MATCH)
        while length < limit and self._tokens[start - length - 1] == self._tokens[-length - 1]:
            length += 1
        return length


class LookupProposer(Proposer):
    def __init__(self, step_overhead: int) -> None:
        self._step_overhead = step_overhead
        self._lookups: dict[RequestState, PromptLookup] = {}

    def propose(self, rooms: Mapping[Sequence, int], shapes: Shapes, capacity: int) -> tuple[int, Drafts]:
        drafts = self._drafts(rooms)
        rows = shapes.row_rung(len(drafts))
        query_len = best_query_len(list(drafts.values()), shapes.draft_query_lens, rows, self._step_overhead)
        return query_len, {sequence: draft.tokens[: query_len - 1] for sequence, draft in drafts.items()}

    def forget(self, request: RequestState) -> None:
        self._lookups.pop(request, None)

    def _drafts(self, rooms: Mapping[Sequence, int]) -> dict[Sequence, Draft]:
        drafts = {}
        for sequence, room in rooms.items():
            if sequence not in self._lookups:
                self._lookups[sequence] = PromptLookup(sequence.prompt)
            drafts[sequence] = self._lookups[sequence].draft(sequence.token_ids, room)
        return drafts


def best_query_len(drafts: list[Draft], query_lens: Iterable[int], max_rows: int, step_overhead: int) -> int:
    """The query length that should give most tokens for its cost; 1 means not to speculate.

    A step costs its tokens, padding included, plus `step_overhead` tokens' worth for reading the weights.
    """

    def tokens_per_cost(query_len: int) -> float:
        return sum(1 + draft.expected_gain(query_len - 1) for draft in drafts) / (step_overhead + max_rows * query_len)

    return max([1, *query_lens], key=tokens_per_cost)
