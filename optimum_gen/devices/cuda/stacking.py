"""Lays the weights of several linear layers one below another, so that one product can serve them all."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from optimum_gen.devices.cuda.matrices import Weight
from optimum_gen.devices.quantized import DequantizingLinear, QuantizedWeight


def can_stack(layers: Sequence[Any]) -> bool:
    """Whether these linear layers are all plain, or all quantized alike and with their columns in order."""
    if all(type(layer) is nn.Linear for layer in layers):
        return True
    if not all(isinstance(layer, DequantizingLinear) for layer in layers):
        return False
    weights = [layer.quantized() for layer in layers]
    if len({_form(weight) for weight in weights}) > 1 or any(weight.order is not None for weight in weights):
        return False
    first = weights[0]
    has_one_table = first.table is None or all(torch.equal(weight.table, first.table) for weight in weights)
    return has_one_table and first.shape[0] % first.rows == 0


def _form(weight: QuantizedWeight) -> tuple[object, ...]:
    zero = weight.zeros if isinstance(weight.zeros, int) else None
    kinds = weight.codes.dtype, weight.scales.dtype, weight.table is None
    return *kinds, zero, weight.shape, weight.group, weight.rows


def stack_weights(layers: Sequence[Any]) -> Weight:
    """The layers' weights, one below another."""
    if isinstance(layers[0], nn.Linear):
        return stack_tensors(layers, "weight")
    first = layers[0].quantized()
    zeros = first.zeros if isinstance(first.zeros, int) else stack_tensors(layers, "zeros")
    return replace(first, codes=stack_tensors(layers, "codes"), scales=stack_tensors(layers, "scales"), zeros=zeros)


def stack_tensors(layers: Sequence[Any], name: str) -> Tensor:
    """Each layer keeps a view of the stack in place of its own tensor, so nothing is held twice."""
    tensors = [getattr(layer, name) for layer in layers]
    stack = torch.cat(tensors).detach()
    for tensor, part in zip(tensors, stack.split([len(each) for each in tensors]), strict=True):
        tensor.data = part
    return stack
