"""Qwen3 MoE: Qwen3's attention, and Qwen2 MoE's experts without the shared one."""

from dataclasses import replace

from optimum_gen.model.config_fields import (
    Config,
)
from optimum_gen.model.family import Architecture

from . import mistral, qwen2_moe, qwen3


def architecture(config: Config) -> Architecture:
    return replace(mistral.architecture(config), mixture=qwen2_moe.mixture(config))


FAMILY = replace(
    qwen2_moe.FAMILY,
    architecture=architecture,
    forwards={**qwen2_moe.FAMILY.forwards, "self_attn": qwen3.attention},
    variants={
        "default": {**qwen2_moe.TINY, "norm_topk_prob": True, "head_dim": 12},
        "windowed_top_1": {
            **qwen2_moe.TINY,
            "num_experts_per_tok": 1,
            "mlp_only_layers": [1],
            "use_sliding_window": True,
            "sliding_window": 6,
        },
    },
)
