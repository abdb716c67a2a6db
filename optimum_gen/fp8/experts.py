"""Mixtures of experts under FP8.

On Gaudi, Neural Compressor swaps a block's fused op for one that measures, or one that takes FP8 weights. Elsewhere
the experts are plain linear layers to it. The two kinds of measurement are made to serve either way.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from optimum_gen.devices.base import Device
from optimum_gen.devices.hpu import FUSED_ACTIVATIONS
from optimum_gen.devices.hpu.operators import FP8_TOLERANCE
from optimum_gen.devices.hpu.stacked_experts import Arrangement, StackedExperts
from optimum_gen.fp8.gathering import Fp8Stack
from optimum_gen.fp8.measurements import Maxima, Measurements
from optimum_gen.layers.experts import Expert
from optimum_gen.layers.moe import MoeBlock

BLOCK_CLASS, EXPERT_CLASS = "GaudiMixtralSparseMoeBlock", "MixtralBlockSparseTop2MLP"  # what it looks for
ROUTERS = ("gate", "shared_expert_gate")  # a rounded score would send a token to other experts
UNSEEN = Maxima((0.0,))
FUSED_OP = "mixture_of_experts.fp8"
PROOF_HEADROOM = 16  # from the spread of a proof's inputs to the largest measured one, so that no scale clips them


def linears(block_path: str, index: int, names: Sequence[str] = ("w1", "w2", "w3")) -> list[str]:
    """The paths of one expert's gate, down and up projections, or of those with these `names`."""
    return [f"{block_path}.experts.{index}.{name}" for name in names]


def reached(path: str, count: int, measurements: Measurements) -> dict[int, tuple[float, float]]:
    """For each expert that got a token, the largest input and the largest value inside it."""
    fused, found = measurements.get(path), {}
    for index in range(count):
        gate, down, up = (max(measurements.get(name, UNSEEN).inputs, default=0.0) for name in linears(path, index))
        outer, inner = max(gate, up), down
        if fused and len(fused.outputs) == 1 + count and all(name in measurements for name in linears(path, index)):
            outer, inner = max([outer, *fused.inputs]), max(inner, fused.outputs[1 + index])
        if outer and inner:
            found[index] = (outer, inner)
    return found


def as_measurements(path: str, count: int, maxima: dict[int, tuple[float, float]]) -> Measurements:
    """Entries for these experts' layers, and for a fused op that holds only them, in this order."""
    inners = [inner for _, inner in maxima.values()]
    # The op's result is not quantized, and scales beyond its experts are not used, but all must be there.
    outputs = (1.0, *inners, *[1.0] * (count - len(inners)))
    entries = {path: Maxima((max((outer for outer, _ in maxima.values()), default=1.0),), outputs)}
    for index, (outer, inner) in maxima.items():
        entries |= zip(linears(path, index), (Maxima((outer,)), Maxima((inner,)), Maxima((outer,))), strict=True)
    return entries


class Subset:
    """Some experts of a block, numbered from 0, as a kernel wants to see a block."""

    def __init__(self, block: Any, members: Sequence[int], device: Device) -> None:
        self.experts = [block.experts[index] for index in members]
        self.experts_range, self.experts_min, self.experts_max = range(len(members)), 0, len(members) - 1
        self.mixture, self.activation, self.num_experts = block.mixture, block.activation, block.num_experts
        self.arrangement: Any = None
        self._kernels = block.kernels
        self._ids = _renumbering(members, block.num_experts).to(device.torch_device)

    def mix(self, hidden: Tensor, routing: Tensor, weights: Tensor) -> Tensor:
        """These experts' part of the block's sum. `routing` has the block's ids."""
        return self._kernels.experts(self, hidden, _look_up(self._ids, routing), weights)


class GatheredBlock:
    """A block on Gaudi whose `chosen` experts are plain FP8 layers. A step of few tokens gathers its own."""

    def __init__(self, block: Any, chosen: Sequence[int]) -> None:
        self.block, self._chosen = block, chosen
        self._rest = [index for index in block.experts_range if index not in chosen]

    def connect(self, device: Any) -> None:
        """Call once the layers have been patched."""
        subsets = [self._in_fp8(device)] if self._chosen else []
        if self._rest:
            subsets.append(self._in_high_precision(device))
        self.block.call_dynamic_moe_op = functools.partial(_mix_subsets, subsets)

    def _in_fp8(self, device: Any) -> Subset:
        subset = Subset(self.block, self._chosen, device)
        subset.arrangement = Arrangement(None, StackedExperts(subset.experts, 0, device.dtype, Fp8Stack))
        device.flush()  # which frees the weights that were stacked
        return subset

    def _in_high_precision(self, device: Any) -> Subset:
        subset = Subset(self.block, self._rest, device)
        device.arrange_experts(subset)
        return subset


def _mix_subsets(subsets: list[Subset], hidden: Tensor, routing: Tensor, weights: Tensor) -> Tensor:
    parts = [subset.mix(hidden, routing, weights) for subset in subsets]
    return sum(parts[1:], parts[0])


class FusedBlock:
    """Hands the `chosen` experts of a block to Neural Compressor's fused op. The others keep the plain one.

    `largest_input` is what the op's scale was made for, and None in a run that measures.
    """

    def __init__(self, block: Any, chosen: Sequence[int], largest_input: float | None) -> None:
        self.block, self._chosen, self._largest_input = block, chosen, largest_input
        self._fallback = GatheredBlock(block, chosen)
        self._rest_indices = [index for index in block.experts_range if index not in chosen]
        self._activation = FUSED_ACTIVATIONS[block.activation]
        self._chosen_ids = None
        self._compiled_shapes: set[torch.Size] = set()
        if largest_input is not None:  # the op takes one unbroken run of ids
            block.experts_range, block.experts_min, block.experts_max = list(chosen), 0, len(chosen) - 1
            if list(chosen) != list(range(len(chosen))):
                self._chosen_ids = _renumbering(chosen, block.num_experts).to(block.gate.weight.device)
        block.__class__ = _named(MoeBlock, BLOCK_CLASS)
        for index in chosen:
            block.experts[index].__class__ = _named(Expert, EXPERT_CLASS)

    def connect(self, device: Any) -> None:
        """Call once the block has been patched."""
        self._device, self._patched_op = device, self.block.call_dynamic_moe_op
        if self._largest_input is not None and not self._prove(self._largest_input):
            self._fallback.connect(device)
            return
        self._rest = Subset(self.block, self._rest_indices, device) if self._rest_indices else None
        self._compiled_mix = device.compile(self._mix)
        self.block.call_dynamic_moe_op = self._mix_in_a_graph if device.compiles else self._mix

    def _prove(self, largest_input: float) -> bool:
        """Whether the op agrees with the first and the last of its experts, called as layers."""
        device, compared = self._device, sorted({self._chosen[0], self._chosen[-1]})
        routing = torch.tensor([compared, compared[::-1]])

        def make_inputs(random: Any) -> tuple[Tensor, ...]:
            hidden = random(len(routing), self.block.mixture.hidden_size) * largest_input / PROOF_HEADROOM
            return hidden, routing, random(*routing.shape).sigmoid()

        def plain(hidden: Tensor, routing: Tensor, weights: Tensor) -> Tensor:
            on_card, total = hidden.to(device.dtype).to(device.torch_device), torch.zeros_like(hidden)
            for index in compared:
                total += self.block.experts[index](on_card).cpu() * (weights * (routing == index)).sum(-1, keepdim=True)
            return total

        gate = self.block.experts[compared[0]].w1
        sizes = (gate.weight.shape, gate.weight.dtype, torch.as_tensor(gate.scale_weight).shape, self._activation)
        return device.operators.prove(FUSED_OP, sizes, self._mix_chosen, plain, make_inputs, 2 * FP8_TOLERANCE)

    def _mix_in_a_graph(self, hidden: Tensor, routing: Tensor, weights: Tensor) -> Tensor:
        """A direct call of the model runs its layers uncompiled, but the op is right only inside a graph."""
        if torch.compiler.is_compiling():
            return self._mix(hidden, routing, weights)
        if hidden.shape not in self._compiled_shapes:
            self._compiled_shapes.add(hidden.shape)
            self._device.expect_compilations(1)
        return self._compiled_mix(hidden, routing, weights)

    def _mix(self, hidden: Tensor, routing: Tensor, weights: Tensor) -> Tensor:
        mixed = self._mix_chosen(hidden, routing, weights)
        return mixed if self._rest is None else mixed + self._rest.mix(hidden, routing, weights)

    def _mix_chosen(self, hidden: Tensor, routing: Tensor, weights: Tensor) -> Tensor:
        chosen = routing if self._chosen_ids is None else _look_up(self._chosen_ids, routing)
        return self._patched_op(hidden, chosen, weights, activation=self._activation)


def _renumbering(members: Sequence[int], count: int) -> Tensor:
    """The others get ids past the members', which the op skips as it skips another rank's experts."""
    order = [*members, *(index for index in range(count) if index not in members)]
    return torch.tensor(order).argsort()


def _look_up(table: Tensor, ids: Tensor) -> Tensor:
    return table.index_select(0, ids.flatten()).view(ids.shape)


@functools.cache
def _named(base: Any, name: str) -> type[Any]:
    return type(name, (base,), {})
