"""DeepSeek-V3.2: V3 with sparse attention, in which an indexer chooses the tokens that each query attends to."""

from dataclasses import replace

from torch import Tensor

from optimum_gen.cache.pool import Pair
from optimum_gen.errors import InputError, require_integer
from optimum_gen.layers.sparse import select_tokens
from optimum_gen.layers.step import Step
from optimum_gen.model.config_fields import Config
from optimum_gen.model.family import Architecture, Module, require

from . import deepseek_v2, deepseek_v3, glm4_moe_lite

NEEDS_TRANSFORMERS = "5.27"


def sparse_architecture(config: Config) -> Architecture:
    require(config, rope_interleave=True)  # transformers would ignore it
    if unknown := sorted(set(config.layer_types) - {"indexed_attention"}):
        raise InputError(f"This {config.model_type} config has layer_types {unknown}, which are not implemented.")
    for name in ("index_topk", "index_n_heads", "q_lora_rank"):
        require_integer(name, getattr(config, name), least=1)
    require_integer("index_head_dim", config.index_head_dim, least=config.qk_rope_head_dim)
    dense = deepseek_v2.latent_architecture(config, interleaved=True, index_width=config.index_head_dim)
    return replace(dense, mixture=deepseek_v3.mixture(config, glm4_moe_lite.sparse_layers(config)))


def architecture(config: Config) -> Architecture:
    require(config, indexer_rope_interleave=False)  # transformers would ignore it
    return sparse_architecture(config)


def attention(self: Module, hidden: Tensor, step: Step, pair: Pair, interleaves_index: bool = False) -> Tensor:
    query_latent = self.q_a_layernorm(self.q_a_proj(hidden))
    step = select_tokens(self, hidden, query_latent, step, pair, interleaved=interleaves_index)
    return deepseek_v2.attend_with(self, self.q_b_proj(query_latent), hidden, step, pair)


# With few heads, many tokens would tie at a score of zero, and transformers breaks ties in no fixed order.
INDEXER = {"index_topk": 8, "index_n_heads": 24, "index_head_dim": 10}

FAMILY = replace(
    deepseek_v3.FAMILY,
    architecture=architecture,
    forwards={**deepseek_v3.FAMILY.forwards, "self_attn": attention},
    variants={"default": {**deepseek_v3.FAMILY.variants["default"], **INDEXER}},
)
