"""A GPU's linear layers, plain and quantized."""

from functools import partial

from torch import Tensor, nn
from torch.nn import functional as F

from optimum_gen.devices.cuda.matrices import Weight, is_worth_compiling, multiply_few, widen
from optimum_gen.devices.quantized import DequantizingLinear, QuantizedWeight
from optimum_gen.devices.stacking import stack_tensors

FEW_ROWS = {4: 2, 8: 3}  # by bits. Up to this many, reading the codes once for each row beats widening them
PROJECTIONS = ("q_proj", "k_proj", "v_proj")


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
    layers = [layer for name in PROJECTIONS if type(layer := getattr(attention, name, None)) is nn.Linear]
    if len(layers) < len(PROJECTIONS) or len({(layer.weight.shape[1], layer.bias is None) for layer in layers}) > 1:
        return
    joined = _Joined(layers)
    for index, layer in enumerate(layers):
        layer.forward = partial(joined.output, index)  # type: ignore[method-assign]


class _Joined:
    """The layers stay in place for families and adapters to call. The first that gets an input computes for all."""

    def __init__(self, layers: list[nn.Linear]) -> None:
        self._sizes = [len(layer.weight) for layer in layers]
        self._weight = stack_tensors(layers, "weight")
        self._bias = None if layers[0].bias is None else stack_tensors(layers, "bias")
        self._input: Tensor | None = None
        self._waiting: dict[int, Tensor] = {}  # outputs for that input that no layer has returned yet

    def output(self, index: int, hidden: Tensor) -> Tensor:
        if hidden is not self._input or index not in self._waiting:
            self._waiting = dict(enumerate(linear(hidden, self._weight, self._bias).split(self._sizes, dim=-1)))
        output = self._waiting.pop(index)
        self._input = hidden if self._waiting else None
        return output
