"""Qwen3.5 MoE's text model: Qwen3.5 with routed experts and a gated shared one in every layer."""

from dataclasses import replace

from optimum_gen.layers.moe import Mixture
from optimum_gen.model.config_fields import Config
from optimum_gen.model.family import Architecture, require

from . import qwen2_moe, qwen3_5_text

NEEDS_TRANSFORMERS = "5.2"


def architecture(config: Config) -> Architecture:
    require(config, norm_topk_prob=True, decoder_sparse_step=1, mlp_only_layers=[])  # transformers reads none of them
    mixture = Mixture(
        layers=range(config.num_hidden_layers),
        experts=config.num_experts,
        top_k=config.num_experts_per_tok,
        hidden_size=config.hidden_size,
        width=config.moe_intermediate_size,
        activation=config.hidden_act,
        shared_width=config.shared_expert_intermediate_size,
    )
    return replace(qwen3_5_text.architecture(config), mixture=mixture)


TINY = {**qwen3_5_text.TINY, **qwen2_moe.TINY, "shared_expert_intermediate_size": 44}

FAMILY = replace(
    qwen3_5_text.FAMILY, architecture=architecture, variants={"default": {**TINY, "rope_parameters": qwen3_5_text.ROPE}}
)
