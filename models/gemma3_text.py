"""Gemma 3's text model: Gemma 2 with normed heads, and another rotary embedding in the windowed layers."""

from dataclasses import replace

from optimum_gen.model.config_fields import Config, global_and_local_ropes
from optimum_gen.model.family import Architecture, require

from . import gemma2, qwen3

ropes = global_and_local_ropes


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
    plain_elsewhere=(),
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
