"""Llama 4's text model. Three layers of four attend within fixed chunks; the fourth sees all, and has no RoPE."""

from dataclasses import replace

import transformers
from torch import Tensor

from optimum_gen.cache.pool import Pair
from optimum_gen.errors import require_integer
from optimum_gen.layers.attention import attend, rotated
from optimum_gen.layers.gating import gated
from optimum_gen.layers.moe import Mixture
from optimum_gen.layers.routers import Router
from optimum_gen.layers.step import Step
from optimum_gen.model.config_fields import Config, layer_windows, read_rope
from optimum_gen.model.family import Architecture, AttentionKind, Module

from . import llama, ministral3, smollm3


def mixture(config: Config) -> Mixture | None:
    layers = [index for index in config.moe_layers if index < config.num_hidden_layers]
    if not layers:
        return None
    return Mixture(
        layers=layers,
        experts=config.num_local_experts,
        top_k=config.num_experts_per_tok,
        hidden_size=config.hidden_size,
        width=config.intermediate_size,
        activation=config.hidden_act,
        normalizes=False,
        shared_width=config.intermediate_size,
        gates_shared=False,
        router=Router(sigmoid=True, weighs_input=True),
        stacks_transposed=True,
    )


def architecture(config: Config) -> Architecture:
    if config.attn_temperature_tuning:
        require_integer("floor_scale", config.floor_scale, least=1)
    chunks = layer_windows(config, "chunked_attention", "attention_chunk_size")
    whole = llama.architecture(config, chunks, AttentionKind(read_rope(config, interleaved=True), chunked=True))
    return replace(smollm3.without_rope(whole, config.no_rope_layers), mixture=mixture(config))


def layer(self: Module, hidden: Tensor, step: Step, pair: Pair) -> Tensor:
    hidden = hidden + self.sum_ranks(self.self_attn(self.input_layernorm(hidden), step, pair))
    return hidden + self.sum_ranks(self.feed_forward(self.post_attention_layernorm(hidden), step))


def attention(self: Module, hidden: Tensor, step: Step, pair: Pair) -> Tensor:
    query = self.q_proj(hidden)
    if self.attn_temperature_tuning and step.rotation is None:
        query = ministral3.grown(query, step.positions + 1, self.attn_scale, self.floor_scale)
    query, key = rotated(self, query, step), rotated(self, self.k_proj(hidden), step)
    if hasattr(self, "qk_norm"):
        query, key = self.qk_norm(query), self.qk_norm(key)
    return self.o_proj(attend(self, query, key, self.v_proj(hidden), step, pair, is_rotated=True))


def dense_mlp(self: Module, hidden: Tensor, step: Step) -> Tensor:
    return self.down_proj(gated(self.gate_proj, self.up_proj, self.activation_fn, hidden))


def mend_reference(model: Module) -> None:
    """transformers 4.55 reads the router's weights by expert, although they lie by token."""
    if transformers.__version__.startswith("4.55."):
        for router in (module for module in model.modules() if type(module).__name__ == "Llama4Router"):
            router.register_forward_hook(lambda _, __, found: (found[0].T.reshape(found[0].shape), found[1]))


LAYERS = {"attention_chunk_size": 6, "no_rope_layer_interval": 2, "floor_scale": 4, "attn_scale": 0.3}
TINY = {**LAYERS, "head_dim": 12, "intermediate_size": 28, "num_local_experts": 5}
LLAMA3 = {"rope_type": "llama3", "factor": 16.0, "low_freq_factor": 1.0, "high_freq_factor": 1.0}

FAMILY = replace(
    llama.FAMILY,
    architecture=architecture,
    moe="feed_forward",
    forwards={"": layer, "self_attn": attention, "feed_forward": dense_mlp},
    splits={path.replace("mlp.", "feed_forward."): split for path, split in llama.FAMILY.splits.items()},
    stored_names=lambda name: [name.replace("feed_forward.gate.", "feed_forward.router.")],
    mend_reference=mend_reference,
    variants={
        "scout": {**TINY, "rope_scaling": {**LLAMA3, "original_max_position_embeddings": 32}},
        "maverick": {**TINY, "use_qk_norm": False, "interleave_moe_layer_step": 2, "intermediate_size_mlp": 100},
    },
)
