"""OLMo 2: norms only after each block, and one norm over all heads of the queries and one over those of the keys."""

from dataclasses import replace

from torch import Tensor

from optimum_gen.cache.pool import Pair
from optimum_gen.layers.attention import attend
from optimum_gen.layers.norm import norm_over_heads
from optimum_gen.layers.step import Step
from optimum_gen.model.family import Module
from optimum_gen.parallel.plan import KEY_VALUE, QUERY, by_output

from . import llama


def layer(self: Module, hidden: Tensor, step: Step, pair: Pair) -> Tensor:
    hidden = hidden + self.post_attention_layernorm(self.sum_ranks(self.self_attn(hidden, step, pair)))
    return hidden + self.post_feedforward_layernorm(self.sum_ranks(self.mlp(hidden)))


def attention(self: Module, hidden: Tensor, step: Step, pair: Pair) -> Tensor:
    query, key = norm_over_heads(self, self.q_proj(hidden), self.k_proj(hidden))
    return self.o_proj(attend(self, query, key, self.v_proj(hidden), step, pair))


NORM_SPLITS = {"self_attn.q_norm": by_output(QUERY), "self_attn.k_norm": by_output(KEY_VALUE)}

FAMILY = replace(
    llama.FAMILY,
    forwards={"": layer, "self_attn": attention, "mlp": llama.mlp},
    splits={**llama.FAMILY.splits, **NORM_SPLITS},
    variants={"default": {"rope_theta": 500000.0}},
)
