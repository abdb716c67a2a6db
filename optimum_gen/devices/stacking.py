"""Lays the tensors of several linear layers one below another, so that one product or one gather serves them all."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def are_alike(layers: Sequence[Any]) -> bool:
    """Whether these layers are of one class and one layout, and differ only in their weights."""
    if len({_layout(layer) for layer in layers}) > 1:
        return False
    table = getattr(layers[0], "table", None)
    return table is None or bool((torch.stack([layer.table for layer in layers]) == table).all())


def _layout(layer: Any) -> tuple[object, ...]:
    tensors = (*layer.named_parameters(), *layer.named_buffers())
    sizes = ((name, value) for name, value in vars(layer).items() if isinstance(value, int))
    return type(layer), *((name, tensor.dtype, tensor.shape) for name, tensor in tensors), *sizes


def stack_tensors(layers: Sequence[Any], name: str, axis: int = 0) -> Tensor:
    """Each layer keeps a view of the stack in place of its own tensor, so nothing is held twice."""
    tensors = [getattr(layer, name) for layer in layers]
    stack = torch.cat(tensors, axis).detach()
    start = 0
    for tensor, part in zip(tensors, stack.split([each.shape[axis] for each in tensors], axis), strict=True):
        tensor.data = part
        vars(tensor)["place_in_stack"] = stack, axis, range(start, start + part.shape[axis])  # for `overwrite`
        start += part.shape[axis]
    return stack
