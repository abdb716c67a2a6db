"""Qwen2: Llama with biases on q, k and v, and a sliding window on the layers that the config names."""

from dataclasses import replace

from optimum_gen.config_fields import Config
from optimum_gen.family import Architecture

from . import llama


def architecture(config: Config) -> Architecture:
    windows = [config.sliding_window if kind == "sliding_attention" else None for kind in config.layer_types]
    return llama.architecture(config, windows)


FAMILY = replace(
    llama.FAMILY,
    architecture=architecture,
    variants={"windowed": {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}},
)
