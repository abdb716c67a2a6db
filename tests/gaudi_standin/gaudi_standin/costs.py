"""What one op must read, write and compute, judged from its operands.

A rule takes a `Call` and returns a `Cost`. A fused op names its rule in `define_op`; torch's ops are listed here.
docs/internals/gaudi-stand-in.md gives the rules in words.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from gaudi_standin.tensors import tensors_in


class Call(NamedTuple):
    """One op's device tensors. `args` are as the schema orders them, without trailing defaults."""

    args: Sequence
    inputs: list[torch.Tensor]  # those that it reads
    outputs: list[torch.Tensor]  # those that it makes or writes


class Cost(NamedTuple):
    """A heavy op always goes to memory. A light one may be fused with its neighbours."""

    bytes: int
    flops: int = 0
    is_heavy: bool = True
    # For work that depends on values: a function of the arguments on the host, which every replay calls again.
    by_values: Callable[[Sequence], "Cost"] | None = None


def size(tensor):
    """A tensor's bytes. An axis of stride 0 counts once."""
    if tensor.is_contiguous():
        return tensor.nbytes
    lengths = (length for length, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride or not length)
    return math.prod(lengths) * tensor.element_size()


def total_size(tensors):
    return sum(map(size, tensors_in(tensors)))


def light(call):
    """Element-wise ops, casts, copies and reductions."""
    return Cost(sum(map(size, call.inputs)) + sum(map(size, call.outputs)), is_heavy=False)


def heavy(call, flops=0):
    """An op that reads all of its operands and writes all of its results."""
    return Cost(light(call).bytes, flops)


def product(call, left, right, inner):
    """A matrix product whose sums have `inner` terms."""
    result = call.outputs[0]
    batch = result.shape[:-2] if min(left.dim(), right.dim()) > 1 else ()
    copies = _operand_copy(left, batch) + _operand_copy(right, batch)
    return Cost(light(call).bytes + copies, 2 * result.numel() * inner)


def _operand_copy(operand, batch):
    """The further bytes if an operand must first be copied, as torch would, into evenly spaced matrices."""
    if operand.dim() < 2:
        return 0
    axes = [axis for axis in zip(operand.shape[:-2], operand.stride()[:-2], strict=True) if axis[0] > 1]
    has_dense_axis = 1 in operand.stride()[-2:] or 1 in operand.shape[-2:]
    if not any(stride for _, stride in axes):  # one matrix, which serves the whole batch
        return 0 if has_dense_axis else 2 * size(operand)
    is_broadcast = operand.shape[:-2].numel() < math.prod(batch)
    is_even = all(axes[at][1] == length * stride for at, (length, stride) in enumerate(axes[1:]))
    if has_dense_axis and is_even and not is_broadcast:
        return 0
    matrices = max(math.prod(batch), operand.shape[:-2].numel())
    return 2 * matrices * operand.shape[-2:].numel() * operand.element_size()


def _product_of(first):
    """For a product whose operands are the arguments at `first` and the next."""

    def rule(call):
        left, right = call.args[first : first + 2]
        return product(call, left, right, left.shape[-1])

    return rule


def _convolution(call):
    return heavy(call, 2 * call.outputs[0].numel() * call.args[1].shape[1:].numel())


def _gather(call):
    """The rows are read and written. The rest of the source is not touched."""
    return Cost(2 * size(call.outputs[0]) + total_size(call.inputs[1:]))


def _scatter(call):
    """In place, only the rows move. Otherwise the whole buffer is copied first."""
    buffer, *indices_and_rows = call.inputs
    rows = indices_and_rows[-1]
    copy = 0 if call.outputs[0] is buffer else 2 * size(buffer)
    return Cost(total_size(indices_and_rows) + size(rows) + copy)


_RULES = {
    **dict.fromkeys(("linear", "matmul", "mm", "bmm", "mv", "dot"), _product_of(0)),
    **dict.fromkeys(("addmm", "baddbmm", "addmv"), _product_of(1)),
    **dict.fromkeys(("convolution", "convolution_overrideable"), _convolution),
    **dict.fromkeys(("index_select", "embedding", "index", "gather", "take"), _gather),
    **dict.fromkeys(("index_copy", "index_add", "index_reduce", "index_put", "_index_put_impl"), _scatter),
    **dict.fromkeys(("scatter", "scatter_add", "scatter_reduce"), _scatter),
}
OVERWRITES = {"copy", "fill", "zero", "normal", "uniform", "random", "exponential", "bernoulli"}  # without reading


def rule_for(name):
    """The rule for one of torch's own ops."""
    return _RULES.get(name, light)
