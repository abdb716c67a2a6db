"""Plain weights rounded to int8 or int4, each weight to its nearest level. Each row is rounded alone."""

import torch
from torch import Tensor

from optimum_gen.devices.quantized import QuantizedWeight, pack_nibbles
from optimum_gen.errors import InputError

GROUP = 32  # for int8 too: with one scale a row, it costs SmolLM2-360M over 1% in perplexity
# How many steps a group's range is tried at. Beyond 15 its ends are clipped, which can pay for the finer steps.
STEPS = (14.6, 15.2, 15.8)
TIGHTNESS = (0.96, 1.0, 1.04, 1.08, 1.13, 1.2)  # the same for `fit_grids`: a group's range over its grid's
MIDDLE = 8  # the zero of symmetric 4-bit codes
PIECE = 1 << 17  # weights rounded at a time, so that the temporaries stay in the processor's cache
TINY = 1e-30


def round_weight(
    weight: Tensor, kind: str, name: str = "A weight", group: int = GROUP, symmetric: bool = False
) -> QuantizedWeight:
    """`weight` is [O, I]. Other runners need whole groups, so other widths get int8 with one scale a row."""
    outputs, inputs = weight.shape
    is_int4 = kind == "int4" and inputs % group == 0
    group, rows = inputs if inputs % group else group, max(PIECE // inputs, 1)
    codes = torch.empty(outputs, inputs // 2 if is_int4 else inputs, dtype=torch.uint8 if is_int4 else torch.int8)
    scales = torch.empty(outputs, inputs // group, dtype=torch.bfloat16)
    zeros = torch.empty(scales.shape, dtype=torch.int8)
    for start in range(0, outputs, rows):
        piece = slice(start, start + rows)
        values = weight[piece].to("cpu", torch.float32).contiguous().view(-1, inputs // group, group)
        if is_int4:
            codes[piece], scales[piece], zeros[piece] = _to_symmetric_int4(values) if symmetric else _to_int4(values)
        else:
            codes[piece], scales[piece] = _to_int8(values)
        require_finite(scales[piece], name)
    if not is_int4:
        return QuantizedWeight(codes=codes, scales=scales, group=group)
    return QuantizedWeight(codes=codes, scales=scales, group=group, zeros=MIDDLE if symmetric else zeros)


def require_finite(values: Tensor, name: str) -> None:
    if not values.isfinite().all():
        raise InputError(f"{name} holds values that are not finite, so it cannot be quantized.")


def fit_grids(groups: Tensor, symmetric: bool, importance: Tensor | float = 1.0) -> tuple[Tensor, Tensor]:
    """A 4-bit scale and zero for each of `groups` [O, G, size], by squared error times each input's importance."""
    scales, zeros = [], []
    for piece in groups.split(max(PIECE // groups[0].numel(), 1)):
        steps, offsets = _grids(piece, symmetric)
        errors = _levels(piece, steps, offsets).mul_(steps).sub_(piece).square_().mul_(importance)
        best = errors.sum(-1, keepdim=True).min(0, keepdim=True).indices
        scales.append(steps.gather(0, best)[0, ..., 0])
        zeros.append(offsets.gather(0, best)[0, ..., 0])
    return torch.cat(scales).bfloat16(), torch.cat(zeros)


def _grids(groups: Tensor, symmetric: bool) -> tuple[Tensor, Tensor]:
    """The steps and zeros to try, along a new first axis."""
    low, high = groups.amin(-1, keepdim=True).clamp(max=0), groups.amax(-1, keepdim=True).clamp(min=0)
    tightness = torch.tensor(TIGHTNESS).view(-1, 1, 1, 1)
    if not symmetric:
        steps = ((high - low) / (15 * tightness)).clamp(min=TINY).bfloat16().float()
        return steps, _centered_zeros(low, high, steps)
    # Levels run from -8 to 7. A negative scale gives the longer side to positive weights.
    longer, shorter = torch.maximum(high, -low), torch.minimum(high, -low)
    steps = (torch.maximum(longer / 8, shorter / 7) / tightness).clamp(min=TINY).bfloat16().float()
    return torch.where(high > -low, -steps, steps), torch.full_like(steps, MIDDLE)


def _centered_zeros(low: Tensor, high: Tensor, steps: Tensor) -> Tensor:
    return (7.5 - (low + high) / (2 * steps)).round_().clamp_(0, 15)


def _to_symmetric_int4(groups: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    scales, zeros = fit_grids(groups, symmetric=True)
    levels = _levels(groups, scales[..., None], zeros[..., None])
    return pack_nibbles(levels.add_(MIDDLE).flatten(1)), scales, zeros


def _to_int8(groups: Tensor) -> tuple[Tensor, Tensor]:
    scales = (groups.abs().amax(-1, keepdim=True) / 127).clamp(min=TINY).bfloat16()
    return (groups / scales).round_().clamp_(-127, 127).flatten(1), scales[..., 0]


def _to_int4(groups: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Of the grids in STEPS, each group takes the one with the least squared error, refitted by least squares."""
    low, high = groups.amin(-1, keepdim=True).clamp(max=0), groups.amax(-1, keepdim=True).clamp(min=0)
    steps = ((high - low) / torch.tensor(STEPS).view(-1, 1, 1, 1)).clamp(min=TINY)
    zeros = _centered_zeros(low, high, steps)
    levels = _levels(groups, steps, zeros)
    matches = (levels * groups).sum(-1, keepdim=True)
    fitted = matches / levels.square_().sum(-1, keepdim=True).clamp(min=1)
    best = (fitted * matches).max(0, keepdim=True).indices  # the energy that a grid explains
    scales, zeros = fitted.gather(0, best)[0].clamp(min=TINY).bfloat16(), zeros.gather(0, best)[0]
    return pack_nibbles(_levels(groups, scales, zeros).add_(zeros).flatten(1)), scales[..., 0], zeros[..., 0]


def _levels(groups: Tensor, steps: Tensor, zeros: Tensor) -> Tensor:
    return (groups / steps).round_().clamp_(-zeros, 15 - zeros)
