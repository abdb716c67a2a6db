"""Experts on the tuned CPU path: each of their layers is one product, in which a row goes to its own expert."""

from typing import Any

from torch import Tensor

from optimum_gen.devices.cpu.launcher import Launcher
from optimum_gen.devices.cpu.linear import Gating, PackedLinear, matrices_of
from optimum_gen.devices.cpu.operations import by_rows, dense


def linears_of(block: Any) -> list[Any]:
    experts = list(block.experts)[block.experts_min : block.experts_max + 1]
    return [expert._modules[name] for expert in experts for name in (*expert.inward, "w2")]


class PackedExperts:
    def __init__(self, block: Any, launcher: Launcher) -> None:
        self.linears, self._launcher = linears_of(block), launcher
        self.are_packed = all(type(linear) is PackedLinear for linear in self.linears)
        if self.are_packed:
            expert = block.experts[block.experts_min]
            self._activate, count = expert.activate, len(expert.inward) + 1
            *self._inward, self._down = (
                matrices_of(self.linears[start::count], launcher, block.experts_min) for start in range(count)
            )
            terms = getattr(expert.act_fn, "sigmoid_terms", None)
            is_gated = len(self._inward) == 2 and expert.clamp is None and self._inward[0].can_gate(self._inward[1])
            self._gating = Gating(self._inward[1], terms) if is_gated and terms else None

    def mix(self, hidden: Tensor, routing: Tensor, weights: Tensor) -> Tensor:
        if weights.shape != routing.shape or len(routing) != len(hidden):
            raise ValueError(f"the routing does not fit {len(hidden)} tokens")
        routing = routing.long().contiguous()
        if self._gating:
            inner = self._inward[0].multiply(hidden, routing, self._gating)
        else:
            inner = self._activate(*(layer.multiply(hidden, routing) for layer in self._inward))
        results, output = self._down.multiply(inner, routing), self._launcher.empty((len(hidden), self._down.outputs))
        self._launcher.run(
            by_rows("weighted_sum", output, results, dense(weights), output, routing.shape[1], output=output)
        )
        return output
