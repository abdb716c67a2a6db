"""OLMoE: Llama with OLMo 2's norms over all heads, and experts in place of every MLP."""

from dataclasses import replace

from optimum_gen.layers.moe import Mixture
from optimum_gen.model.config_fields import Config
from optimum_gen.model.family import Architecture, require

from . import llama, olmo2, qwen2_moe


def architecture(config: Config) -> Architecture:
    require(config, clip_qkv=None)
    mixture = Mixture(
        layers=range(config.num_hidden_layers),
        experts=getattr(config, "num_local_experts", config.num_experts),  # transformers 5 may save either name
        top_k=config.num_experts_per_tok,
        hidden_size=config.hidden_size,
        width=config.intermediate_size,
        activation=config.hidden_act,
        normalizes=config.norm_topk_prob,
    )
    return replace(llama.architecture(config), mixture=mixture)


FAMILY = replace(
    llama.FAMILY,
    architecture=architecture,
    forwards={"": qwen2_moe.layer, "self_attn": olmo2.attention},
    splits={**llama.ATTENTION_SPLITS, **olmo2.NORM_SPLITS},
    variants={"default": {"intermediate_size": 28, "num_experts": 5, "num_experts_per_tok": 2}},
)
