"""ERNIE 4.5, the dense one: Llama with a rotary embedding that turns neighbouring features."""

from dataclasses import replace

from optimum_gen.model.config_fields import Config, read_rope
from optimum_gen.model.family import Architecture, AttentionKind

from . import llama


def architecture(config: Config) -> Architecture:
    return llama.architecture(config, kind=AttentionKind(read_rope(config, interleaved=True)))


FAMILY = replace(llama.FAMILY, architecture=architecture, variants={"default": {"head_dim": 12}})
