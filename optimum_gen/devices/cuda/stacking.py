"""The weights of several linear layers as one weight, which a GPU's products take whole."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from optimum_gen.devices.cuda.matrices import Weight
from optimum_gen.devices.quantized import DequantizingLinear
from optimum_gen.devices.stacking import are_alike, stack_tensors


def can_stack(layers: Sequence[Any]) -> bool:
    """Whether these linear layers are all plain, or all quantized alike and with their columns in order."""
    if all(type(layer) is nn.Linear for layer in layers):
        return True
    if not all(isinstance(layer, DequantizingLinear) for layer in layers):
        return False
    first = layers[0].quantized()
    return are_alike(layers) and first.order is None and first.shape[0] % first.rows == 0


def stack_weights(layers: Sequence[Any]) -> Weight:
    """The layers' weights, one below another."""
    if isinstance(layers[0], nn.Linear):
        return stack_tensors(layers, "weight")
    first = layers[0].quantized()
    zeros = first.zeros if isinstance(first.zeros, int) else stack_tensors(layers, "zeros")
    row_scales = None if first.row_scales is None else stack_tensors(layers, "row_scales")
    codes, scales = stack_tensors(layers, "codes"), stack_tensors(layers, "scales")
    return replace(first, codes=codes, scales=scales, zeros=zeros, row_scales=row_scales)
