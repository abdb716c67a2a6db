"""A GPU's linear layers, plain and quantized."""

from functools import partial

from torch import Tensor, nn
from torch.nn import functional as F

from optimum_gen.devices.cuda.matrices import Weight, is_worth_compiling, multiply_few, widen
from optimum_gen.devices.joining import QUERY_KEY_VALUE, joinable, share_product
from optimum_gen.devices.quantized import DequantizingLinear, QuantizedWeight
from optimum_gen.devices.stacking import stack_tensors

FEW_ROWS = {4: 2, 8: 3}  # by bits. Up to this many, reading the codes once for each row beats widening them


def linear(hidden: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    """As `F.linear`. For one row, a compiled sum comes closer to the memory's bandwidth than cuBLAS does."""
    rows = hidden.flatten(0, -2)
    if len(rows) > (1 if isinstance(weight, Tensor) else FEW_ROWS[weight.bits]) or not is_worth_compiling(
        *weight.shape
    ):
        return F.linear(hidden, widen(weight, hidden.dtype), bias)
    output = multiply_few(rows, weight).view(*hidden.shape[:-1], -1)
    return output if bias is None else output + bias


class PlainLinear(nn.Linear):
    def forward(self, hidden: Tensor) -> Tensor:
        return linear(hidden, self.weight.detach(), self.bias)


class QuantizedLinear(DequantizingLinear):
    def multiply(self, hidden: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> Tensor:
        return linear(hidden, weight, bias)


def join_projections(attention: nn.Module) -> None:
    """Make one product of the queries, keys and values. Alone, the last two are too small to fill a GPU.

    Does nothing unless the module has all three as plain layers, all with a bias or all without.
    """
    if layers := joinable(attention, QUERY_KEY_VALUE, [nn.Linear]):
        weight = stack_tensors(layers, "weight")
        bias = None if layers[0].bias is None else stack_tensors(layers, "bias")
        share_product(layers, partial(linear, weight=weight, bias=bias))
