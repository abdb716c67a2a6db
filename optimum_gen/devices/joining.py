"""Lets one product serve several linear layers that get the same input, such as those of queries, keys and values.

The layers stay in place under their own names, for families and adapters to call.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

QUERY_KEY_VALUE = ("q_proj", "k_proj", "v_proj")
GATE_AND_UP = ("gate_proj", "up_proj")


def joinable(module: nn.Module, names: Sequence[str], classes: Sequence[type]) -> list[Any]:
    """The module's layers of these names, if they are all of one of `classes` and take the same input. Else none."""
    layers: list[Any] = [getattr(module, name, None) for name in names]
    if type(layers[0]) not in classes or any(type(layer) is not type(layers[0]) for layer in layers):
        return []
    return layers if len({(layer.in_features, layer.bias is None) for layer in layers}) == 1 else []


def share_product(layers: Sequence[Any], product: Callable[[Tensor], Tensor]) -> None:
    """Make the layers take their outputs from `product`, which gives all of them side by side."""
    shared = _SharedProduct(product, [layer.out_features for layer in layers])
    for index, layer in enumerate(layers):
        layer.shared_product, layer.place_in_product = shared, index
        layer.__class__ = _sharing(layer.__class__)


@functools.cache
def _sharing(base: type[nn.Module]) -> type[nn.Module]:
    """A subclass, since a `forward` that is set on each instance would be compiled anew for every decoder layer."""

    def forward(self: Any, hidden: Tensor) -> Tensor:
        return self.shared_product.output(self.place_in_product, hidden)

    return type(base.__name__, (base,), {"forward": forward})


class _SharedProduct:
    """The first layer that gets an input computes for all."""

    def __init__(self, product: Callable[[Tensor], Tensor], sizes: list[int]) -> None:
        self._product, self._sizes = product, sizes
        self._input: Tensor | None = None
        self._waiting: dict[int, Tensor] = {}  # outputs for that input that no layer has returned yet

    def output(self, index: int, hidden: Tensor) -> Tensor:
        if index not in self._waiting or hidden is not self._input:
            self._waiting = dict(enumerate(self._product(hidden).split(self._sizes, dim=-1)))
        output = self._waiting.pop(index)
        self._input = hidden if self._waiting else None
        return output
