"""Persimmon: GPT-NeoX's serial layers under Llama's names, with a layer norm on each query and key head."""

from dataclasses import replace

from torch import Tensor

from optimum_gen.cache.pool import Pair
from optimum_gen.layers.attention import attend, split_qkv
from optimum_gen.layers.step import Step
from optimum_gen.model.family import Module

from . import gpt_neox, llama


def attention(self: Module, hidden: Tensor, step: Step, pair: Pair) -> Tensor:
    query, key, value = split_qkv(self, self.query_key_value(hidden))
    if self.qk_layernorm:
        query, key = self.q_layernorm(query), self.k_layernorm(key)
    return self.dense(attend(self, query, key, value, step, pair))


FAMILY = replace(
    llama.FAMILY,
    architecture=gpt_neox.architecture,
    final_norm="model.final_layernorm",
    forwards={"": llama.layer, "self_attn": attention, "mlp": gpt_neox.mlp},
    splits=gpt_neox.splits("self_attn"),
    variants={"default": {"rope_theta": 25000.0}},
)
