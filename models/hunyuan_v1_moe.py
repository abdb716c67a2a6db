"""Hunyuan with experts: the dense one's attention, and a shared expert beside the routed ones."""

from dataclasses import replace
from typing import Any

from optimum_gen.errors import InputError
from optimum_gen.layers.moe import Mixture
from optimum_gen.layers.routers import Router
from optimum_gen.model.config_fields import Config
from optimum_gen.model.family import Architecture, require

from . import hunyuan_v1_dense, llama, qwen2_moe

NEEDS_TRANSFORMERS = "4.56"


def in_every_layer(config: Config, name: str, implemented: int | None = None) -> Any:
    """Released configs list some numbers once for each layer."""
    stated = getattr(config, name, None) or implemented
    first, *others = stated if isinstance(stated, list) else [stated]
    if any(each != first for each in others) or implemented not in (None, first):
        wanted = implemented or "one value"
        raise InputError(
            f"This hunyuan_v1_moe config sets {name}={stated}, and only {wanted} throughout is implemented."
        )
    return first


def architecture(config: Config) -> Architecture:
    # Released configs state these, and transformers reads none of them.
    require(config, use_mla=False, use_mixed_mlp_moe=True, moe_layer_num_skipped=0, mlp_bias=False)
    require(config, group_limited_greedy=False, norm_topk_prob=True, routed_scaling_factor=1.0)
    width = in_every_layer(config, "moe_intermediate_size", config.intermediate_size)
    mixture = Mixture(
        layers=range(config.num_hidden_layers),
        experts=in_every_layer(config, "num_experts"),
        top_k=in_every_layer(config, "moe_topk"),
        hidden_size=config.hidden_size,
        width=width,
        activation=config.hidden_act,
        shared_width=width * in_every_layer(config, "num_shared_expert", 1),
        gates_shared=False,
        shared_name="shared_mlp",
        router=Router(in_float32=True),
    )
    return replace(hunyuan_v1_dense.architecture(config), mixture=mixture)


FAMILY = replace(
    llama.FAMILY,
    architecture=architecture,
    forwards={"": qwen2_moe.layer, "self_attn": hunyuan_v1_dense.attention},
    splits=llama.ATTENTION_SPLITS,
    stored_names=lambda name: [name.replace(".mlp.gate.weight", ".mlp.gate.wg.weight")],
    variants={"larger_base": {**hunyuan_v1_dense.TINY, "intermediate_size": 28, "num_experts": 5, "moe_topk": 2}},
)
