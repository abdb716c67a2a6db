"""The sampler's tensor functions. Each row's settings are tensor values, so one graph serves every request."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from optimum_gen.params import MAX_TOP_LOGPROBS, SamplingParams
from optimum_gen.sampling import faults, noise
from optimum_gen.sampling.candidates import SHORTLIST

BISECTIONS = 26  # they place a cutoff more finely than float32 rounds a logit
HOPELESS = -32.0  # no noise lifts a token from this far below the best
FLOAT32_SAFE = (1e-20, 1e20)  # divisors and factors in this range leave logits finite


class RowSettings(NamedTuple):
    """What the host knows of one row of a step."""

    params: SamplingParams
    token_index: int  # of the token to sample, among the new ones. With the seed it decides the noise
    is_penalized: bool = False  # the logits have had their repetition penalty already


class Settings(NamedTuple):
    """One row per row of the step. Every field but `keys` is a column."""

    temperature: Tensor
    top_p: Tensor
    min_p: Tensor
    penalty: Tensor
    samples: Tensor
    bans_eos: Tensor
    top_k: Tensor
    keys: Tensor

    @classmethod
    def unpack(cls, numbers: Tensor, integers: Tensor) -> "Settings":
        temperature, top_p, min_p, penalty = numbers.split(1, dim=1)
        samples, bans_eos = (integers[:, :2] > 0).split(1, dim=1)
        return cls(temperature, top_p, min_p, penalty, samples, bans_eos, integers[:, 2:3].long(), integers[:, 3:])


def pack_settings(rows: Mapping[int, RowSettings], num_rows: int, vocab_size: int) -> tuple[Tensor, Tensor]:
    """The host's side of `Settings.unpack` and of the CPU's pick.h. Rows that are left out are greedy."""
    numbers = [[1.0, 1.0, 0.0, 1.0]] * num_rows
    integers = [[0] * (3 + noise.ROUNDS)] * num_rows
    for row, (params, index, is_penalized) in rows.items():
        temperature = safe(params.temperature or 1.0)
        penalty = 1.0 if is_penalized else safe(params.repetition_penalty or 1.0)
        numbers[row] = [temperature, params.top_p or 1.0, params.min_p or 0.0, penalty]
        bans_eos = index < (params.min_new_tokens or 0)
        top_k = min(params.top_k or 0, vocab_size) if params.do_sample else 0
        integers[row] = [params.do_sample, bans_eos, top_k, *noise.round_keys(params.seed or 0, index)]
    return torch.tensor(numbers, dtype=torch.float32), torch.tensor(integers, dtype=torch.int32)


def safe(value: float) -> float:
    return min(max(value, FLOAT32_SAFE[0]), FLOAT32_SAFE[1])


def pick(
    logits: Tensor,
    settings: Settings,
    seen: Tensor,
    is_eos: Tensor,
    halves: Tensor,
    candidates: int,
    banned: Tensor | None = None,
) -> Tensor:
    """One token per row, by transformers' rules in transformers' order, drawn by Gumbel-max; or a fault's code."""
    allowed = _restrict(logits, settings, seen, is_eos, banned)
    peak = allowed.amax(-1, keepdim=True)
    scaled = (allowed - peak) / settings.temperature
    noisy = scaled + noise.gumbel(halves, settings.keys)
    kept = noisy.masked_fill(scaled < _cutoff(scaled, noisy, settings, candidates), -torch.inf)
    # Gaudi's compiler is reported to get `where` wrong on integers. float32 holds every token id exactly.
    tokens = torch.where(settings.samples, kept, allowed).argmax(-1).float()
    return unless_faulty(torch.where(peak[:, 0] > -torch.inf, tokens, faults.ALL_BANNED), logits).long()


def likeliest_allowed(logits: Tensor, banned: Tensor) -> Tensor:
    """What `pick` gives a greedy row that has only bans, for a fraction of the work."""
    peak, tokens = torch.where(banned, -torch.inf, logits).max(-1)
    return unless_faulty(torch.where(peak > -torch.inf, tokens, faults.ALL_BANNED), logits)


def unless_faulty(tokens: Tensor, logits: Tensor) -> Tensor:
    return torch.where(logits.amax(-1).abs() < torch.inf, tokens, faults.NOT_FINITE)


def rank(logits: Tensor, settings: Settings, seen: Tensor, is_eos: Tensor, count: int, banned: Tensor) -> Tensor:
    """For beams, each row's best tokens: [rows, count, (id, score, log-probability)]."""
    logprobs = logits.log_softmax(-1)
    best = _restrict(logprobs, settings, seen, is_eos, banned).topk(count)
    return torch.stack((best.indices.float(), best.values, logprobs.gather(1, best.indices)), dim=-1)


def rank_unrestricted(logits: Tensor, count: int) -> Tensor:
    """What `rank` gives rows that have no penalty and no bans, for a fraction of the work."""
    best = logits.log_softmax(-1).topk(count)
    return torch.stack((best.indices.float(), best.values, best.values), dim=-1)


def _restrict(scores: Tensor, settings: Settings, seen: Tensor, is_eos: Tensor, banned: Tensor | None) -> Tensor:
    forbidden = is_eos & settings.bans_eos
    return penalize(scores, seen, settings.penalty).masked_fill(
        forbidden if banned is None else forbidden | banned, -torch.inf
    )


def penalize(logits: Tensor, seen: Tensor, penalty: Tensor) -> Tensor:
    return torch.where(seen, torch.where(logits < 0, logits * penalty, logits / penalty), logits)


def apply_penalties(
    logits: Tensor, numbers: Tensor, table_rows: Tensor, seen: Tensor, counts: Tensor, biases: Tensor
) -> Tensor:
    """Change `logits` in vLLM's order, which puts the repetition penalty between the others. Returns the old ones."""
    repetition, frequency, presence = numbers.split(1, dim=1)
    seen, counts, biases = (each.index_select(0, table_rows) for each in (seen, counts, biases))
    unpenalized = logits.clone()
    counts = counts.float()
    biased = penalize(unpenalized + biases, seen, repetition)
    logits.copy_(biased - counts * frequency - counts.clamp(max=1) * presence)
    return unpenalized


def _cutoff(scaled: Tensor, noisy: Tensor, settings: Settings, candidates: int) -> Tensor:
    """The lowest logit that top_k, top_p and min_p let through, given that the best is 0. Ties all get through."""
    is_wide = SHORTLIST < candidates == scaled.shape[1]
    best = scaled.topk(min(candidates, SHORTLIST)).values
    # A row takes the same path whatever its neighbours need, so that they cannot change its rounding.
    is_listed = (settings.top_k > 0) & (settings.top_k <= SHORTLIST)
    by_rank = best.gather(1, (settings.top_k - 1).clamp(0, best.shape[1] - 1))
    if is_wide:
        by_rank = torch.where(is_listed, by_rank, _bisect(scaled, torch.ones_like(scaled), settings.top_k.float()))
    by_rank = by_rank.masked_fill(settings.top_k == 0, -torch.inf)
    weights = scaled.exp().masked_fill(scaled < by_rank, 0)
    total = weights.sum(-1, keepdim=True)
    shares = best.exp() / total
    by_mass = best.masked_fill(shares.cumsum(-1) - shares >= settings.top_p, 0).amin(-1, keepdim=True)
    if is_wide:
        by_mass = torch.where(is_listed, by_mass, _bisect(scaled, weights, settings.top_p * total))
    elif candidates > SHORTLIST:
        drawn = scaled.gather(1, noisy.topk(candidates).indices)
        by_mass = torch.where(is_listed, by_mass, _lowest_in_nucleus(drawn, scaled, weights, settings.top_p * total))
    by_mass = by_mass.masked_fill(settings.top_p >= 1, -torch.inf)
    return torch.maximum(torch.maximum(by_rank, by_mass), settings.min_p.log())


def _lowest_in_nucleus(drawn: Tensor, scaled: Tensor, weights: Tensor, needed: Tensor) -> Tensor:
    """The lowest of the `drawn` logits for which all higher ones weigh less than `needed`.

    The drawn tokens are those that the noise ranks first, so the winner is among them, and this cutoff gives the same
    winner as the true one. Finding it takes a pass over the vocabulary for each halving of their count, a power of two.
    """
    falling = drawn.topk(drawn.shape[1]).values
    index = torch.zeros_like(needed, dtype=torch.long)
    stride = drawn.shape[1] // 2
    while stride:
        above = (weights * (scaled > falling.gather(1, index + stride))).sum(-1, keepdim=True)
        index = index + stride * (above < needed).long()
        stride //= 2
    return falling.gather(1, index)


def _bisect(scaled: Tensor, weights: Tensor, needed: Tensor) -> Tensor:
    """The highest threshold at and above which the `weights` add up to `needed`. It spares sorting the vocabulary."""
    low = scaled.masked_fill(scaled == -torch.inf, 0).amin(-1, keepdim=True).clamp(min=HOPELESS)
    span = -low
    for halvings in range(1, BISECTIONS + 1):
        middle = (low + span * 2.0**-halvings).clamp(max=0)
        low = torch.where((weights * (scaled >= middle)).sum(-1, keepdim=True) >= needed, middle, low)
    return low


def describe(logits: Tensor, tokens: Tensor) -> Tensor:
    """Per row: the token's log-probability, whether it is the likeliest, the best ids, then their log-probabilities.

    All in one float32 tensor, which holds ids exactly, so that the host waits only once.
    """
    logprobs = logits.log_softmax(-1)
    best = logprobs.topk(min(MAX_TOP_LOGPROBS, logits.shape[-1]))
    is_greedy = (logits.argmax(-1) == tokens)[:, None].float()
    return torch.cat((logprobs.gather(1, tokens[:, None]), is_greedy, best.indices.float(), best.values), dim=1)


def description_width(vocab_size: int) -> int:
    return 2 + 2 * min(MAX_TOP_LOGPROBS, vocab_size)
