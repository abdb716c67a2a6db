"""The Python side of kernels/elements.h, which keeps a step's masks, indices and small copies inside a graph."""

from typing import Any

import torch
from torch import Tensor

from optimum_gen.devices.cpu.operations import Argument, Operation

aten = torch.ops.aten

AXES, MOST_ITEMS = 4, 1 << 13  # torch is faster on more
TYPES = (torch.float32, torch.bfloat16, torch.long, torch.bool)
FUNCTIONS = {
    packet: number
    for number, name in enumerate(("clone", "abs", "add", "sub", "mul", "maximum", "lt", "gt", "ge", "eq", "where"))
    for packet in [getattr(aten, name)]
} | {aten._to_copy: 0}


def elementwise(op: Any, args: Any, kwargs: Any, result: Any) -> Operation | None:
    """What fills `result` again as torch just did, if the kernel can."""
    function = FUNCTIONS.get(op.overloadpacket)
    if function is None or not isinstance(result, Tensor) or result.dim() > AXES or result.numel() > MOST_ITEMS:
        return None
    is_copy, is_choice = function == 0, op.overloadpacket is aten.where
    if not is_copy and (kwargs or (len(args) > 2 and not is_choice)):
        return None
    common = torch.result_type(*args) if len(args) == 2 else result.dtype
    if common not in TYPES or common == torch.bfloat16 or result.device.type != "cpu":
        return None
    inputs = [each if isinstance(each, Tensor) else torch.tensor(each, dtype=common) for each in args]
    if any(each.dtype not in TYPES for each in inputs):
        return None
    is_whole = not any(each.is_floating_point() for each in (*inputs, result))
    if not is_whole and common == torch.long:
        return None
    fields: list[Argument] = [function, is_whole, len(inputs), *(1,) * (AXES - result.dim()), *result.shape]
    for tensor in (result, *inputs, *[result] * (3 - len(inputs))):
        strides = [stride * tensor.element_size() for stride in tensor.expand(result.shape).stride()]
        fields += [tensor, TYPES.index(tensor.dtype), *(0,) * (AXES - result.dim()), *strides]
    return Operation("elementwise", fields, (result,), 1, 0)
