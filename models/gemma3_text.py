"""Gemma 3's text model: Gemma 2 with normed heads, and another rotary embedding in the windowed layers."""

from dataclasses import replace

from optimum_gen.layers.rotary import Rope
from optimum_gen.model.config_fields import (
    Config,
    read_rope,
    rope_parameters,
)
from optimum_gen.model.family import Architecture, require

from . import gemma2, qwen3


def ropes(config: Config) -> tuple[Rope, Rope]:
    """Those of the global layers and of the windowed ones. transformers 5 nests them by layer type."""
    parameters = rope_parameters(config)
    if "full_attention" in parameters:
        return read_rope(config, parameters["full_attention"]), read_rope(config, parameters["sliding_attention"])
    return read_rope(config), read_rope(config, {"rope_type": "default", "rope_theta": config.rope_local_base_freq})


def architecture(config: Config) -> Architecture:
    require(config, attn_logit_softcapping=None)  # transformers would ignore it
    global_rope, local_rope = ropes(config)
    whole = gemma2.architecture(config, global_rope)
    layers = [replace(kind, rope=local_rope) if kind.window else kind for kind in whole.layers]
    # The config's length already includes the scaling of the global layers.
    return replace(whole, layers=layers, context_length=config.max_position_embeddings)


FAMILY = replace(
    gemma2.FAMILY,
    architecture=architecture,
    forwards={**gemma2.FAMILY.forwards, "self_attn": qwen3.attention},
    variants={
        "scaled_global_rope": {
            **gemma2.TINY,
            "layer_types": ["sliding_attention", "full_attention"],
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
            "rope_local_base_freq": 100.0,
        }
    },
)
