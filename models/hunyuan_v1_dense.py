"""Hunyuan, the dense one: Llama with an RMS norm on each query and key head, after the rotary embedding."""

from dataclasses import replace

from torch import Tensor

from optimum_gen.cache.pool import Pair
from optimum_gen.layers.attention import attend, rotated
from optimum_gen.layers.step import Step
from optimum_gen.model.config_fields import Config, head_dim, read_rope, rope_parameters
from optimum_gen.model.family import Architecture, AttentionKind, Module, require

from . import llama

NEEDS_TRANSFORMERS = "4.56"


def architecture(config: Config) -> Architecture:
    require(config, use_cla=False, use_qk_norm=True)  # released configs state these, and transformers reads neither
    parameters, width = rope_parameters(config), head_dim(config)
    if parameters["rope_type"] != "dynamic" or not parameters.get("alpha"):
        return llama.architecture(config)
    # With `alpha` nothing is dynamic: the base is larger, whatever the length.
    base = parameters["rope_theta"] * parameters["alpha"] ** (width / (width - 2))
    kind = AttentionKind(read_rope(config, {"rope_type": "default", "rope_theta": base}))
    return replace(llama.architecture(config, kind=kind), context_length=config.max_position_embeddings)


def attention(self: Module, hidden: Tensor, step: Step, pair: Pair) -> Tensor:
    query = self.query_layernorm(rotated(self, self.q_proj(hidden), step))
    key = self.key_layernorm(rotated(self, self.k_proj(hidden), step))
    return self.o_proj(attend(self, query, key, self.v_proj(hidden), step, pair, is_rotated=True))


TINY = {"head_dim": 12, "rope_scaling": {"type": "dynamic", "alpha": 1000.0, "factor": 1.0}}

FAMILY = replace(
    llama.FAMILY,
    architecture=architecture,
    forwards={**llama.FAMILY.forwards, "self_attn": attention},
    variants={"larger_base": {**TINY, "tie_word_embeddings": True}},
)
