"""Falcon: multi-query (7B), grouped with one norm or two (11B, 40B, 180B), or serial with ALiBi (RW)."""

from torch import Tensor

from optimum_gen.cache.pool import Pair
from optimum_gen.layers.alibi import Alibi
from optimum_gen.layers.step import Step
from optimum_gen.model.config_fields import Config, context_length, head_dim, read_rope
from optimum_gen.model.family import Architecture, AttentionKind, Family, Module, require, uniform

from . import gpt_neox


def architecture(config: Config) -> Architecture:
    if config.new_decoder_architecture:
        require(config, parallel_attn=True)
    elif config.num_ln_in_parallel_attn == 2:
        require(config, num_ln_in_parallel_attn=1)
    kv_heads = 1 if config.multi_query and not config.new_decoder_architecture else config.num_kv_heads
    if config.alibi:
        kind = AttentionKind(alibi=Alibi(scale=head_dim(config) ** -0.5, is_rounded=True))
    else:
        kind = AttentionKind(read_rope(config))
    return uniform(config, kind, context_length(config), kv_heads)


def embed(model: Module, step: Step) -> Tensor:
    return model.transformer.word_embeddings(step.tokens)


def layer(self: Module, hidden: Tensor, step: Step, pair: Pair) -> Tensor:
    if hasattr(self, "post_attention_layernorm"):
        hidden = hidden + self.sum_ranks(self.self_attention(self.input_layernorm(hidden), step, pair))
        return hidden + self.sum_ranks(self.mlp(self.post_attention_layernorm(hidden)))
    if hasattr(self, "ln_attn"):
        for_attention, for_mlp = self.ln_attn(hidden), self.ln_mlp(hidden)
    else:
        for_attention = for_mlp = self.input_layernorm(hidden)
    return hidden + self.sum_ranks(self.self_attention(for_attention, step, pair) + self.mlp(for_mlp))


GROUPED = {"new_decoder_architecture": True, "num_kv_heads": 2, "ffn_hidden_size": 100}

FAMILY = Family(
    architecture=architecture,
    embed=embed,
    layers="transformer.h",
    attention="self_attention",
    final_norm="transformer.ln_f",
    forwards={"": layer, "self_attention": gpt_neox.attention, "mlp": gpt_neox.mlp},
    splits=gpt_neox.splits("self_attention"),
    variants={
        "multi_query": {"ffn_hidden_size": 100},
        "grouped": {**GROUPED, "bias": True},
        "grouped_one_norm": {**GROUPED, "num_ln_in_parallel_attn": 1},
        "alibi": {
            "alibi": True,
            "multi_query": False,
            "parallel_attn": False,
            "bias": True,
            "hidden_size": 96,
            "num_attention_heads": 12,
            "attn_implementation": "sdpa",  # transformers 4.55's eager attention adds the bias twice
        },
    },
)
