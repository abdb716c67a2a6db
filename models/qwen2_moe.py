"""Qwen2 MoE: Qwen2 with routed experts and a shared one, in the layers that the config names."""

from dataclasses import replace

from torch import Tensor

from optimum_gen.cache.pool import Pair
from optimum_gen.layers.moe import Mixture
from optimum_gen.layers.step import Step
from optimum_gen.model.config_fields import (
    Config,
)
from optimum_gen.model.family import Architecture, Module, require

from . import llama


def mixture(config: Config, shared_width: int | None = None) -> Mixture | None:
    experts = getattr(config, "num_local_experts", config.num_experts)  # transformers 5 may save either name
    every, dense = config.decoder_sparse_step, config.mlp_only_layers
    layers = [index for index in range(every - 1, config.num_hidden_layers, every) if index not in dense]
    if not (experts and layers):
        return None
    return Mixture(
        layers=layers,
        experts=experts,
        top_k=config.num_experts_per_tok,
        hidden_size=config.hidden_size,
        width=config.moe_intermediate_size,
        activation=config.hidden_act,
        normalizes=config.norm_topk_prob,
        shared_width=shared_width,
    )


def architecture(config: Config) -> Architecture:
    require(config, use_sliding_window=False)  # transformers' versions disagree on which layers it applies to
    return replace(llama.architecture(config), mixture=mixture(config, config.shared_expert_intermediate_size))


def layer(self: Module, hidden: Tensor, step: Step, pair: Pair) -> Tensor:
    hidden = hidden + self.sum_ranks(self.self_attn(self.input_layernorm(hidden), step, pair))
    return hidden + self.sum_ranks(self.mlp(self.post_attention_layernorm(hidden), step))


def dense_mlp(self: Module, hidden: Tensor, step: Step) -> Tensor:
    return llama.mlp(self, hidden)


TINY = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 28}

FAMILY = replace(
    llama.FAMILY,
    architecture=architecture,
    forwards={"": layer, "self_attn": llama.attention, "mlp": dense_mlp},
    variants={"one_dense_layer": {**TINY, "shared_expert_intermediate_size": 44, "decoder_sparse_step": 2}},
)
