"""Qwen3: Qwen2 with an RMS norm on each query and key head."""

from dataclasses import replace

from torch import Tensor

from optimum_gen.cache.pool import Pair
from optimum_gen.layers.attention import attend, per_head
from optimum_gen.layers.step import Step
from optimum_gen.model.family import Module

from . import llama, qwen2


def attention(self: Module, hidden: Tensor, step: Step, pair: Pair) -> Tensor:
    query, key = self.q_norm(per_head(self, self.q_proj(hidden))), self.k_norm(per_head(self, self.k_proj(hidden)))
    return self.o_proj(attend(self, query, key, self.v_proj(hidden), step, pair))


FAMILY = replace(
    qwen2.FAMILY,
    forwards={**llama.FAMILY.forwards, "self_attn": attention},
    variants={"windowed": {**qwen2.FAMILY.variants["windowed"], "head_dim": 12}},
)
