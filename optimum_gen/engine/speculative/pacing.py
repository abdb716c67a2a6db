"""Decides how much a second model drafts, from how many of its tokens were kept and what they cost.

Costs are reckoned, not timed, so that all ranks decide alike and a run can be repeated. Their unit is the model's
arithmetic for one token. A step's tokens, padding included, partly overlap its overhead, the reading of the weights.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from optimum_gen.engine.sequence import Sequence
from optimum_gen.engine.state import RequestState

ALLOWANCE = 0.09  # the share of the model's own work that drafting may lose
TRIAL_ALLOWANCE = 0.04  # of that, what goes to trying again while it promises nothing
LEAST_GAIN = 0.05  # a smaller one is within the reckoning's error
USUAL_ANSWER = 128  # tokens, until some have ended
PRIOR = 4  # verdicts' worth: how far a sequence is judged by the others, and the first of all by hope
HOPE = 0.8
LAYER_LATENCY = 0.1  # the share of a step's overhead that goes by its count of layers, whatever their size
SEQUENCE_MEMORY, LONG_MEMORY = 0.92, 0.96  # what each verdict leaves of the earlier ones


class Cost(NamedTuple):
    """Of a proposer, as shares of the model's."""

    weights: float  # the bytes that a step reads
    arithmetic: float
    layers: float
    # The rest describes the model.
    bits: float = 16  # of a weight, at most. Fewer leave less time for a wider step to fill
    routed: float = 0.0  # the share of a token's weights that are experts of its choice
    chosen: float = 1.0  # the share of the experts that it chooses


class Offer(NamedTuple):
    """A sequence that could have a draft."""

    sequence: Sequence
    room: int
    to_prefill: int = 0  # tokens that the proposer must prefill first


class Round(NamedTuple):
    """So many tokens are drafted for each of these, as far as it has room."""

    offers: list[Offer]
    tokens: int = 0
    saving: float = 0.0  # expected, for each token that it yields


@dataclass
class _Record:
    kept: float = 0.0
    judged: float = 0.0

    def note(self, is_kept: bool, memory: float) -> None:
        self.kept = self.kept * memory + (1 if is_kept else 0)
        self.judged = self.judged * memory + 1


class Pacer:
    """Keeps an account, which gains the allowance and every step that a kept token saves, and pays for all drafting.

    Drafting that promises a gain may borrow the allowance of the tokens still to come. Otherwise one token is tried
    whenever the allowance since the last miss pays for it, which is how drafting comes back.
    """

    def __init__(self, cost: Cost, step_overhead: int, chunk_size: int) -> None:
        self._cost = cost
        self._overhead = step_overhead * cost.bits / 16
        self._chunk_size = chunk_size
        self._balance = self._since_miss = 0.0
        self._all = _Record(HOPE * PRIOR, PRIOR)
        self._sequences: dict[RequestState, _Record] = {}
        self._usual_answer = float(USUAL_ANSWER)
        self._rows = 1  # of the step that was planned last, padded
        self._token_worth = 0.0  # of one of its tokens

    def earn(self, tokens: int) -> None:
        """The model has run a step that holds so many tokens apart from drafts."""
        self._balance += ALLOWANCE * self._step(tokens)
        self._since_miss += TRIAL_ALLOWANCE * self._step(tokens)

    def pay(self, prefilled: int, counts: list[int], query_len: int) -> None:
        """Pay for prefilling so many tokens of prompts, and for drafting and checking so many tokens of each."""
        self._balance -= self._prefilling(prefilled) + self._drafting(counts, query_len)

    def judge(self, sequence: Sequence, is_kept: bool) -> None:
        self._all.note(is_kept, LONG_MEMORY)
        self._sequences.setdefault(sequence, _Record()).note(is_kept, SEQUENCE_MEMORY)
        if is_kept:
            self._balance += self._token_worth
        else:
            self._since_miss = 0.0

    def forget(self, request: RequestState) -> None:
        self._sequences.pop(request, None)
        if isinstance(request, Sequence) and request.finish_reason and request.may_stop_early:
            self._usual_answer += (request.num_sampled - self._usual_answer) / 8

    def plan(self, offers: list[Offer], query_lens: list[int], live: int, rows: int) -> Round:
        """For a step of `live` sequences, padded to `rows`."""
        self._rows = rows
        self._token_worth = self._step(rows) / live
        offers = sorted(offers, key=lambda offer: offer.to_prefill)
        coming = sum(self._remaining(offer.sequence) for offer in offers)
        # However short the first answers are, the proposer gets its trial.
        loans = (ALLOWANCE * self._token_worth * tokens for tokens in (coming, max(coming, USUAL_ANSWER * live)))
        for_trial, for_gain = (self._balance + loan for loan in loans)
        best = self._best(offers, query_lens, self._chance)
        chosen = self._worth_prefilling(best, for_gain)
        if len(chosen) < len(best.offers):
            best = self._best(chosen, query_lens, self._chance)
        if best.offers or not offers:
            return best
        trial_cost = self._prefilling(offers[0].to_prefill) + self._drafting([1], query_lens[0])
        if trial_cost > min(self._since_miss, for_trial):
            return Round([])
        return Round(self._worth_prefilling(self._best(offers, query_lens, lambda _: 1.0), for_trial)[:1], 1)

    def _best(self, offers: list[Offer], query_lens: list[int], chance: Callable[[Sequence], float]) -> Round:
        """The count that promises most tokens for their cost, if that beats plain steps."""
        best = Round([])
        chances = [(chance(offer.sequence), offer.room) for offer in offers]
        plain = self._step(self._rows)
        gained = 0.0
        for count in range(1, max((offer.room for offer in offers), default=0) + 1):
            gained += sum(each**count for each, room in chances if room >= count)
            cost = self._drafting([min(room, count) for _, room in chances], query_len_for(count, query_lens))
            saving = self._token_worth - (plain + cost) / (plain / self._token_worth + gained)
            if saving > max(best.saving, LEAST_GAIN * self._token_worth):
                best = Round(offers, count, saving)
        return best

    def _worth_prefilling(self, planned: Round, funds: float) -> list[Offer]:
        """Those that should earn back what it costs to prefill them, as far as the funds go."""
        chosen, prefilled = [], 0
        for offer in planned.offers:
            # A difference, since short prompts share a chunk.
            cost = self._prefilling(prefilled + offer.to_prefill) - self._prefilling(prefilled)
            if cost <= min(planned.saving * self._remaining(offer.sequence), funds):
                chosen.append(offer)
                funds -= cost
                prefilled += offer.to_prefill
        return chosen

    def _chance(self, sequence: Sequence) -> float:
        own = self._sequences.get(sequence) or _Record()
        return (own.kept + PRIOR * self._all.kept / self._all.judged) / (own.judged + PRIOR)

    def _remaining(self, sequence: Sequence) -> float:
        most = sequence.max_new_tokens - sequence.num_sampled
        return min(most, max(self._usual_answer, sequence.num_sampled)) if sequence.may_stop_early else most

    def _prefilling(self, tokens: int) -> float:
        """A chunk may have no graph, and then its layers take as long as the model's."""
        per_chunk = self._overhead * max(self._cost.weights, self._cost.layers)
        return -(-tokens // self._chunk_size) * per_chunk + tokens * self._cost.arithmetic

    def _drafting(self, counts: list[int], query_len: int) -> float:
        """The proposer's steps, and what the wider check adds."""
        cost = self._cost
        own = math.hypot(self._overhead * cost.weights, len(counts) * cost.arithmetic)
        steps = max(counts, default=0) * (own + self._overhead * LAYER_LATENCY * cost.layers)
        return steps + self._step(self._rows * query_len) - self._step(self._rows)

    def _step(self, tokens: int) -> float:
        """In a mixture, further tokens choose further experts, whose weights must be read too."""
        routed, chosen = self._cost.routed, self._cost.chosen
        weights_read = 1 - routed + routed * (1 - (1 - chosen) ** tokens) / chosen
        return math.hypot(self._overhead * weights_read, tokens)


def query_len_for(count: int, query_lens: list[int]) -> int:
    """Of the narrowest step that checks so many tokens."""
    return next(query_len for query_len in (1, *query_lens) if query_len > count)
