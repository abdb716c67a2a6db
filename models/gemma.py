"""Gemma: Llama with scaled embeddings, and norms that scale by 1 + weight."""

from dataclasses import replace

from torch import Tensor

from optimum_gen.layers.step import Step
from optimum_gen.model.config_fields import (
    Config,
)
from optimum_gen.model.family import Architecture, Module, require

from . import llama


def architecture(config: Config) -> Architecture:
    require(config, use_bidirectional_attention=False)
    return llama.architecture(config)


def embed(model: Module, step: Step) -> Tensor:
    hidden = model.model.embed_tokens(step.tokens)
    return hidden * hidden.shape[-1] ** 0.5


FAMILY = replace(
    llama.FAMILY,
    architecture=architecture,
    embed=embed,
    offsets_rms_norm=True,
    variants={"default": {"head_dim": 12}},
)
