"""StableLM: Llama with layer norms, and RoPE on part of each head. The 12B has parallel blocks and normed heads."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from optimum_gen.cache.pool import Pair
from optimum_gen.layers.attention import attend, per_head
from optimum_gen.layers.step import Step
from optimum_gen.model.config_fields import IS_TRANSFORMERS_4
from optimum_gen.model.family import Module

from . import llama, phi


def layer(self: Module, hidden: Tensor, step: Step, pair: Pair) -> Tensor:
    return (phi.layer if self.use_parallel_residual else llama.layer)(self, hidden, step, pair)


def normed(heads: Tensor, norms: Module, first: int) -> Tensor:
    """Each head has a norm of its own. Every rank holds them all, and uses those from its `first` head on."""
    weights = torch.stack([norms[first + index].weight for index in range(heads.shape[2])])
    return F.layer_norm(heads, heads.shape[-1:], eps=norms[0].eps) * weights


def attention(self: Module, hidden: Tensor, step: Step, pair: Pair) -> Tensor:
    query, key = self.q_proj(hidden), self.k_proj(hidden)
    if self.qk_layernorm:
        query = normed(per_head(self, query), self.q_layernorm.norms, self.own_heads.first_query)
        key = normed(per_head(self, key), self.k_layernorm.norms, self.own_heads.first_key)
    return self.o_proj(attend(self, query, key, self.v_proj(hidden), step, pair))


FAMILY = replace(
    llama.FAMILY,
    architecture=phi.architecture,
    forwards={"": layer, "self_attn": attention, "mlp": llama.mlp},
    variants={
        "biased": {"use_qkv_bias": True, "partial_rotary_factor": 0.5},
        # transformers 4 loads such norms, but cannot make a random model with them.
        "parallel_normed_heads": {"use_parallel_residual": True, "qk_layernorm": not IS_TRANSFORMERS_4},
    },
)
