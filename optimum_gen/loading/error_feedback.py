"""Rounding to 4 bits that minimizes the error of a layer's outputs on sample inputs, as GPTQ does.

Columns are rounded one by one, the most used first, and each makes up for the errors of those before it. The groups
stay in their stored order, so the result needs no other kernel than plain rounding does.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from optimum_gen.devices.quantized import QuantizedWeight, pack_nibbles
from optimum_gen.loading.rounding import MIDDLE, fit_grids

BLOCK = 64  # columns whose errors are passed on in one matrix product
TOKENS_AT_ONCE = 2048
# A text's first token can be a thousand times as large as the others, and would be all that the layer is fitted to.
LARGEST_INPUT = 10  # times the median norm


class Correlations(NamedTuple):
    """How a layer's inputs vary together. In `order`, their Hessian is R @ R.T, for an upper triangular R."""

    order: Tensor  # [I]: the inputs, the largest first
    importance: Tensor  # [I], as stored: what a column's error costs once the later ones have made up for it
    feedback: Tensor  # [I, I], in `order`: at [i, j], the share of column j's error that column i takes on


def measure_correlations(inputs: Tensor) -> Correlations | None:
    """Of `inputs` [tokens, I]. None if they tell nothing, because they are zero or not finite."""
    tokens, width = inputs.shape
    norms = inputs.norm(dim=1, keepdim=True)
    limit = LARGEST_INPUT * norms.median()
    factors = torch.where(norms > limit, limit / norms, 1.0)
    hessian = torch.zeros(width, width)
    for rows, row_factors in zip(inputs.split(TOKENS_AT_ONCE), factors.split(TOKENS_AT_ONCE), strict=True):
        limited = rows * row_factors
        hessian.addmm_(limited.T, limited)
    diagonal = hessian.diagonal()
    hessian /= diagonal.mean()
    if not hessian.isfinite().all():
        return None
    # The fewer the tokens, the more of their correlations are chance. An expert that gets few is rounded by importance.
    diagonal += diagonal * (0.02 + 0.5 * width / tokens) + 0.005

    order = diagonal.argsort(descending=True, stable=True)
    backwards = order.flip(0)
    factor = torch.linalg.cholesky(hessian[backwards][:, backwards]).flip(0, 1)
    importance = factor.diagonal().square()[order.argsort()]
    return Correlations(order, importance, (factor / factor.diagonal()).T.contiguous())


def round_with_feedback(weight: Tensor, correlations: Correlations, group: int, symmetric: bool) -> QuantizedWeight:
    """`weight` is [O, I] in float32, and its inputs fill whole groups."""
    order, importance, feedback = correlations
    scales, zeros = fit_grids(weight.reshape(len(weight), -1, group), symmetric, importance.view(-1, group))
    steps, offsets = scales.float().T.contiguous()[order // group], zeros.T.contiguous()[order // group]
    codes = _round_columns(weight.T[order].contiguous(), steps, offsets, feedback)
    codes = pack_nibbles(codes.to(torch.uint8)[order.argsort()].T.contiguous())
    return QuantizedWeight(codes=codes, scales=scales, group=group, zeros=MIDDLE if symmetric else zeros.to(torch.int8))


def _round_columns(columns: Tensor, steps: Tensor, zeros: Tensor, feedback: Tensor) -> Tensor:
    """The codes of `columns` [I, O]."""
    codes, errors = torch.empty_like(columns), torch.empty_like(columns)
    for start in range(0, len(columns), BLOCK):
        block = slice(start, start + BLOCK)
        targets = torch.addmm(columns[block], feedback[block, :start], errors[:start])
        for index, target in enumerate(targets, start):
            target.addmv_(errors[start:index].T, feedback[index, start:index])
            step, zero = steps[index], zeros[index]
            code = torch.addcdiv(zero, target, step, out=codes[index]).round_().clamp_(0, 15)
            torch.addcmul(columns[index], zero - code, step, out=errors[index])
    return codes
