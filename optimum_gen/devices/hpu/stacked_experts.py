"""A block's experts in stacks, from which a step gathers and widens only those that its tokens chose.

This needs no fused operator, and its shapes depend only on the number of tokens.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from optimum_gen.devices.hpu.quantized import GaudiLinear, is_quantized
from optimum_gen.devices.quantized import DequantizingLinear
from optimum_gen.devices.stacking import are_alike, stack_tensors

WIDENED_AT_ONCE = 8  # experts
PROJECTIONS = ("w1", "w3", "w2")  # gate, up and down
STACKED_TENSORS = ("weight", "codes", "scales", "row_scales", "zeros", "order", "bias")


class LayerStack:
    """One linear layer of every expert. Each of its tensors has the experts along its first axis."""

    def __init__(self, layers: list[Any]) -> None:
        self.first = layers[0]
        self.tensors: dict[str, Tensor] = {}
        for name in STACKED_TENSORS:
            if isinstance(own := getattr(self.first, name, None), Tensor):
                self.tensors[name] = stack_tensors(layers, name).view(len(layers), *own.shape)

    def multiply(self, hidden: Tensor, experts: Tensor | slice) -> Tensor:
        """Each matrix of `hidden` [n, tokens, I] through the layer of one of n `experts`."""
        stored = {name: _select(stack, experts) for name, stack in self.tensors.items()}
        bias, order = stored.pop("bias", None), stored.pop("order", None)
        if order is not None:
            hidden = hidden.gather(2, order[:, None].expand(-1, hidden.shape[1], -1))
        product = self.product(hidden, stored)
        return product if bias is None else product + bias[:, None]

    def product(self, hidden: Tensor, stored: dict[str, Tensor]) -> Tensor:
        """`stored` has the n experts' parts of `tensors`."""
        return hidden @ self._matrices(stored, hidden.dtype)

    def _matrices(self, stored: dict[str, Tensor], dtype: torch.dtype) -> Tensor:
        """[n, I, O]."""
        layer = self.first
        if isinstance(layer, GaudiLinear):
            widened = layer.widen_from(stored)
            return widened if layer.is_transposed else widened.transpose(1, 2)
        if isinstance(layer, DequantizingLinear):
            return layer.quantized(**stored).dequantize(dtype).transpose(1, 2)
        return stored["weight"].transpose(1, 2)


def _select(stack: Tensor, experts: Tensor | slice) -> Tensor:
    return stack.index_select(0, experts) if isinstance(experts, Tensor) else stack[experts]


class StackedExperts:
    """This rank's experts, whose ids start at `first`. Both ways to mix them do what `Kernels.experts` does."""

    def __init__(self, experts: list[Any], first: int, dtype: torch.dtype, kind: type[LayerStack] = LayerStack) -> None:
        self._first, self._count, self._any_expert = first, len(experts), experts[0]
        names = (*experts[0].inward, "w2")
        *self._inward, self._down = (kind([getattr(each, name) for each in experts]) for name in names)

        # Bytes that one expert moves. Widening writes a copy and reads it, and so does gathering.
        layer = experts[0].w1
        stored = sum(stack.nbytes for stack in self._inward[0].tensors.values()) // self._count
        widening = 2 * layer.in_features * layer.out_features * dtype.itemsize if is_quantized(layer) else 0
        in_place, gathered = stored + widening, 3 * stored + widening
        self._most_gathered = self._count * in_place // gathered

    @staticmethod
    def can_hold(experts: list[Any]) -> bool:
        for name in (*experts[0].inward, "w2"):
            layers = [getattr(expert, name) for expert in experts]
            if not (type(layers[0]) is nn.Linear or is_quantized(layers[0])) or not are_alike(layers):
                return False
        return True

    def is_worth_gathering(self, routing: Tensor) -> bool:
        """Whether an expert for each choice moves fewer bytes than every expert once."""
        return routing.numel() <= self._most_gathered

    def mix_chosen(self, hidden: Tensor, routing: Tensor, weights: Tensor) -> Tensor:
        """Gathers an expert for each choice. Another rank's choice runs through one of ours, and is then dropped."""
        tokens, top_k = routing.shape
        wanted = routing - self._first
        own = wanted.clamp(0, self._count - 1)
        rows = hidden[:, None].expand(-1, top_k, -1).reshape(tokens * top_k, 1, -1)
        groups = zip(rows.split(WIDENED_AT_ONCE), own.flatten().split(WIDENED_AT_ONCE), strict=True)
        outputs = torch.cat([self._run(some_rows, experts) for some_rows, experts in groups]).view(tokens, top_k, -1)
        return _weighted(outputs, weights * (own == wanted)).sum(1).to(hidden.dtype)

    def mix_all(self, hidden: Tensor, routing: Tensor, weights: Tensor) -> Tensor:
        """Runs every expert on every token."""
        ids = torch.arange(self._first, self._first + self._count, device=routing.device)
        shares = (weights * (routing == ids[:, None, None])).sum(-1)  # [experts, tokens]
        total = torch.zeros_like(hidden, dtype=torch.float32)
        for start in range(0, self._count, WIDENED_AT_ONCE):
            end = min(start + WIDENED_AT_ONCE, self._count)
            outputs = self._run(hidden.expand(end - start, -1, -1), slice(start, end))
            total = total + _weighted(outputs, shares[start:end]).sum(0)
        return total.to(hidden.dtype)

    def _run(self, hidden: Tensor, experts: Tensor | slice) -> Tensor:
        parts = [layer.multiply(hidden, experts) for layer in self._inward]
        return self._down.multiply(self._any_expert.activate(*parts), experts)


class Arrangement(NamedTuple):
    """How a block's experts run. With both, the operator takes the steps of many tokens."""

    operator: Any  # an `ExpertOperator`, or None
    stack: StackedExperts | None


def _weighted(outputs: Tensor, weights: Tensor) -> Tensor:
    """In float32. An expert may overflow on a token that did not choose it, which a weight of zero would not cancel."""
    weights = weights[..., None]
    return (outputs.float() * weights).masked_fill(weights == 0, 0)
