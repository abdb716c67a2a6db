"""Qwen3.5's text model: a gated delta net in three layers of four, and in the fourth Qwen3's attention with a gate."""

import re
from dataclasses import replace

from torch import Tensor

from optimum_gen.cache.pool import Pair
from optimum_gen.cache.specs import Recurrent
from optimum_gen.layers.attention import attend, per_head
from optimum_gen.layers.recurrent import HEADS, KEYS, VALUES, by_features, delta_net
from optimum_gen.layers.step import Step
from optimum_gen.model.config_fields import Config, partial_rope
from optimum_gen.model.family import Architecture, AttentionKind, Module, hybrid, require
from optimum_gen.parallel.plan import INPUT_AXIS, OUTPUT_AXIS, Shard, Split

from . import llama, qwen2_moe

NEEDS_TRANSFORMERS = "5.2"


def architecture(config: Config) -> Architecture:
    require(config, hidden_act="silu", attn_output_gate=True, use_sliding_window=False)
    state = Recurrent(
        heads=config.linear_num_value_heads,
        groups=config.linear_num_key_heads,
        key_dim=config.linear_key_head_dim,
        value_dim=config.linear_value_head_dim,
        taps=config.linear_conv_kernel_dim,
    )
    # The three axes of multimodal RoPE have the same positions in a text.
    return replace(llama.architecture(config), layers=hybrid(config, AttentionKind(partial_rope(config)), state))


def layer(self: Module, hidden: Tensor, step: Step, pair: Pair) -> Tensor:
    mixer = self.linear_attn if hasattr(self, "linear_attn") else self.self_attn
    hidden = hidden + self.sum_ranks(mixer(self.input_layernorm(hidden), step, pair))
    return hidden + self.sum_ranks(self.mlp(self.post_attention_layernorm(hidden), step))


def attention(self: Module, hidden: Tensor, step: Step, pair: Pair) -> Tensor:
    both = per_head(self, self.q_proj(hidden))  # each head's query, then its gate
    query, key = self.q_norm(both[:, :, ::2]), self.k_norm(per_head(self, self.k_proj(hidden)))
    mixed = attend(self, query, key, self.v_proj(hidden), step, pair)
    return self.o_proj(mixed * both[:, :, 1::2].flatten(2).sigmoid())


def linear_attention(self: Module, hidden: Tensor, step: Step, pair: Pair) -> Tensor:
    qkv, gate = self.in_proj_qkv(hidden), self.in_proj_z(hidden)
    return self.out_proj(delta_net(self, qkv, gate, self.in_proj_b(hidden), self.in_proj_a(hidden), step, pair))


def queries_and_gates(shard: Shard, _size: int) -> list[range]:
    return [range(2 * shard.head_dim * shard.own_heads.start, 2 * shard.head_dim * shard.own_heads.stop)]


def stored_names(name: str) -> list[str]:
    """When transformers saves the text model of a multimodal checkpoint, its tensors keep the names they had there."""
    return [name, re.sub(r"^model\.", "model.language_model.", name)]


ROPE = {"rope_type": "default", "rope_theta": 50.0, "mrope_section": [1, 1, 0], "mrope_interleaved": True}
TINY = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 10,
}

FAMILY = replace(
    llama.FAMILY,
    architecture=architecture,
    recurrent="linear_attn",
    forwards={"": layer, "self_attn": attention, "linear_attn": linear_attention, "mlp": qwen2_moe.dense_mlp},
    splits={
        **llama.FAMILY.splits,
        "self_attn.q_proj": Split(OUTPUT_AXIS, queries_and_gates),
        "linear_attn": by_features(HEADS),
        "linear_attn.in_proj_qkv": by_features(KEYS, KEYS, VALUES),
        "linear_attn.in_proj_z": by_features(VALUES),
        "linear_attn.in_proj_b": by_features(HEADS),
        "linear_attn.in_proj_a": by_features(HEADS),
        "linear_attn.conv1d": by_features(KEYS, KEYS, VALUES),
        "linear_attn.out_proj": by_features(VALUES, axis=INPUT_AXIS),
    },
    offsets_rms_norm=True,
    stored_names=stored_names,
    spare_tensors=r"^mtp\.",  # the head that predicts further tokens
    variants={"default": {**TINY, "rope_parameters": ROPE, "tie_word_embeddings": True}},
)
