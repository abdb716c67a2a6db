"""GLM-5: DeepSeek-V3.2, whose indexer turns neighbouring features."""

from dataclasses import replace

from torch import Tensor

from optimum_gen.cache.pool import Pair
from optimum_gen.errors import InputError
from optimum_gen.layers.step import Step
from optimum_gen.model.config_fields import Config
from optimum_gen.model.family import Architecture, Module, require

from . import deepseek_v2, deepseek_v3, deepseek_v32

NEEDS_TRANSFORMERS = "5.27"


def architecture(config: Config) -> Architecture:
    require(config, indexer_rope_interleave=True)  # transformers would ignore it
    if unknown := sorted(set(config.indexer_types) - {"full"}):
        raise InputError(
            f"This glm_moe_dsa config has indexer_types {unknown}, which are not implemented: each layer must have "
            "an indexer of its own."
        )
    return deepseek_v32.sparse_architecture(config)


def attention(self: Module, hidden: Tensor, step: Step, pair: Pair) -> Tensor:
    return deepseek_v32.attention(self, hidden, step, pair, interleaves_index=True)


FAMILY = replace(
    deepseek_v32.FAMILY,
    architecture=architecture,
    forwards={**deepseek_v32.FAMILY.forwards, "self_attn": attention},
    variants={"default": {**deepseek_v3.LATENT, **deepseek_v2.EXPERTS, **deepseek_v32.INDEXER, "v_head_dim": 14}},
)
