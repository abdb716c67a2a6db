"""GPT-2: learned positions, and one fused projection for q, k and v."""

from torch import Tensor

from optimum_gen.cache.pool import Pair
from optimum_gen.layers.attention import attend, split_qkv
from optimum_gen.layers.step import Step
from optimum_gen.model.config_fields import Config, head_dim
from optimum_gen.model.family import Architecture, AttentionKind, Family, Module, require
from optimum_gen.parallel.plan import KEY_VALUE, QUERY, WIDTH, by_input, by_output

from . import starcoder2


def architecture(config: Config) -> Architecture:
    require(config, add_cross_attention=False)
    scale = head_dim(config) ** -0.5 if config.scale_attn_weights else 1.0
    divisors = [depth + 1 if config.scale_attn_by_inverse_layer_idx else 1 for depth in range(config.n_layer)]
    return Architecture(
        heads=config.n_head,
        kv_heads=config.n_head,
        head_dim=head_dim(config),
        context_length=config.n_positions,
        layers=[AttentionKind(scale=scale / divisor) for divisor in divisors],
    )


def embed(model: Module, step: Step) -> Tensor:
    return model.transformer.wte(step.tokens) + model.transformer.wpe(step.positions)


def layer(self: Module, hidden: Tensor, step: Step, pair: Pair) -> Tensor:
    hidden = hidden + self.sum_ranks(self.attn(self.ln_1(hidden), step, pair))
    return hidden + self.sum_ranks(self.mlp(self.ln_2(hidden)))


def attention(self: Module, hidden: Tensor, step: Step, pair: Pair) -> Tensor:
    return self.c_proj(attend(self, *split_qkv(self, self.c_attn(hidden)), step, pair))


FAMILY = Family(
    architecture=architecture,
    embed=embed,
    layers="transformer.h",
    attention="attn",
    final_norm="transformer.ln_f",
    forwards={"": layer, "attn": attention, "mlp": starcoder2.mlp},
    splits={
        "attn.c_attn": by_output(QUERY, KEY_VALUE, KEY_VALUE),
        "attn.c_proj": by_input(QUERY),
        "mlp.c_fc": by_output(WIDTH),
        "mlp.c_proj": by_input(WIDTH),
    },
    variants={"default": {"n_inner": 100}, "scaled_by_depth": {"scale_attn_by_inverse_layer_idx": True}},
)
