"""Nemotron-H and Nemotron 3: each layer is one of Mamba-2, attention without positions, an MLP, or experts."""

import re
from dataclasses import replace

from torch import Tensor

from optimum_gen.cache.pool import Pair
from optimum_gen.cache.specs import Recurrent
from optimum_gen.layers.moe import Mixture
from optimum_gen.layers.recurrent import HEADS, KEYS, VALUES, by_features
from optimum_gen.layers.step import Step
from optimum_gen.model.config_fields import Config
from optimum_gen.model.family import Architecture, AttentionKind, Module, hybrid, require
from optimum_gen.parallel.plan import INPUT_AXIS, WIDTH, by_input, by_output

from . import deepseek_v3, granitemoehybrid, llama

NEEDS_TRANSFORMERS = "5.27"


def mixture(config: Config) -> Mixture | None:
    layers = [index for index, kind in enumerate(config.layer_types) if kind == "moe"]
    if not layers:
        return None
    require(config, mlp_bias=False, n_shared_experts=1)
    return Mixture(
        layers=layers,
        experts=config.n_routed_experts,
        top_k=config.num_experts_per_tok,
        hidden_size=config.hidden_size,
        width=config.moe_intermediate_size,
        activation=config.mlp_hidden_act,
        normalizes=bool(config.norm_topk_prob),
        shared_width=config.moe_shared_expert_intermediate_size,
        gates_shared=False,
        shared_name="shared_experts",
        router=replace(deepseek_v3.router(config), in_float32=True, scale=config.routed_scaling_factor),
        gated=False,
        latent_size=config.moe_latent_size,
    )


def architecture(config: Config) -> Architecture:
    require(config, mamba_hidden_act="silu")
    require(config, sliding_window=None, attention_bias=False)  # transformers would ignore them
    state = Recurrent(
        heads=config.mamba_num_heads,
        groups=config.n_groups,
        key_dim=config.ssm_state_size,
        value_dim=config.mamba_head_dim,
        taps=config.conv_kernel,
    )
    return Architecture(
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=config.head_dim,
        context_length=config.max_position_embeddings,
        layers=hybrid(config, AttentionKind(), state, stateless=("mlp", "moe")),
        mixture=mixture(config),
        sums_per_layer=1,
    )


def refit(model: Module) -> None:
    for block in model.model.layers:
        if block.block_type == "linear_attention":
            block.mixer.layer_norm_epsilon = model.config.layer_norm_epsilon


def embed(model: Module, step: Step) -> Tensor:
    return model.model.embeddings(step.tokens)


def layer(self: Module, hidden: Tensor, step: Step, pair: Pair) -> Tensor:
    normed = self.norm(hidden)
    output = self.mixer(normed, step) if self.block_type == "moe" else self.mixer(normed, step, pair)
    return hidden + self.sum_ranks(output)


def mixer(self: Module, hidden: Tensor, step: Step, pair: Pair) -> Tensor:
    if hasattr(self, "conv1d"):
        return granitemoehybrid.mamba(self, hidden, step, pair)
    if hasattr(self, "o_proj"):
        return llama.attention(self, hidden, step, pair)
    return self.down_proj(self.act_fn(self.up_proj(hidden)))


def stored_names(name: str) -> list[str]:
    return [name, re.sub(r"^model\.", "backbone.", name)]


TINY = {"head_dim": 8, "mamba_num_heads": 8, "mamba_head_dim": 10, "ssm_state_size": 6, "chunk_size": 16}
EXPERTS = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 20,
    "moe_shared_expert_intermediate_size": 44,
    "routed_scaling_factor": 2.5,
}

FAMILY = replace(
    llama.FAMILY,
    architecture=architecture,
    embed=embed,
    final_norm="model.norm_f",
    attention="mixer",
    recurrent="mixer",
    moe="mixer",
    forwards={"": layer, "mixer": mixer},
    splits={
        **{path.replace("self_attn", "mixer"): split for path, split in llama.ATTENTION_SPLITS.items()},
        **{f"mixer.{name}": by_features(HEADS) for name in ("A_log", "D", "dt_bias")},
        "mixer.in_proj": by_features(VALUES, VALUES, KEYS, KEYS, HEADS),
        "mixer.conv1d": by_features(VALUES, KEYS, KEYS),
        "mixer.norm": by_features(VALUES),
        "mixer.out_proj": by_features(VALUES, axis=INPUT_AXIS),
        "mixer.up_proj": by_output(WIDTH),
        "mixer.down_proj": by_input(WIDTH),
    },
    stored_names=stored_names,
    spare_tensors=r"^mtp\.",  # the head that predicts further tokens
    refit=refit,
    variants={
        "default": {**TINY, **EXPERTS, "n_groups": 4, "hybrid_override_pattern": "ME*-"},
        "latent_experts": {**TINY, **EXPERTS, "n_groups": 2, "hybrid_override_pattern": "M*E", "moe_latent_size": 24},
    },
)
