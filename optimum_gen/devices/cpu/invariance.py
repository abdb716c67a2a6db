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
_ROW_BY_ROW = ("_softmax", "mean", "native_layer_norm", "sum")
INVARIANT = {getattr(ops.aten, name) for name in (*_MOVING, *_CORRECTLY_ROUNDED, *_ONE_LOOP, *_ROW_BY_ROW)}


def is_batch_invariant(op: Any, args: Any, result: Any) -> bool:
    if op.overloadpacket in INVARIANT or (isinstance(result, Tensor) and not result.is_floating_point()):
        return True
    return op is ops.aten.pow.Tensor_Scalar and args[1] == 2  # which is a product
