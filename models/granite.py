"""Granite: Llama with multipliers on embeddings, scores, residuals and logits."""

from dataclasses import replace

import torch
from torch import Tensor

from optimum_gen.cache.pool import Pair
from optimum_gen.layers.step import Step
from optimum_gen.model.config_fields import (
    Config,
    read_rope,
)
from optimum_gen.model.family import Architecture, AttentionKind, Module

from . import llama


def architecture(config: Config) -> Architecture:
    kind = AttentionKind(read_rope(config), scale=config.attention_multiplier)
    return replace(llama.architecture(config, kind=kind), logit_scale=1 / config.logits_scaling)


def embed(model: Module, step: Step) -> Tensor:
    return model.model.embed_tokens(step.tokens) * model.model.embedding_multiplier


def add_block(layer: Module, hidden: Tensor, partial_sum: Tensor) -> Tensor:
    return torch.add(hidden, layer.sum_ranks(partial_sum), alpha=layer.residual_multiplier)


def layer(self: Module, hidden: Tensor, step: Step, pair: Pair) -> Tensor:
    hidden = add_block(self, hidden, self.self_attn(self.input_layernorm(hidden), step, pair))
    return add_block(self, hidden, self.mlp(self.post_attention_layernorm(hidden)))


TINY = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.25,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
    "tie_word_embeddings": True,
}

FAMILY = replace(
    llama.FAMILY,
    architecture=architecture,
    embed=embed,
    forwards={**llama.FAMILY.forwards, "": layer},
    variants={"default": TINY},
)
