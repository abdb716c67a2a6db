"""Ministral 3: Mistral whose queries grow, in steps, beyond the length that it was first trained on."""

from dataclasses import replace

import torch
from torch import Tensor

from optimum_gen.cache.pool import Pair
from optimum_gen.errors import InputError
from optimum_gen.layers.attention import attend
from optimum_gen.layers.step import Step
from optimum_gen.model.config_fields import TRAINED_LENGTH, Config
from optimum_gen.model.family import Architecture, Module

from . import llama, mistral

NEEDS_TRANSFORMERS = "5.0"
GROWTH = "llama_4_scaling_beta"


def architecture(config: Config) -> Architecture:
    for name in (GROWTH, TRAINED_LENGTH):
        if config.rope_parameters.get(name) is None:
            raise InputError(f"This {config.model_type} config lacks rope_parameters.{name}, which scales its queries.")
    return mistral.architecture(config)


def grown(query: Tensor, positions: Tensor, growth: float, period: int) -> Tensor:
    """`query` [R, T, features] times 1 + growth * ln(1 + the number of whole periods in its position)."""
    periods = torch.div(positions, period, rounding_mode="floor").float()
    return query * (1 + growth * torch.log(1 + periods))[:, :, None].to(query.dtype)


def attention(self: Module, hidden: Tensor, step: Step, pair: Pair) -> Tensor:
    rope = self.config.rope_parameters
    query = grown(self.q_proj(hidden), step.positions, rope[GROWTH], rope[TRAINED_LENGTH])
    return self.o_proj(attend(self, query, self.k_proj(hidden), self.v_proj(hidden), step, pair))


YARN = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 64.0, "mscale": 1.0, "mscale_all_dim": 1.0}

FAMILY = replace(
    llama.FAMILY,
    architecture=architecture,
    forwards={**llama.FAMILY.forwards, "self_attn": attention},
    variants={"yarn": {"head_dim": 12, "rope_parameters": {**YARN, TRAINED_LENGTH: 4, GROWTH: 0.3}}},
)
