"""OLMo 3: OLMo 2 with windows in three layers of four. RoPE's scaling applies to the other layers alone."""

from dataclasses import replace

from optimum_gen.model.config_fields import Config, global_and_local_ropes, layer_windows
from optimum_gen.model.family import Architecture, AttentionKind

from . import llama, olmo2

NEEDS_TRANSFORMERS = "4.57"


def architecture(config: Config) -> Architecture:
    global_rope, local_rope = global_and_local_ropes(config)
    kinds = [AttentionKind(local_rope if window else global_rope, window) for window in layer_windows(config)]
    return replace(llama.architecture(config, kind=kinds[0]), layers=kinds)


YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 32, "attention_factor": 1.2}

FAMILY = replace(
    olmo2.FAMILY,
    architecture=architecture,
    variants={
        "yarn": {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"], "rope_scaling": YARN}
    },
)
