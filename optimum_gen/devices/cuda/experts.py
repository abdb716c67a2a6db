"""A block's experts as two stacks of weights, so that a step takes a few kernels and reads only the chosen experts."""

from typing import Any

import torch
from torch import Tensor

from optimum_gen.devices.cuda.matrices import multiply_few, widen
from optimum_gen.devices.cuda.stacking import can_stack, stack_weights
from optimum_gen.devices.stacking import stack_tensors

ALIGNMENT = 8  # torch's grouped product wants rows of whole 16 bytes
MOST_GROUPS = 1023  # that it takes
FEW_CHOICES = 16  # up to this many, sorting them by expert costs more than it saves


def has_grouped_product(dtype: torch.dtype) -> bool:
    """Whether torch has a kernel that reads the groups' sizes on this GPU. Its stand-in reads them on the host."""
    is_recent = hasattr(torch.nn.functional, "grouped_mm")
    return is_recent and dtype == torch.bfloat16 and torch.cuda.get_device_capability()[0] in (9, 10)


class _Stack:
    """One linear layer of every expert."""

    def __init__(self, layers: list[Any], count: int) -> None:
        self.count, self.weight = count, stack_weights(layers)
        self.bias = None if layers[0].bias is None else stack_tensors(layers, "bias").view(count, -1)

    def multiply(self, hidden: Tensor, chosen: Tensor, ends: Tensor | None) -> Tensor:
        """Row n through expert `chosen[n]`. With `ends`, the rows are sorted, and each expert's end there."""
        if ends is None:
            output = multiply_few(hidden, self.weight, self.count, chosen)
        else:
            matrices = widen(self.weight, hidden.dtype).unflatten(0, (self.count, -1))
            output = torch.nn.functional.grouped_mm(hidden, matrices.transpose(1, 2), offs=ends)
        return output if self.bias is None else output + self.bias[chosen]


class StackedExperts:
    """This rank's experts of one `MoeBlock`."""

    def __init__(self, block: Any, dtype: torch.dtype) -> None:
        experts = [block.experts[index] for index in block.experts_range]
        self._first, self._count, self._has_all = block.experts_min, len(experts), len(experts) == block.num_experts
        self._activate, self._inward_count = experts[0].activate, len(experts[0].inward)
        self._gate_up, self._down = (_Stack(layers, len(experts)) for layers in _layers(block))
        is_aligned = all(size % ALIGNMENT == 0 for size in (self._gate_up.weight.shape[1], self._down.weight.shape[1]))
        self._can_group = is_aligned and self._count <= MOST_GROUPS and has_grouped_product(dtype)
        # Reading an expert once for each choice pays until that moves more than the other way would.
        if not isinstance(self._down.weight, Tensor):
            self._most_ungrouped = 2 * self._count
        else:
            self._most_ungrouped = FEW_CHOICES if self._can_group else self._count

    @staticmethod
    def can_hold(block: Any) -> bool:
        return all(map(can_stack, _layers(block)))

    def serves(self, routing: Tensor) -> bool:
        return self._can_group or routing.numel() <= self._most_ungrouped

    def mix(self, hidden: Tensor, routing: Tensor, weights: Tensor) -> Tensor:
        """As `Kernels.experts`."""
        tokens, top_k = routing.shape
        # Another rank's expert gets the number `count`, and so is sorted behind every group.
        chosen, is_foreign = routing.flatten(), None
        if not self._has_all:
            is_foreign = (chosen < self._first) | (chosen >= self._first + self._count)
            chosen = (chosen - self._first).masked_fill(is_foreign, self._count)
        if len(chosen) <= self._most_ungrouped:
            outputs = self._run(hidden[:, None].expand(-1, top_k, -1).flatten(0, 1), chosen, None)
        else:
            ranked, order = chosen.short().sort(stable=True)  # a radix sort, which takes longer for wider numbers
            numbers = torch.arange(self._count, dtype=ranked.dtype, device=ranked.device)
            ends = torch.searchsorted(ranked, numbers, right=True, out_int32=True)
            outputs = self._run(hidden.index_select(0, order // top_k), ranked.int(), ends)
            places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
            outputs = outputs.index_select(0, places)
        if is_foreign is not None:  # these rows may hold anything, and a weight of zero would not cancel a NaN
            outputs = outputs.masked_fill(is_foreign[:, None], 0)
        return torch.bmm(weights[:, None], outputs.view(tokens, top_k, -1))[:, 0]

    def _run(self, hidden: Tensor, chosen: Tensor, ends: Tensor | None) -> Tensor:
        if not self._has_all:
            chosen = chosen.clamp(max=self._count - 1)
        parts = self._gate_up.multiply(hidden, chosen, ends).chunk(self._inward_count, dim=-1)
        return self._down.multiply(self._activate(*parts), chosen, ends)


def _layers(block: Any) -> tuple[list[Any], list[Any]]:
    """Each expert's gate and up layers in turn, and each expert's down layer."""
    experts = [block.experts[index] for index in block.experts_range]
    inward = [getattr(expert, name) for expert in experts for name in expert.inward]
    return inward, [expert.w2 for expert in experts]
