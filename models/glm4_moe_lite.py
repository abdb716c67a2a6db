"""GLM-4.7-Flash: DeepSeek-V3, with a list of the layers that have experts."""

from dataclasses import replace

from optimum_gen.errors import InputError
from optimum_gen.model.config_fields import Config
from optimum_gen.model.family import Architecture

from . import deepseek_v2, deepseek_v3

NEEDS_TRANSFORMERS = "5.0"


def sparse_layers(config: Config) -> list[int]:
    if unknown := set(config.mlp_layer_types) - {"dense", "sparse"}:
        raise InputError(
            f"This {config.model_type} config has mlp_layer_types {sorted(unknown)}, which are not implemented."
        )
    return [index for index in range(config.num_hidden_layers) if config.mlp_layer_types[index] == "sparse"]


def architecture(config: Config) -> Architecture:
    dense = deepseek_v2.latent_architecture(config, config.rope_interleave)
    return replace(dense, mixture=deepseek_v3.mixture(config, sparse_layers(config)))


FAMILY = replace(
    deepseek_v3.FAMILY,
    architecture=architecture,
    variants={"wide_values": {**deepseek_v3.LATENT, **deepseek_v2.EXPERTS, "kv_lora_rank": 40, "v_head_dim": 14}},
)
