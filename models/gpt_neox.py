"""GPT-NeoX and Pythia: q, k and v fused head by head, and usually attention and MLP side by side."""

from torch import Tensor

from optimum_gen.cache.pool import Pair
from optimum_gen.layers.attention import attend, split_qkv
from optimum_gen.layers.step import Step
from optimum_gen.model.config_fields import Config, context_length, partial_rope
from optimum_gen.model.family import Architecture, AttentionKind, Family, Module, uniform
from optimum_gen.parallel.plan import QUERY, WIDTH, Split, by_input, by_kv_head, by_output

HEAD_NAMES = ("embed_out.weight", "lm_head.weight")  # in the released checkpoints, and in transformers 5


def architecture(config: Config) -> Architecture:
    return uniform(config, AttentionKind(partial_rope(config)), context_length(config))


def embed(model: Module, step: Step) -> Tensor:
    return model.gpt_neox.embed_in(step.tokens)


def layer(self: Module, hidden: Tensor, step: Step, pair: Pair) -> Tensor:
    attended = self.attention(self.input_layernorm(hidden), step, pair)
    if self.use_parallel_residual:
        return hidden + self.sum_ranks(attended + self.mlp(self.post_attention_layernorm(hidden)))
    hidden = hidden + self.sum_ranks(attended)
    return hidden + self.sum_ranks(self.mlp(self.post_attention_layernorm(hidden)))


def attention(self: Module, hidden: Tensor, step: Step, pair: Pair) -> Tensor:
    return self.dense(attend(self, *split_qkv(self, self.query_key_value(hidden)), step, pair))


def mlp(self: Module, hidden: Tensor) -> Tensor:
    return self.dense_4h_to_h(self.act(self.dense_h_to_4h(hidden)))


def splits(attention_path: str) -> dict[str, Split]:
    return {
        f"{attention_path}.query_key_value": by_kv_head(),
        f"{attention_path}.dense": by_input(QUERY),
        "mlp.dense_h_to_4h": by_output(WIDTH),
        "mlp.dense_4h_to_h": by_input(WIDTH),
    }


FAMILY = Family(
    architecture=architecture,
    embed=embed,
    layers="gpt_neox.layers",
    attention="attention",
    final_norm="gpt_neox.final_layer_norm",
    forwards={"": layer, "attention": attention, "mlp": mlp},
    splits=splits("attention"),
    stored_names=lambda name: list(HEAD_NAMES) if name in HEAD_NAMES else [name],
    variants={
        "parallel": {"rotary_pct": 0.5, "rotary_emb_base": 500},
        "serial": {"use_parallel_residual": False, "rotary_pct": 1.0},
    },
)
