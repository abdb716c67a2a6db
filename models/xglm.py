"""XGLM: OPT with scaled embeddings and sinusoidal positions."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from optimum_gen.layers.step import Step
from optimum_gen.model.config_fields import Config
from optimum_gen.model.family import Architecture, Module, require

from . import gptj, opt


def architecture(config: Config) -> Architecture:
    require(config, add_cross_attention=False)
    if (config.pad_token_id or 0) >= opt.POSITION_OFFSET:  # transformers would blank the position of that number
        require(config, pad_token_id=1)
    return opt.architecture(config)


def embed(model: Module, step: Step) -> Tensor:
    hidden = model.model.embed_tokens(step.tokens)
    positions, half = step.positions[:, :, None] + opt.POSITION_OFFSET, hidden.shape[-1] // 2
    if model.config.scale_embedding:
        hidden = hidden * hidden.shape[-1] ** 0.5
    frequencies = torch.exp(torch.arange(half, device=hidden.device).float() * (-math.log(10000) / (half - 1)))
    angles = positions.float() * frequencies
    return hidden + torch.cat((angles.sin(), angles.cos()), dim=-1).to(hidden.dtype)


FAMILY = replace(
    opt.FAMILY,
    architecture=architecture,
    plain_elsewhere=(),
    embed=embed,
    layers="model.layers",
    final_norm="model.layer_norm",
    forwards={"": opt.pre_norm_layer, "self_attn": gptj.attention},
    variants={"default": {"ffn_dim": 100}},
)
