"""GPT-J: attention and MLP side by side, and a rotary embedding that turns neighbouring features."""

from torch import Tensor

from optimum_gen.cache.pool import Pair
from optimum_gen.layers.attention import attend
from optimum_gen.layers.step import Step
from optimum_gen.model.config_fields import Config, read_rope
from optimum_gen.model.family import Architecture, AttentionKind, Family, Module, uniform
from optimum_gen.parallel.plan import QUERY, WIDTH, by_input, by_output

from . import llama


def architecture(config: Config) -> Architecture:
    rope = read_rope(config, {"rope_type": "default", "rope_theta": 10000.0}, width=config.rotary_dim, interleaved=True)
    return uniform(config, AttentionKind(rope), config.n_positions)


def embed(model: Module, step: Step) -> Tensor:
    return model.transformer.wte(step.tokens)


def layer(self: Module, hidden: Tensor, step: Step, pair: Pair) -> Tensor:
    normed = self.ln_1(hidden)
    return hidden + self.sum_ranks(self.attn(normed, step, pair) + self.mlp(normed))


def attention(self: Module, hidden: Tensor, step: Step, pair: Pair) -> Tensor:
    return self.out_proj(attend(self, self.q_proj(hidden), self.k_proj(hidden), self.v_proj(hidden), step, pair))


def mlp(self: Module, hidden: Tensor) -> Tensor:
    return self.fc_out(self.act(self.fc_in(hidden)))


FAMILY = Family(
    architecture=architecture,
    embed=embed,
    layers="transformer.h",
    attention="attn",
    final_norm="transformer.ln_f",
    forwards={"": layer, "attn": attention, "mlp": mlp},
    splits={
        **llama.qkv_splits("attn"),
        "attn.out_proj": by_input(QUERY),
        "mlp.fc_in": by_output(WIDTH),
        "mlp.fc_out": by_input(WIDTH),
    },
    variants={"default": {"rotary_dim": 6, "n_inner": 100}},
)
