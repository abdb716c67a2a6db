"""Which of torch's operations give a row the same bits in a tensor of any shape, as the compiled kernels do.

Most others have a vector loop and a scalar one for the last few numbers, or choose the order of a sum by the shape.
"""

from typing import Any

from torch import Tensor, ops

_MOVING = (
    *("_to_copy", "cat", "clone", "copy_", "embedding", "gather", "index_copy_", "index_select", "masked_fill"),
    *("new_ones", "ones_like", "stack", "topk", "where"),
)
_CORRECTLY_ROUNDED = (
    *("abs", "add", "amax", "clamp", "div", "floor_divide", "maximum", "mul", "neg", "relu", "remainder", "rsqrt"),
    "sub",
)
_ONE_LOOP = ("cos", "exp", "log", "sin", "tanh")  # the last few numbers go through the vector loop too
INVARIANT = {getattr(ops.aten, name) for name in (*_MOVING, *_CORRECTLY_ROUNDED, *_ONE_LOOP, "native_layer_norm")}
REDUCTIONS = (ops.aten._softmax.default, ops.aten.mean.dim, ops.aten.sum.dim_IntList)
SHARED_ROW = 32768  # torch's threads share the sum of a row this long, but only if it is alone


def is_batch_invariant(op: Any, args: Any, result: Any) -> bool:
    if op.overloadpacket in INVARIANT or (isinstance(result, Tensor) and not result.is_floating_point()):
        return True
    if op in REDUCTIONS:
        return _is_row_by_row(*args[:2])
    return op is ops.aten.pow.Tensor_Scalar and args[1] == 2  # which is a product


def _is_row_by_row(values: Tensor, axes: int | list[int] | None) -> bool:
    """Whether one thread reduces each row. Along another axis, the order of a sum depends on its column's place."""
    last = values.dim() - 1
    return axes in (-1, last, [-1], [last]) and values.is_contiguous() and values.shape[-1:].numel() < SHARED_ROW
