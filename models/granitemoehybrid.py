"""Granite 4: Granite MoE with Mamba-2 in most layers, and an MLP beside the experts or in their place."""

import math
from dataclasses import replace

from torch import Tensor

from optimum_gen.cache.pool import Pair
from optimum_gen.cache.specs import Recurrent
from optimum_gen.errors import InputError
from optimum_gen.layers.recurrent import HEADS, KEYS, VALUES, by_features, mamba2
from optimum_gen.layers.step import Step
from optimum_gen.model.config_fields import IS_TRANSFORMERS_4, Config, read_rope
from optimum_gen.model.family import Architecture, AttentionKind, Module, hybrid, require
from optimum_gen.parallel.plan import INPUT_AXIS, WIDTH, by_input, by_output

from . import granite, granitemoe, llama, mixtral


def architecture(config: Config) -> Architecture:
    require(config, hidden_act="silu", normalization_function="rmsnorm")
    if (positions := config.position_embedding_type) not in ("rope", "nope", None):
        raise InputError(f"This granitemoehybrid config's position_embedding_type, {positions!r}, is not implemented.")
    if IS_TRANSFORMERS_4:  # its layers take no limit from the config
        require(config, time_step_limit=[0.0, math.inf])
    state = Recurrent(
        heads=config.mamba_n_heads,
        groups=config.mamba_n_groups,
        key_dim=config.mamba_d_state,
        value_dim=config.mamba_d_head,
        taps=config.mamba_d_conv,
    )
    kind = AttentionKind(read_rope(config) if positions == "rope" else None, scale=config.attention_multiplier)
    mixture = mixtral.mixture(config) if config.num_local_experts else None
    return replace(granite.architecture(config), layers=hybrid(config, kind, state), mixture=mixture)


def layer(self: Module, hidden: Tensor, step: Step, pair: Pair) -> Tensor:
    mixer = self.self_attn if self.mamba is None else self.mamba
    hidden = granite.add_block(self, hidden, mixer(self.input_layernorm(hidden), step, pair))
    normed = self.post_attention_layernorm(hidden)
    output = self.shared_mlp(normed)
    return granite.add_block(self, hidden, output + self.block_sparse_moe(normed, step) if self.has_experts else output)


def mamba(self: Module, hidden: Tensor, step: Step, pair: Pair) -> Tensor:
    return self.out_proj(mamba2(self, self.in_proj(hidden), step, pair))


def shared_mlp(self: Module, hidden: Tensor) -> Tensor:
    gate, up = self.input_linear(hidden).chunk(2, dim=-1)
    return self.output_linear(self.activation(gate) * up)


TINY = {
    **granite.TINY,
    "layer_types": ["mamba", "attention"],
    "shared_intermediate_size": 44,
    "mamba_n_heads": 8,
    "mamba_d_state": 6,
    "mamba_chunk_size": 16,
}
NO_EXPERTS = {"num_local_experts": 0, "num_experts_per_tok": 0}

FAMILY = replace(
    granitemoe.FAMILY,
    architecture=architecture,
    recurrent="mamba",
    forwards={"": layer, "self_attn": llama.attention, "mamba": mamba, "shared_mlp": shared_mlp},
    splits={
        **llama.ATTENTION_SPLITS,
        "mamba": by_features(HEADS),
        "mamba.in_proj": by_features(VALUES, VALUES, KEYS, KEYS, HEADS),
        "mamba.conv1d": by_features(VALUES, KEYS, KEYS),
        "mamba.norm": by_features(VALUES),
        "mamba.out_proj": by_features(VALUES, axis=INPUT_AXIS),
        "shared_mlp.input_linear": by_output(WIDTH, WIDTH),
        "shared_mlp.output_linear": by_input(WIDTH),
    },
    variants={
        "default": {**TINY, "num_local_experts": 5, "num_experts_per_tok": 3, "position_embedding_type": "nope"},
        "dense": {**TINY, **NO_EXPERTS, "position_embedding_type": "rope", "mamba_proj_bias": True},
    },
)
