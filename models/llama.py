"""Llama. Most other families are this one with a change or two."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from optimum_gen.cache.pool import Pair
from optimum_gen.layers.attention import attend
from optimum_gen.layers.gating import gated
from optimum_gen.layers.step import Step
from optimum_gen.model.config_fields import Config, context_length, head_dim, read_rope
from optimum_gen.model.family import Architecture, AttentionKind, Family, Module
from optimum_gen.parallel.plan import KEY_VALUE, QUERY, WIDTH, Split, by_input, by_output


def architecture(
    config: Config, windows: Sequence[int | None] | None = None, kind: AttentionKind | None = None
) -> Architecture:
    """`kind` describes the attention of every layer, but for its window."""
    kind = kind or AttentionKind(read_rope(config))
    return Architecture(
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads or config.num_attention_heads,
        head_dim=head_dim(config),
        context_length=context_length(config),
        layers=[replace(kind, window=window) for window in windows or [None] * config.num_hidden_layers],
    )


def embed(model: Module, step: Step) -> Tensor:
    return model.model.embed_tokens(step.tokens)


def layer(self: Module, hidden: Tensor, step: Step, pair: Pair) -> Tensor:
    hidden = hidden + self.sum_ranks(self.self_attn(self.input_layernorm(hidden), step, pair))
    return hidden + self.sum_ranks(self.mlp(self.post_attention_layernorm(hidden)))


def attention(self: Module, hidden: Tensor, step: Step, pair: Pair) -> Tensor:
    return self.o_proj(attend(self, self.q_proj(hidden), self.k_proj(hidden), self.v_proj(hidden), step, pair))


def mlp(self: Module, hidden: Tensor) -> Tensor:
    return self.down_proj(gated(self.gate_proj, self.up_proj, self.act_fn, hidden))


def qkv_splits(path: str) -> dict[str, Split]:
    parts = {"q_proj": QUERY, "k_proj": KEY_VALUE, "v_proj": KEY_VALUE}
    return {f"{path}.{name}": by_output(part) for name, part in parts.items()}


ATTENTION_SPLITS = {**qkv_splits("self_attn"), "self_attn.o_proj": by_input(QUERY)}

FAMILY = Family(
    architecture=architecture,
    embed=embed,
    layers="model.layers",
    attention="self_attn",
    final_norm="model.norm",
    forwards={"": layer, "self_attn": attention, "mlp": mlp},
    splits={
        **ATTENTION_SPLITS,
        "mlp.gate_proj": by_output(WIDTH),
        "mlp.up_proj": by_output(WIDTH),
        "mlp.down_proj": by_input(WIDTH),
    },
    variants={
        "default": {},
        "biased": {"attention_bias": True, "mlp_bias": True, "head_dim": 12, "tie_word_embeddings": True},
    },
)
