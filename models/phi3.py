"""Phi-3 and Phi-4: Mistral with fused projections, often with longrope."""

from dataclasses import replace

from torch import Tensor

from optimum_gen.cache.pool import Pair
from optimum_gen.layers.attention import attend, split_qkv
from optimum_gen.layers.step import Step
from optimum_gen.model.config_fields import (
    Config,
    partial_rope,
)
from optimum_gen.model.family import Architecture, AttentionKind, Module
from optimum_gen.parallel.plan import KEY_VALUE, QUERY, WIDTH, by_input, by_output

from . import llama


def architecture(config: Config) -> Architecture:
    rope = partial_rope(config)
    whole = llama.architecture(config, [config.sliding_window] * config.num_hidden_layers, AttentionKind(rope))
    return replace(whole, reread_length=rope.trained_length)


def attention(self: Module, hidden: Tensor, step: Step, pair: Pair) -> Tensor:
    return self.o_proj(attend(self, *split_qkv(self, self.qkv_proj(hidden)), step, pair))


def mlp(self: Module, hidden: Tensor) -> Tensor:
    gate, up = self.gate_up_proj(hidden).chunk(2, dim=-1)
    return self.down_proj(self.activation_fn(gate) * up)


MLP_SPLITS = {"mlp.gate_up_proj": by_output(WIDTH, WIDTH), "mlp.down_proj": by_input(WIDTH)}

FAMILY = replace(
    llama.FAMILY,
    architecture=architecture,
    forwards={"": llama.layer, "self_attn": attention, "mlp": mlp},
    splits={
        "self_attn.qkv_proj": by_output(QUERY, KEY_VALUE, KEY_VALUE),
        "self_attn.o_proj": by_input(QUERY),
        **MLP_SPLITS,
    },
    variants={
        "windowed": {"sliding_window": 6},
        "longrope": {
            "partial_rotary_factor": 0.75,
            "original_max_position_embeddings": 20,
            "rope_scaling": {"type": "longrope", "short_factor": [1.0, 1.2, 1.5], "long_factor": [2.0, 4.0, 9.0]},
        },
    },
)
