"""Qwen3-Next: a gated delta net in three layers of four, gated attention in the fourth, and Qwen2 MoE's experts."""

from dataclasses import replace

from torch import Tensor

from optimum_gen.cache.pool import Pair
from optimum_gen.layers.recurrent import HEADS, KEYS, VALUES, by_features, delta_net
from optimum_gen.layers.step import Step
from optimum_gen.model.config_fields import Config
from optimum_gen.model.family import Architecture, Module

from . import qwen2_moe, qwen3_5_moe_text, qwen3_5_text

NEEDS_TRANSFORMERS = "4.57"


def architecture(config: Config) -> Architecture:
    mixture = qwen2_moe.mixture(config, config.shared_expert_intermediate_size)
    return replace(qwen3_5_text.architecture(config), mixture=mixture)


def linear_attention(self: Module, hidden: Tensor, step: Step, pair: Pair) -> Tensor:
    qkv, gate = self.in_proj_qkvz(hidden).split((self.conv_channels, self.value_channels), dim=2)
    rate, decay = self.in_proj_ba(hidden).chunk(2, dim=2)
    return self.out_proj(delta_net(self, qkv, gate, rate, decay, step, pair))


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}

FAMILY = replace(
    qwen3_5_text.FAMILY,
    architecture=architecture,
    forwards={**qwen3_5_text.FAMILY.forwards, "linear_attn": linear_attention},
    splits={
        **qwen3_5_text.FAMILY.splits,
        "linear_attn.in_proj_qkvz": by_features(KEYS, KEYS, VALUES, VALUES, by_group=True),
        "linear_attn.in_proj_ba": by_features(HEADS, HEADS, by_group=True),
    },
    variants={"yarn": {**qwen3_5_moe_text.TINY, "rope_scaling": YARN, "rope_theta": 50.0}},
)
