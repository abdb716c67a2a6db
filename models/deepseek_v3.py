"""DeepSeek-V3 and R1: V2 with a sigmoid router, whose choice a learned bias sways."""

from dataclasses import replace

from optimum_gen.layers.moe import Mixture
from optimum_gen.layers.routers import Groups, Router
from optimum_gen.model.config_fields import Config
from optimum_gen.model.family import Architecture, require

from . import deepseek_v2, llama


def router(config: Config) -> Router:
    require(config, scoring_func="sigmoid", topk_method="noaux_tc")  # transformers would ignore others
    is_whole = config.n_group == config.topk_group
    groups = None if is_whole else Groups(config.n_group or 0, config.topk_group or 0, judged_by=2)
    return Router(sigmoid=True, corrected=True, groups=groups)


def mixture(config: Config, layers: list[int] | None = None) -> Mixture | None:
    return deepseek_v2.mixture(config, router(config), layers)


def architecture(config: Config) -> Architecture:
    return replace(deepseek_v2.latent_architecture(config, bool(config.rope_interleave)), mixture=mixture(config))


LATENT = {**deepseek_v2.LATENT, "q_lora_rank": 24}
EXPERTS = {**deepseek_v2.EXPERTS, "n_routed_experts": 12, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5}
YARN = deepseek_v2.YARN | {"mscale_all_dim": 1.0}

FAMILY = replace(
    deepseek_v2.FAMILY,
    architecture=architecture,
    mend_reference=llama.FAMILY.mend_reference,
    variants={"default": {**LATENT, **EXPERTS, "rope_scaling": YARN}},
)
