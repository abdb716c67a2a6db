"""Phi-1 and Phi-2: attention and MLP side by side, and a rotary embedding on part of each head."""

from dataclasses import replace

from torch import Tensor

from optimum_gen.cache.pool import Pair
from optimum_gen.layers.attention import attend, per_head
from optimum_gen.layers.step import Step
from optimum_gen.model.config_fields import (
    Config,
    partial_rope,
)
from optimum_gen.model.family import Architecture, AttentionKind, Module
from optimum_gen.parallel.plan import QUERY, WIDTH, by_input, by_output

from . import llama


def architecture(config: Config) -> Architecture:
    return llama.architecture(config, kind=AttentionKind(partial_rope(config)))


def layer(self: Module, hidden: Tensor, step: Step, pair: Pair) -> Tensor:
    normed = self.input_layernorm(hidden)
    return hidden + self.sum_ranks(self.self_attn(normed, step, pair) + self.mlp(normed))


def attention(self: Module, hidden: Tensor, step: Step, pair: Pair) -> Tensor:
    query, key = self.q_proj(hidden), self.k_proj(hidden)
    if self.qk_layernorm:
        query, key = self.q_layernorm(per_head(self, query)), self.k_layernorm(per_head(self, key))
    return self.dense(attend(self, query, key, self.v_proj(hidden), step, pair))


def mlp(self: Module, hidden: Tensor) -> Tensor:
    return self.fc2(self.activation_fn(self.fc1(hidden)))


FAMILY = replace(
    llama.FAMILY,
    architecture=architecture,
    final_norm="model.final_layernorm",
    forwards={"": layer, "self_attn": attention, "mlp": mlp},
    splits={
        **llama.qkv_splits("self_attn"),
        "self_attn.dense": by_input(QUERY),
        "mlp.fc1": by_output(WIDTH),
        "mlp.fc2": by_input(WIDTH),
    },
    variants={"default": {}, "normed_heads": {"qk_layernorm": True, "partial_rotary_factor": 0.75}},
)
