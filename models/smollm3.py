"""SmolLM3: Llama without a rotary embedding in every fourth layer."""

from dataclasses import replace

from optimum_gen.model.config_fields import Config, layer_windows
from optimum_gen.model.family import Architecture, require

from . import llama


def without_rope(whole: Architecture, has_rope: list[int]) -> Architecture:
    """`has_rope` is by layer, and may be longer. Configs call it `no_rope_layers`, although 1 means RoPE."""
    kinds = [kind if has_rope[index] else replace(kind, rope=None) for index, kind in enumerate(whole.layers)]
    return replace(whole, layers=kinds)


def architecture(config: Config) -> Architecture:
    windows = layer_windows(config)
    if any(windows):
        require(config, use_sliding_window=True)  # without it, transformers' attention paths disagree
    return without_rope(llama.architecture(config, windows), config.no_rope_layers)


FAMILY = replace(llama.FAMILY, architecture=architecture, variants={"default": {"no_rope_layer_interval": 2}})
