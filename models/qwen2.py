"""Qwen2: Llama with biases on q, k and v, and a sliding window on the layers that the config names."""

from dataclasses import replace

from optimum_gen.model.config_fields import Config, layer_windows, read_rope
from optimum_gen.model.family import Architecture, AttentionKind

from . import llama


def architecture(config: Config) -> Architecture:
    # The keys' biases add a large common part to the scores.
    kind = AttentionKind(read_rope(config), has_large_scores=True)
    return llama.architecture(config, layer_windows(config), kind)


FAMILY = replace(
    llama.FAMILY,
    architecture=architecture,
    variants={"windowed": {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}},
)
