"""Command R7B and Command A: Cohere with windows in three layers of four, and RoPE in those alone."""

from dataclasses import replace

from optimum_gen.model.config_fields import Config, layer_windows
from optimum_gen.model.family import Architecture

from . import cohere, llama, smollm3


def architecture(config: Config) -> Architecture:
    windows = layer_windows(config)
    return smollm3.without_rope(cohere.architecture(config, windows), [window is not None for window in windows])


FAMILY = replace(
    cohere.FAMILY,
    architecture=architecture,
    forwards={**cohere.FAMILY.forwards, "self_attn": llama.attention},
    variants={"windowed": {"logit_scale": 0.5, "sliding_window": 6, "sliding_window_pattern": 2}},
)
