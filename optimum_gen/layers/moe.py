"""The mixture-of-experts block of every family. Its shapes are static, and it drops no token.

Attribute names and `call_dynamic_moe_op` are those that Intel Neural Compressor expects of such a block.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from optimum_gen.devices.kernels import Kernels
from optimum_gen.errors import InputError
from optimum_gen.layers.experts import Clamp, Expert, SharedExpert, UngatedExpert, UngatedSharedExpert, meta_linear
from optimum_gen.layers.routers import Router, Routing, route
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
    shared_width: int | None = None  # of an expert that every token passes through
    gates_shared: bool = True  # a sigmoid of the token scales that expert's output
    shared_name: str = "shared_expert"  # as checkpoints call it
    router: Router = field(default_factory=Router)
    biased: bool = False  # the routed experts' layers
    clamp: Clamp | None = None  # takes the place of `activation`
    stacks_transposed: bool = False  # stacks are stored as [experts, in, out]
    stacks_alternate: bool = False  # gate and up take turns in their stack, instead of a half each
    gated: bool = True  # otherwise every expert has only an up and a down layer
    latent_size: int | None = None  # the routed experts work in a space of this size, between two projections

    def __post_init__(self) -> None:
        if not 0 < self.top_k <= self.experts:
            raise InputError(f"This config sends each token to {self.top_k} experts, and has {self.experts}.")
        if self.router.groups is not None:
            self.router.groups.check(self.experts, self.top_k)

    @property
    def expert_size(self) -> int:
        """The features that enter and leave a routed expert."""
        return self.latent_size or self.hidden_size

    @property
    def expert_layers(self) -> tuple[str, ...]:
        return ("w1", "w2", "w3") if self.gated else ("w1", "w2")

    def new_expert(self) -> nn.Module:
        if self.gated:
            return Expert(self.expert_size, self.width, self.activation, self.biased, self.clamp)
        return UngatedExpert(self.expert_size, self.width, self.activation)

    def own_experts(self, rank: int, ranks: int) -> range:
        """The experts of one rank, when each holds whole ones."""
        if ranks > self.experts:
            raise InputError(
                f"This model has {self.experts} experts, too few for {ranks} ranks with parallel_strategy ep. "
                "Leave that out, and each expert is split by width."
            )
        return share(self.experts, ranks, rank)


class MoeBlock(nn.Module):
    """Returns this rank's partial sum. `experts` is indexed by global id; other ranks' are empty modules."""

    float32_names = ("e_score_correction_bias",)

    def __init__(self, mixture: Mixture, kernels: Kernels, ep_rank: int = 0, ep_size: int = 1) -> None:
        super().__init__()
        self.mixture, self.kernels, self.activation = mixture, kernels, mixture.activation
        self.num_experts, self.ep_size = mixture.experts, ep_size
        self.experts_range = mixture.own_experts(ep_rank, ep_size)
        self.experts_min, self.experts_max = self.experts_range[0], self.experts_range[-1]
        size, router = mixture.hidden_size, mixture.router
        self.gate = meta_linear(size, mixture.experts, router.biased)
        vars(self.gate).update(stays_unquantized=True, float32_names=("weight", "bias") if router.in_float32 else ())
        self.e_score_correction_bias = _vector(mixture.experts) if router.corrected else None
        self.per_expert_scale = _vector(mixture.experts) if router.scales_experts else None
        self.router_scale = None if router.norm_eps is None else _vector(size)
        self.experts = nn.ModuleList(
            mixture.new_expert() if index in self.experts_range else nn.Module() for index in range(mixture.experts)
        )
        if mixture.latent_size:
            self.fc1_latent_proj = meta_linear(size, mixture.latent_size)
            self.fc2_latent_proj = meta_linear(mixture.latent_size, size)
        if mixture.shared_width:
            shared = SharedExpert if mixture.gated else UngatedSharedExpert
            self.add_module(mixture.shared_name, shared(size, mixture.shared_width, mixture.activation))
            if mixture.gates_shared:
                self.shared_expert_gate = meta_linear(size, 1)
        self.load: Tensor | None = None  # how many tokens chose each expert, if that is being counted
        self.arrangement: Any = None  # the experts as the device's kernels have laid them out, if they have

    def forward(self, hidden: Tensor, step: Step, scored: Tensor | None = None) -> Tensor:
        """`scored` is what the router sees, if that is not what the experts see."""
        tokens, mixture = hidden.flatten(0, 1), self.mixture
        scores, chosen, weights = self._route(hidden if scored is None else scored)
        if step.router_log is not None:
            shares = F.normalize(scores, p=1) if mixture.router.sigmoid else scores
            step.router_log.append(balance_loss(shares, real_tokens(step).flatten(), mixture.top_k, chosen))
        if self.load is not None:
            self.load.add_(count_choices(chosen, real_tokens(step).flatten(), self.num_experts))
        if mixture.latent_size:  # the second projection has no bias, so it can take a partial sum
            mixed = self.fc2_latent_proj(self._mix(self.fc1_latent_proj(tokens), chosen, weights.to(tokens.dtype)))
        else:
            mixed = self._mix(tokens, chosen, weights.to(tokens.dtype))
        if mixture.shared_width:
            shared = getattr(self, mixture.shared_name)(tokens)
            mixed = mixed + (
                torch.sigmoid(self.shared_expert_gate(tokens)) * shared if mixture.gates_shared else shared
            )
        mixed = mixed.reshape(hidden.shape)
        # The sum over ranks is in place, which a graph on Gaudi does well only on a tensor that is no view.
        return mixed.clone() if self.kernels.keeps_shapes_static else mixed

    def _route(self, hidden: Tensor) -> Routing:
        mixture, router = self.mixture, self.mixture.router
        if self.router_scale is not None and router.norm_eps is not None:
            hidden = self.kernels.rms_norm(hidden, self.router_scale, router.norm_eps) * mixture.hidden_size**-0.5
        logits = self.gate((hidden.float() if router.in_float32 else hidden).flatten(0, 1))
        learned = (self.e_score_correction_bias, self.per_expert_scale)
        return route(router, logits, mixture.top_k, mixture.normalizes, *learned)

    def _mix(self, tokens: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        if not self.mixture.router.weighs_input:
            return self.call_dynamic_moe_op(tokens, chosen, weights)
        # Each choice becomes a token of its own, with one expert of weight 1.
        inputs, chosen = (tokens[:, None] * weights[:, :, None]).flatten(0, 1), chosen.reshape(-1, 1)
        outputs = self.call_dynamic_moe_op(inputs, chosen, torch.ones_like(chosen, dtype=tokens.dtype))
        return outputs.reshape(*weights.shape, -1).sum(1)

    def call_dynamic_moe_op(
        self, hidden_states: Tensor, expert_routing_table: Tensor, router_weights: Tensor
    ) -> Tensor:
        return self.kernels.experts(self, hidden_states, expert_routing_table, router_weights)

    def splits(self) -> dict[str, Split]:
        """How this block's linear layers are cut across ranks."""
        wide, narrow, shared = by_output(WIDTH), by_input(WIDTH), self.mixture.shared_name
        splits = {f"{shared}.gate_proj": wide, f"{shared}.up_proj": wide, f"{shared}.down_proj": narrow}
        if self.ep_size == 1:
            for index in self.experts_range:
                splits |= {f"experts.{index}.w1": wide, f"experts.{index}.w2": narrow, f"experts.{index}.w3": wide}
        return splits

    def stored_experts(self, path: str) -> dict[str, list[Stored]]:
        """Where checkpoints keep every expert's weights: one by one under either of two names, or stacked."""
        mixture, places = self.mixture, {}
        count, size, width, every = self.num_experts, mixture.expert_size, mixture.width, slice(None)
        halves, turns = (slice(width), slice(width, None)), (slice(0, None, 2), slice(1, None, 2))
        gate, up = turns if mixture.stacks_alternate else halves
        layers = [("w1", "up_proj", "up_proj", width, size, every)]
        if mixture.gated:
            layers = [
                ("w1", "gate_proj", "gate_up_proj", 2 * width, size, gate),
                ("w3", "up_proj", "gate_up_proj", 2 * width, size, up),
            ]
        layers.append(("w2", "down_proj", "down_proj", size, width, every))
        for name, other_name, stack, outputs, inputs, rows in layers:
            stack = f"{path}.experts.{stack}"
            for index in range(count):
                stacked = {"weight": Stored(stack, (count, outputs, inputs), (index, rows))}
                if mixture.stacks_transposed:
                    stacked["weight"] = Stored(stack, (count, inputs, outputs), (index, every, rows), transposed=True)
                if mixture.biased:
                    stacked["bias"] = Stored(f"{stack}_bias", (count, outputs), (index, rows))
                for kind, place in stacked.items():
                    ours, other = (f"{path}.experts.{index}.{layer}.{kind}" for layer in (name, other_name))
                    places[ours] = [Stored(ours), Stored(other), place]
        if mixture.router.corrected:
            correction = f"{path}.e_score_correction_bias"
            places[correction] = [Stored(f"{path}.gate.e_score_correction_bias"), Stored(correction)]
        return places


def _vector(size: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(size, device="meta"))


def count_choices(chosen: Tensor, is_real: Tensor, experts: int) -> Tensor:
    """How often the real tokens among `chosen` [tokens, k] name each expert."""
    names_expert = chosen[:, :, None] == torch.arange(experts, device=chosen.device)
    return (names_expert & is_real[:, None, None]).sum((0, 1))


def balance_loss(probabilities: Tensor, is_real: Tensor, top_k: int, chosen: Tensor | None = None) -> Tensor:
    """DeepSpeed's `l_aux` over the real tokens; 1 when the load is even. Up to k = 2 it counts first choices only."""
    experts, counted, tokens = probabilities.shape[-1], top_k if top_k > 2 else 1, is_real.sum()
    chosen = probabilities.topk(counted, dim=-1).indices if chosen is None else chosen[:, :counted]
    choices = count_choices(chosen, is_real, experts)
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
