"""Mixtures of experts under FP8.

On Gaudi, Neural Compressor swaps a block's fused op for one that measures, or one that takes FP8 weights. Elsewhere
the experts are plain linear layers to it. The two kinds of measurement are made to serve either way.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from optimum_gen.devices.base import Device
from optimum_gen.devices.hpu import FUSED_ACTIVATIONS
from optimum_gen.fp8.measurements import Maxima, Measurements
from optimum_gen.layers.experts import Expert
from optimum_gen.layers.moe import MoeBlock

BLOCK_CLASS, EXPERT_CLASS = "GaudiMixtralSparseMoeBlock", "MixtralBlockSparseTop2MLP"  # what it looks for
ROUTERS = ("gate", "shared_expert_gate")  # a rounded score would send a token to other experts
UNSEEN = Maxima((0.0,))


def linears(block_path: str, index: int) -> list[str]:
    """The paths of one expert's gate, down and up projections."""
    return [f"{block_path}.experts.{index}.{name}" for name in ("w1", "w2", "w3")]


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


class Subset(NamedTuple):
    """Some experts of a block, numbered from 0, as a kernel wants to see a block."""

    experts: list[nn.Module]
    experts_range: range
    experts_min: int
    experts_max: int
    activation: str
    arrangement: Any = None


class FusedBlock:
    """Hands the `chosen` experts of a block to Neural Compressor's fused op. The others keep the plain one."""

    def __init__(self, block: Any, chosen: Sequence[int], measures: bool) -> None:
        self.block = block
        rest = [index for index in block.experts_range if index not in chosen]
        where = block.gate.weight.device
        self._rest = Subset([block.experts[i] for i in rest], range(len(rest)), 0, len(rest) - 1, block.activation)
        self._rest_ids = _renumbering(rest, block.num_experts).to(where) if rest else None
        self._chosen_ids = None
        self._compiled_shapes: set[torch.Size] = set()
        if not measures:  # the op takes one unbroken run of ids
            block.experts_range, block.experts_min, block.experts_max = list(chosen), 0, len(chosen) - 1
            if list(chosen) != list(range(len(chosen))):
                self._chosen_ids = _renumbering(chosen, block.num_experts).to(where)
        block.__class__ = _named(MoeBlock, BLOCK_CLASS)
        for index in chosen:
            block.experts[index].__class__ = _named(Expert, EXPERT_CLASS)

    def connect(self, device: Device) -> None:
        """Call once the block has been patched."""
        self._device, self._patched_op = device, self.block.call_dynamic_moe_op
        self._compiled_mix = device.compile(self._mix)
        self.block.call_dynamic_moe_op = self._mix_in_a_graph if device.compiles else self._mix

    def _mix_in_a_graph(self, hidden: Tensor, routing: Tensor, weights: Tensor) -> Tensor:
        """A direct call of the model runs its layers uncompiled, but the op is right only inside a graph."""
        if torch.compiler.is_compiling():
            return self._mix(hidden, routing, weights)
        if hidden.shape not in self._compiled_shapes:
            self._compiled_shapes.add(hidden.shape)
            self._device.expect_compilations(1)
        return self._compiled_mix(hidden, routing, weights)

    def _mix(self, hidden: Tensor, routing: Tensor, weights: Tensor) -> Tensor:
        chosen = routing if self._chosen_ids is None else _look_up(self._chosen_ids, routing)
        mixed = self._patched_op(hidden, chosen, weights, activation=FUSED_ACTIVATIONS[self._rest.activation])
        if self._rest_ids is None:
            return mixed
        return mixed + self.block.kernels.experts(self._rest, hidden, _look_up(self._rest_ids, routing), weights)


def _renumbering(members: Sequence[int], count: int) -> Tensor:
    """The others get ids past the members', which the op skips as it skips another rank's experts."""
    order = [*members, *(index for index in range(count) if index not in members)]
    return torch.tensor(order).argsort()


def _look_up(table: Tensor, ids: Tensor) -> Tensor:
    return table.index_select(0, ids.flatten()).view(ids.shape)


@functools.cache
def _named(base: Any, name: str) -> type[Any]:
    return type(name, (base,), {})
