"""ALiBi: instead of embedding positions, each head lowers a score in proportion to the key's distance."""

from dataclasses import dataclass

import torch
from torch import Tensor

from optimum_gen.layers.step import Step, key_distances, with_mask


@dataclass(frozen=True)
class Alibi:
    scale: float = 1.0
    is_rounded: bool = False  # the model was trained with slope * position rounded to bfloat16


def head_slopes(heads: int) -> list[float]:
    """A geometric series down to 1/256. Heads beyond a power of two fall between its first members."""
    series = 1 << (heads.bit_length() - 1)
    steps = [*range(1, series + 1), *(index + 0.5 for index in range(heads - series))]
    return [2.0 ** (-8 * step / series) for step in steps]


def with_alibi(step: Step, alibi: Alibi, slopes: Tensor) -> Step:
    """The step with a mask per head, for float32 `slopes` [H, 1, 1].

    The bias is zero at the query's own position, so that near keys keep their precision in any dtype.
    """
    if alibi.is_rounded:
        queries, keys = step.attention.mask_positions(step)
        bias = _rounded_product(slopes, keys) - _rounded_product(slopes, queries)
    else:
        bias = -slopes * key_distances(step).float()
    mask = torch.where(step.mask < 0, step.mask, (bias * alibi.scale).to(step.mask.dtype))
    return with_mask(step, mask)


def _rounded_product(slopes: Tensor, positions: Tensor) -> Tensor:
    return (slopes.bfloat16() * positions.bfloat16()).float()
