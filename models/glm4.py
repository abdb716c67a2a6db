"""GLM-4-0414 and GLM-Z1: GLM with norms on both sides of each block."""

from dataclasses import replace

from torch import Tensor

from optimum_gen.cache.pool import Pair
from optimum_gen.layers.step import Step
from optimum_gen.model.family import Module

from . import glm


def layer(self: Module, hidden: Tensor, step: Step, pair: Pair) -> Tensor:
    attended = self.sum_ranks(self.self_attn(self.input_layernorm(hidden), step, pair))
    hidden = hidden + self.post_self_attn_layernorm(attended)
    return hidden + self.post_mlp_layernorm(self.sum_ranks(self.mlp(self.post_attention_layernorm(hidden))))


FAMILY = replace(glm.FAMILY, forwards={**glm.FAMILY.forwards, "": layer})
