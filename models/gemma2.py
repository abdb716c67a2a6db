"""Gemma 2: norms on both sides of each block, alternating windows, and soft caps on scores and logits."""

from dataclasses import replace

from torch import Tensor

from optimum_gen.cache.pool import Pair
from optimum_gen.layers.rotary import Rope
from optimum_gen.layers.step import Step
from optimum_gen.model.config_fields import (
    Config,
    layer_windows,
    read_rope,
)
from optimum_gen.model.family import Architecture, AttentionKind, Module, require

from . import gemma, llama


def architecture(config: Config, rope: Rope | None = None) -> Architecture:
    require(config, use_bidirectional_attention=False)
    scale, cap = config.query_pre_attn_scalar**-0.5, config.attn_logit_softcapping
    kind = AttentionKind(rope or read_rope(config), scale=scale, softcap=cap)
    return replace(llama.architecture(config, layer_windows(config), kind), logit_cap=config.final_logit_softcapping)


def layer(self: Module, hidden: Tensor, step: Step, pair: Pair) -> Tensor:
    attended = self.sum_ranks(self.self_attn(self.input_layernorm(hidden), step, pair))
    hidden = hidden + self.post_attention_layernorm(attended)
    return hidden + self.post_feedforward_layernorm(self.sum_ranks(self.mlp(self.pre_feedforward_layernorm(hidden))))


TINY = {"head_dim": 12, "query_pre_attn_scalar": 10, "sliding_window": 6}

FAMILY = replace(
    gemma.FAMILY,
    architecture=architecture,
    plain_elsewhere=("head",),
    forwards={**llama.FAMILY.forwards, "": layer},
    variants={"capped": {**TINY, "attn_logit_softcapping": 3.0, "final_logit_softcapping": 5.0}},
)
