"""GLM-4.5 and later: DeepSeek-V3's experts, with plain attention that turns half of each head."""

from dataclasses import replace

from torch import Tensor

from optimum_gen.cache.pool import Pair
from optimum_gen.layers.step import Step
from optimum_gen.model.config_fields import Config, partial_rope
from optimum_gen.model.family import Architecture, AttentionKind, Module

from . import deepseek_v2, deepseek_v3, llama, qwen2_moe, qwen3


def architecture(config: Config) -> Architecture:
    dense = llama.architecture(config, kind=AttentionKind(partial_rope(config)))
    return replace(dense, mixture=deepseek_v3.mixture(config))


def attention(self: Module, hidden: Tensor, step: Step, pair: Pair) -> Tensor:
    return (qwen3.attention if self.use_qk_norm else llama.attention)(self, hidden, step, pair)


TINY = {"head_dim": 12, "attention_bias": True, "use_qk_norm": True, "routed_scaling_factor": 2.5}

FAMILY = replace(
    qwen2_moe.FAMILY,
    architecture=architecture,
    forwards={**qwen2_moe.FAMILY.forwards, "self_attn": attention},
    variants={"normed_heads": {**deepseek_v2.EXPERTS, **TINY}},
)
