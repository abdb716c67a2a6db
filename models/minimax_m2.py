"""MiniMax-M2: Mixtral with OLMo 2's norms over all heads, half of each head turned, and a biased sigmoid router."""

from dataclasses import replace

from optimum_gen.errors import InputError
from optimum_gen.layers.routers import Router
from optimum_gen.model.config_fields import Config, partial_rope
from optimum_gen.model.family import Architecture, AttentionKind, require

from . import llama, mixtral, olmo2

NEEDS_TRANSFORMERS = "5.0"


def architecture(config: Config) -> Architecture:
    # Released configs state these, and transformers reads none of them.
    require(config, scoring_func="sigmoid", use_routing_bias=True, shared_intermediate_size=0)
    require(config, use_qk_norm=True, qk_norm_type="per_layer", sliding_window=None)
    if not all(getattr(config, "attn_type_list", None) or ()):
        raise InputError("This minimax_m2 config has linear attention in attn_type_list, which is not implemented.")
    mixture = replace(mixtral.mixture(config), router=Router(sigmoid=True, corrected=True, in_float32=True))
    return replace(llama.architecture(config, kind=AttentionKind(partial_rope(config))), mixture=mixture)


FAMILY = replace(
    mixtral.FAMILY,
    architecture=architecture,
    forwards={"": mixtral.layer, "self_attn": olmo2.attention},
    splits={**llama.ATTENTION_SPLITS, **olmo2.NORM_SPLITS},
    variants={"default": {"num_local_experts": 5, "num_experts_per_tok": 2, "head_dim": 12, "rotary_dim": 6}},
)
