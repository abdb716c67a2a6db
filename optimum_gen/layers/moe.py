"""The mixture-of-experts block of every family. Its shapes are static, and it drops no token.

Attribute names and `call_dynamic_moe_op` are those that Intel Neural Compressor expects of such a block.
"""

from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN

from optimum_gen.devices.kernels import Kernels
from optimum_gen.errors import InputError
from optimum_gen.layers.step import Step, real_tokens
from optimum_gen.parallel.plan import WIDTH, Split, Stored, by_input, by_output, share


@dataclass(frozen=True, kw_only=True)
class Mixture:
    """A model's experts, as plain numbers."""

    layers: Collection[int]  # the others are dense
    experts: int
    top_k: int
    hidden_size: int
    width: int
    activation: str
    normalizes: bool = True  # the chosen experts' weights sum to 1
    shared_width: int | None = None  # of a gated expert that every token passes through

    def __post_init__(self) -> None:
        if not 0 < self.top_k <= self.experts:
            raise InputError(f"This config sends each token to {self.top_k} experts, and has {self.experts}.")

    def own_experts(self, rank: int, ranks: int) -> range:
        """The experts of one rank, when each holds whole ones."""
        if ranks > self.experts:
            raise InputError(
                f"This model has {self.experts} experts, too few for {ranks} ranks with parallel_strategy ep. "
                "Leave that out, and each expert is split by width."
            )
        return share(self.experts, ranks, rank)


def _linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False, device="meta")


class Expert(nn.Module):
    def __init__(self, hidden_size: int, width: int, activation: str) -> None:
        super().__init__()
        self.w1 = _linear(hidden_size, width)  # gate
        self.w2 = _linear(width, hidden_size)  # down
        self.w3 = _linear(hidden_size, width)  # up
        self.act_fn = ACT2FN[activation]

    def forward(self, hidden: Tensor) -> Tensor:
        return self.w2(self.act_fn(self.w1(hidden)) * self.w3(hidden))


class SharedExpert(nn.Module):
    def __init__(self, hidden_size: int, width: int, activation: str) -> None:
        super().__init__()
        self.gate_proj, self.up_proj = _linear(hidden_size, width), _linear(hidden_size, width)
        self.down_proj, self.act_fn = _linear(width, hidden_size), ACT2FN[activation]

    def forward(self, hidden: Tensor) -> Tensor:
        return self.down_proj(self.act_fn(self.gate_proj(hidden)) * self.up_proj(hidden))


class MoeBlock(nn.Module):
    """Returns this rank's partial sum. `experts` is indexed by global id; other ranks' are empty modules."""

    def __init__(self, mixture: Mixture, kernels: Kernels, ep_rank: int = 0, ep_size: int = 1) -> None:
        super().__init__()
        self.mixture, self.kernels, self.activation = mixture, kernels, mixture.activation
        self.num_experts, self.ep_size = mixture.experts, ep_size
        self.experts_range = mixture.own_experts(ep_rank, ep_size)
        self.experts_min, self.experts_max = self.experts_range[0], self.experts_range[-1]
        size = mixture.hidden_size
        self.gate = _linear(size, mixture.experts)
        self.experts = nn.ModuleList(
            Expert(size, mixture.width, mixture.activation) if index in self.experts_range else nn.Module()
            for index in range(mixture.experts)
        )
        if mixture.shared_width:
            self.shared_expert = SharedExpert(size, mixture.shared_width, mixture.activation)
            self.shared_expert_gate = _linear(size, 1)
        self.load: Tensor | None = None  # how many tokens chose each expert, if that is being counted

    def forward(self, hidden: Tensor, step: Step) -> Tensor:
        tokens = hidden.flatten(0, 1)
        probabilities = torch.softmax(self.gate(tokens), dim=-1, dtype=torch.float32)
        weights, chosen = probabilities.topk(self.mixture.top_k, dim=-1)
        if self.mixture.normalizes:
            weights = weights / weights.sum(-1, keepdim=True)
        if step.router_log is not None:
            step.router_log.append(probabilities)
        if self.load is not None:
            self.load.add_(count_choices(chosen, real_tokens(step).flatten(), self.num_experts))
        mixed = self.call_dynamic_moe_op(tokens, chosen, weights.to(tokens.dtype))
        if self.mixture.shared_width:
            mixed = mixed + torch.sigmoid(self.shared_expert_gate(tokens)) * self.shared_expert(tokens)
        return mixed.reshape(hidden.shape)

    def call_dynamic_moe_op(
        self, hidden_states: Tensor, expert_routing_table: Tensor, router_weights: Tensor
    ) -> Tensor:
        return self.kernels.experts(self, hidden_states, expert_routing_table, router_weights)

    def splits(self) -> dict[str, Split]:
        """How this block's linear layers are cut across ranks."""
        wide, narrow = by_output(WIDTH), by_input(WIDTH)
        splits = {"shared_expert.gate_proj": wide, "shared_expert.up_proj": wide, "shared_expert.down_proj": narrow}
        if self.ep_size == 1:
            for index in self.experts_range:
                splits |= {f"experts.{index}.w1": wide, f"experts.{index}.w2": narrow, f"experts.{index}.w3": wide}
        return splits

    def stored_experts(self, path: str) -> dict[str, list[Stored]]:
        """Where checkpoints keep every expert's weights: one by one under either of two names, or stacked."""
        count, size, width = self.num_experts, self.mixture.hidden_size, self.mixture.width
        layouts = {
            "w1": ("gate_proj", "gate_up_proj", (count, 2 * width, size), slice(width)),
            "w3": ("up_proj", "gate_up_proj", (count, 2 * width, size), slice(width, None)),
            "w2": ("down_proj", "down_proj", (count, size, width), slice(None)),
        }
        return {
            f"{path}.experts.{index}.{name}.weight": [
                Stored(f"{path}.experts.{index}.{name}.weight"),
                Stored(f"{path}.experts.{index}.{other_name}.weight"),
                Stored(f"{path}.experts.{stack}", shape, (index, rows)),
            ]
            for index in range(count)
            for name, (other_name, stack, shape, rows) in layouts.items()
        }


def count_choices(chosen: Tensor, is_real: Tensor, experts: int) -> Tensor:
    """How often the real tokens among `chosen` [tokens, k] name each expert."""
    names_expert = chosen[:, :, None] == torch.arange(experts, device=chosen.device)
    return (names_expert & is_real[:, None, None]).sum((0, 1))


def balance_loss(probabilities: Tensor, is_real: Tensor, top_k: int) -> Tensor:
    """DeepSpeed's `l_aux` over the real tokens; 1 when the load is even. Up to k = 2 it counts first choices only."""
    experts, counted, tokens = probabilities.shape[-1], top_k if top_k > 2 else 1, is_real.sum()
    choices = count_choices(probabilities.topk(counted, dim=-1).indices, is_real, experts)
    mean_probability = probabilities.masked_fill(~is_real[:, None], 0).sum(0) / tokens
    return experts * (mean_probability * choices).sum() / (tokens * counted)


def describe_load(layer: int, load: list[int]) -> str:
    """One line of `--show_expert_load`."""
    total, busiest = sum(load), max(load)
    if not total:
        return f"layer {layer}: no tokens yet"
    return (
        f"layer {layer}: {total} choices; expert {load.index(busiest)} got {busiest * len(load) / total:.2f}x "
        f"an even share; {load.count(0)} of {len(load)} unused; per expert: {' '.join(map(str, load))}"
    )
