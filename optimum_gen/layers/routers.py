"""How a token's logits over the experts become a choice of experts, and their weights.

Experts outside the chosen groups are never chosen, as in transformers 5. In 4.55 one can win over a negative score.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from optimum_gen.errors import InputError
from optimum_gen.layers.step import masked_value

TINY = 1e-20  # sigmoids can all be zero


@dataclass(frozen=True)
class Groups:
    """A token's experts come from the best `chosen` of `count` equal runs of experts."""

    count: int
    chosen: int
    judged_by: int = 1  # a group is as good as the sum of this many of its best experts

    def check(self, experts: int, top_k: int) -> None:
        size = experts // self.count if self.count > 0 and experts % self.count == 0 else 0
        if size < self.judged_by or not 0 < self.chosen <= self.count or self.chosen * size < top_k:
            raise InputError(
                f"This config takes {top_k} of {experts} experts from topk_group={self.chosen} of "
                f"n_group={self.count} equal groups, which cannot be done."
            )


@dataclass(frozen=True, kw_only=True)
class Router:
    """By default, the top of a softmax."""

    sigmoid: bool = False  # each expert is scored on its own
    biased: bool = False  # the logits have a bias
    in_float32: bool = False  # the logits and their weight, whatever the model's dtype
    corrected: bool = False  # `e_score_correction_bias` sways the choice, but not the weights
    groups: Groups | None = None
    scale: float = 1.0  # of the weights, after any normalizing
    scales_experts: bool = False  # and so does the learned `per_expert_scale`
    norm_eps: float | None = None  # its input goes through an RMS norm of its own, and is divided by sqrt(width)
    weighs_input: bool = False  # a weight scales what enters an expert, not what leaves it


class Routing(NamedTuple):
    scores: Tensor  # [tokens, experts], in float32
    chosen: Tensor  # [tokens, k], the best first
    weights: Tensor  # [tokens, k]


def route(
    router: Router, logits: Tensor, top_k: int, normalizes: bool, correction: Tensor | None, scales: Tensor | None
) -> Routing:
    if router.sigmoid:
        scores = torch.sigmoid(logits.float())
        # Large logits have the same sigmoid, so they rank the experts themselves where they can.
        merits = logits.float() if correction is None and router.groups is None else scores
    else:
        merits = scores = torch.softmax(logits, dim=-1, dtype=torch.float32)
    if correction is not None:
        merits = merits + correction
    if router.groups is not None:
        merits = _within_best_groups(merits, router.groups)
    best, chosen = merits.topk(top_k, dim=-1)
    weights = best if merits is scores else scores.gather(1, chosen)
    if normalizes:
        total = weights.sum(-1, keepdim=True)
        weights = weights / (total + TINY if router.sigmoid else total)
    if router.scale != 1.0:
        weights = weights * router.scale
    if scales is not None:
        weights = weights * scales.index_select(0, chosen.flatten()).view(chosen.shape)
    return Routing(scores, chosen, weights)


def _within_best_groups(merits: Tensor, groups: Groups) -> Tensor:
    grouped = merits.reshape(len(merits), groups.count, -1)
    best = grouped.topk(groups.judged_by, dim=-1).values.sum(-1).topk(groups.chosen, dim=-1).indices
    is_other = (best[:, :, None] != torch.arange(groups.count, device=merits.device)).all(1)
    return grouped.masked_fill(is_other[:, :, None], masked_value(merits.dtype)).flatten(1)
