"""MiniCPM3: DeepSeek's latent attention in a dense model, with multipliers on embeddings, residuals and logits."""

from dataclasses import replace

import torch
from torch import Tensor

from optimum_gen.cache.pool import Pair
from optimum_gen.layers.step import Step
from optimum_gen.model.config_fields import Config
from optimum_gen.model.family import Architecture, Module

from . import deepseek_v2, deepseek_v3, llama

NEEDS_TRANSFORMERS = "5.13"


def architecture(config: Config) -> Architecture:
    whole = deepseek_v2.latent_architecture(config, interleaved=False)
    return replace(whole, logit_scale=config.dim_model_base / config.hidden_size)


def embed(model: Module, step: Step) -> Tensor:
    return llama.embed(model, step) * model.config.scale_emb


def layer(self: Module, hidden: Tensor, step: Step, pair: Pair) -> Tensor:
    attended = self.sum_ranks(self.self_attn(self.input_layernorm(hidden), step, pair))
    hidden = torch.add(hidden, attended, alpha=self.residual_scale)
    return torch.add(hidden, self.sum_ranks(self.mlp(self.post_attention_layernorm(hidden))), alpha=self.residual_scale)


LONGROPE = {"rope_type": "longrope", "short_factor": [1.1, 3.0], "long_factor": [1.1, 3.0], "factor": 1.0}
TINY = {"scale_emb": 3.0, "dim_model_base": 48, "rope_scaling": LONGROPE | {"original_max_position_embeddings": 256}}

FAMILY = replace(
    deepseek_v2.FAMILY,
    architecture=architecture,
    embed=embed,
    forwards={**llama.FAMILY.forwards, "": layer, "self_attn": deepseek_v2.attention},
    variants={"default": {**deepseek_v3.LATENT, **TINY}},
)
