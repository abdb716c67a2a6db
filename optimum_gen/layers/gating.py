"""The first half of a gated MLP."""

from collections.abc import Callable
from typing import Any

from torch import Tensor


def gated(gate: Any, up: Any, activation: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
    """`activation(gate(hidden)) * up(hidden)`, in one pass if the device's linear layers can do that."""
    if hasattr(type(gate), "fuses_with") and gate.fuses_with(up, activation):
        return gate.gated(up, activation, hidden)
    return activation(gate(hidden)) * up(hidden)
