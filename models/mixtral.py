"""Mixtral: Mistral with experts in place of every MLP."""

from dataclasses import replace

from torch import Tensor

from optimum_gen.cache.pool import Pair
from optimum_gen.layers.moe import Mixture
from optimum_gen.layers.step import Step
from optimum_gen.model.config_fields import Config
from optimum_gen.model.family import Architecture, Module

from . import llama, mistral


def mixture(config: Config) -> Mixture:
    return Mixture(
        layers=range(config.num_hidden_layers),
        experts=config.num_local_experts,
        top_k=config.num_experts_per_tok,
        hidden_size=config.hidden_size,
        width=config.intermediate_size,
        activation=config.hidden_act,
    )


def architecture(config: Config) -> Architecture:
    return replace(mistral.architecture(config), mixture=mixture(config))


def layer(self: Module, hidden: Tensor, step: Step, pair: Pair) -> Tensor:
    hidden = hidden + self.sum_ranks(self.self_attn(self.input_layernorm(hidden), step, pair))
    return hidden + self.sum_ranks(self.block_sparse_moe(self.post_attention_layernorm(hidden), step))


FAMILY = replace(
    llama.FAMILY,
    architecture=architecture,
    forwards={"": layer, "self_attn": llama.attention},
    splits=llama.ATTENTION_SPLITS,
    moe="block_sparse_moe",
    stored_names=lambda name: [name, name.replace(".block_sparse_moe.", ".mlp.")],
    variants={"default": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 6}},
)
