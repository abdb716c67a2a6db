"""DeepSeek-V2: latent attention, and routed experts beside shared ones after the first few layers."""

import math
from dataclasses import replace

from torch import Tensor

from optimum_gen.cache.pool import Pair
from optimum_gen.cache.specs import Latent
from optimum_gen.errors import InputError, require_integer
from optimum_gen.layers.latent import attend_latent
from optimum_gen.layers.moe import Mixture
from optimum_gen.layers.routers import Groups, Router
from optimum_gen.layers.step import Step
from optimum_gen.model.config_fields import IS_TRANSFORMERS_4, Config, read_rope, rope_parameters
from optimum_gen.model.family import Architecture, AttentionKind, Module, require
from optimum_gen.parallel.plan import INPUT_AXIS, OUTPUT_AXIS, by_head

from . import llama, qwen2_moe


def score_scale(config: Config) -> float:
    rope, scale = rope_parameters(config), (config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5
    if rope["rope_type"] == "default" or not rope.get("mscale_all_dim"):
        return scale
    return scale * (0.1 * rope["mscale_all_dim"] * math.log(max(rope["factor"], 1)) + 1) ** 2


def mend_reference(model: Module) -> None:
    """transformers 4.55 leaves YaRN out of the scale, unlike later versions and the checkpoints' own code."""
    for layer in model.model.layers if IS_TRANSFORMERS_4 else ():
        layer.self_attn.scaling = score_scale(model.config)


def latent_architecture(config: Config, interleaved: bool, index_width: int = 0) -> Architecture:
    require(config, num_key_value_heads=config.num_attention_heads)
    state = Latent(config.kv_lora_rank + config.qk_rope_head_dim, index_width)
    kind = AttentionKind(read_rope(config, interleaved=interleaved), scale=score_scale(config), state=state)
    return replace(llama.architecture(config, kind=kind), kv_heads=1)


def mixture(config: Config, router: Router, layers: list[int] | None = None) -> Mixture | None:
    require(config, moe_layer_freq=1)
    layers = list(range(config.first_k_dense_replace, config.num_hidden_layers)) if layers is None else layers
    if not layers:
        return None
    require_integer("num_experts_per_tok", config.num_experts_per_tok, least=1)
    return Mixture(
        layers=layers,
        experts=config.n_routed_experts,
        top_k=config.num_experts_per_tok,
        hidden_size=config.hidden_size,
        width=config.moe_intermediate_size,
        activation=config.hidden_act,
        normalizes=bool(config.norm_topk_prob),
        shared_width=config.moe_intermediate_size * (config.n_shared_experts or 0),
        gates_shared=False,
        shared_name="shared_experts",
        router=replace(router, in_float32=True, scale=config.routed_scaling_factor),
    )


def architecture(config: Config) -> Architecture:
    require(config, scoring_func="softmax", norm_topk_prob=False, mlp_bias=False)  # transformers would ignore two
    if config.topk_method not in ("greedy", "group_limited_greedy"):
        raise InputError(f"This deepseek_v2 config sets topk_method={config.topk_method!r}, which is not implemented.")
    groups = None if config.topk_method == "greedy" else Groups(config.n_group or 0, config.topk_group or 0)
    return replace(latent_architecture(config, interleaved=True), mixture=mixture(config, Router(groups=groups)))


def attention(self: Module, hidden: Tensor, step: Step, pair: Pair) -> Tensor:
    query = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(hidden))) if self.q_lora_rank else self.q_proj(hidden)
    return attend_with(self, query, hidden, step, pair)


def attend_with(self: Module, query: Tensor, hidden: Tensor, step: Step, pair: Pair) -> Tensor:
    latent, shared = self.kv_a_proj_with_mqa(hidden).split((self.kv_lora_rank, self.qk_rope_head_dim), dim=-1)
    return self.o_proj(attend_latent(self, query, self.kv_a_layernorm(latent), shared, step, pair))


LATENT = {"num_key_value_heads": 8, "kv_lora_rank": 16, "qk_nope_head_dim": 10, "qk_rope_head_dim": 4, "v_head_dim": 6}
EXPERTS = {"first_k_dense_replace": 1, "n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 20}
YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "original_max_position_embeddings": 8,
    "mscale": 1.0,
    "mscale_all_dim": 0.7,
}
GROUPS = {"topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 2, "routed_scaling_factor": 1.6}

FAMILY = replace(
    qwen2_moe.FAMILY,
    architecture=architecture,
    forwards={**qwen2_moe.FAMILY.forwards, "self_attn": attention},
    splits={
        **llama.FAMILY.splits,
        **{f"self_attn.{name}": by_head(OUTPUT_AXIS) for name in ("q_proj", "q_b_proj", "kv_b_proj")},
        "self_attn.o_proj": by_head(INPUT_AXIS),
    },
    variants={"grouped": {**LATENT, **EXPERTS, **GROUPS, "q_lora_rank": None, "rope_scaling": YARN}},
    mend_reference=mend_reference,
)
