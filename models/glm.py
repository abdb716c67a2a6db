"""GLM-4 of 2024: Llama with Phi-3's fused MLP, turning neighbouring features in half of each head."""

from dataclasses import replace

from optimum_gen.model.config_fields import Config, partial_rope
from optimum_gen.model.family import Architecture, AttentionKind

from . import llama, phi3


def architecture(config: Config) -> Architecture:
    return llama.architecture(config, kind=AttentionKind(replace(partial_rope(config), interleaved=True)))


FAMILY = replace(
    llama.FAMILY,
    architecture=architecture,
    forwards={**llama.FAMILY.forwards, "mlp": phi3.mlp},
    splits={**llama.ATTENTION_SPLITS, **phi3.MLP_SPLITS},
    variants={"default": {"head_dim": 12}},
)
