"""MPT: ALiBi, no biases, and one fused projection for q, k and v."""

from torch import Tensor

from optimum_gen.cache.pool import Pair
from optimum_gen.layers.alibi import Alibi
from optimum_gen.layers.attention import attend, split_qkv
from optimum_gen.layers.step import Step
from optimum_gen.model.config_fields import Config
from optimum_gen.model.family import Architecture, AttentionKind, Family, Module, require, uniform
from optimum_gen.parallel.plan import KEY_VALUE, QUERY, WIDTH, by_input, by_output

from . import gptj

# transformers' MPT ignores these options, so with other values it is not the model that was trained.
IMPLEMENTED = {
    "attn_config.alibi": True,
    "attn_config.alibi_bias_max": 8,
    "attn_config.attn_type": "multihead_attention",
    "attn_config.prefix_lm": False,
    "attn_config.qk_ln": False,
    "expansion_ratio": 4,
    "logit_scale": None,
    "no_bias": True,
}


def architecture(config: Config) -> Architecture:
    require(config, **IMPLEMENTED)
    if "layernorm" not in config.norm_type:
        require(config, norm_type="layernorm")
    return uniform(config, AttentionKind(scale=config.attn_config.softmax_scale, alibi=Alibi()), config.max_seq_len)


def layer(self: Module, hidden: Tensor, step: Step, pair: Pair) -> Tensor:
    hidden = hidden + self.sum_ranks(self.attn(self.norm_1(hidden), step, pair))
    return hidden + self.sum_ranks(self.ffn(self.norm_2(hidden)))


def attention(self: Module, hidden: Tensor, step: Step, pair: Pair) -> Tensor:
    fused = self.Wqkv(hidden)
    if self.clip_qkv:
        fused = fused.clamp(-self.clip_qkv, self.clip_qkv)
    return self.out_proj(attend(self, *split_qkv(self, fused), step, pair))


def mlp(self: Module, hidden: Tensor) -> Tensor:
    return self.down_proj(self.act(self.up_proj(hidden)))


FAMILY = Family(
    architecture=architecture,
    embed=gptj.embed,
    layers="transformer.blocks",
    attention="attn",
    final_norm="transformer.norm_f",
    forwards={"": layer, "attn": attention, "ffn": mlp},
    splits={
        "attn.Wqkv": by_output(QUERY, KEY_VALUE, KEY_VALUE),
        "attn.out_proj": by_input(QUERY),
        "ffn.up_proj": by_output(WIDTH),
        "ffn.down_proj": by_input(WIDTH),
    },
    variants={
        "default": {},
        "clipped": {
            "attn_config": {"clip_qkv": 1.5, "softmax_scale": 0.5},
            "hidden_size": 48,
            "num_attention_heads": 6,
        },
    },
)
