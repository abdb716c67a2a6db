"""Plain weights rounded to int8 or int4, with no calibration. Each row is rounded alone."""

import torch
from torch import Tensor

from optimum_gen.devices.quantized import QuantizedWeight, pack_nibbles
from optimum_gen.errors import InputError

GROUP = 32  # for int8 too: with one scale a row, it costs SmolLM2-360M over 1% in perplexity
# How many steps a group's range is tried at. Beyond 15 its ends are clipped, which can pay for the finer steps.
STEPS = (14.6, 15.2, 15.8)
PIECE = 1 << 17  # weights rounded at a time, so that the temporaries stay in the processor's cache
TINY = 1e-30


def round_weight(weight: Tensor, kind: str, name: str = "A weight") -> QuantizedWeight:
    """`weight` is [O, I]. Other runners need whole groups, so other widths get int8 with one scale a row."""
    outputs, inputs = weight.shape
    group, rows = inputs if inputs % GROUP else GROUP, max(PIECE // inputs, 1)
    is_int4 = kind == "int4" and group == GROUP
    codes = torch.empty(outputs, inputs // 2 if is_int4 else inputs, dtype=torch.uint8 if is_int4 else torch.int8)
    scales = torch.empty(outputs, inputs // group, dtype=torch.bfloat16)
    zeros = torch.empty(scales.shape, dtype=torch.int8)
    for start in range(0, outputs, rows):
        piece = slice(start, start + rows)
        values = weight[piece].to("cpu", torch.float32).contiguous().view(-1, inputs // group, group)
        if is_int4:
            codes[piece], scales[piece], zeros[piece] = _to_int4(values)
        else:
            codes[piece], scales[piece] = _to_int8(values)
        if not scales[piece].isfinite().all():
            raise InputError(f"{name} holds values that are not finite, so it cannot be quantized.")
    return QuantizedWeight(codes=codes, scales=scales, group=group, zeros=zeros if is_int4 else 0)


def _to_int8(groups: Tensor) -> tuple[Tensor, Tensor]:
    scales = (groups.abs().amax(-1, keepdim=True) / 127).clamp(min=TINY).bfloat16()
    return (groups / scales).round_().clamp_(-127, 127).flatten(1), scales[..., 0]


def _to_int4(groups: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Of the grids in STEPS, each group takes the one with the least squared error, refitted by least squares."""
    low, high = groups.amin(-1, keepdim=True).clamp(max=0), groups.amax(-1, keepdim=True).clamp(min=0)
    steps = ((high - low) / torch.tensor(STEPS).view(-1, 1, 1, 1)).clamp(min=TINY)
    zeros = (7.5 - (low + high) / (2 * steps)).round_().clamp_(0, 15)
    levels = _levels(groups, steps, zeros)
    matches = (levels * groups).sum(-1, keepdim=True)
    fitted = matches / levels.square_().sum(-1, keepdim=True).clamp(min=1)
    best = (fitted * matches).max(0, keepdim=True).indices  # the energy that a grid explains
    scales, zeros = fitted.gather(0, best)[0].clamp(min=TINY).bfloat16(), zeros.gather(0, best)[0]
    return pack_nibbles(_levels(groups, scales, zeros).add_(zeros).flatten(1)), scales[..., 0], zeros[..., 0]


def _levels(groups: Tensor, steps: Tensor, zeros: Tensor) -> Tensor:
    return (groups / steps).round_().clamp_(-zeros, 15 - zeros)
