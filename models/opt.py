"""OPT: learned positions. The 350m model has its norms after each block, and narrower embeddings."""

from torch import Tensor

from optimum_gen.cache.pool import Pair
from optimum_gen.layers.step import Step
from optimum_gen.model.config_fields import Config
from optimum_gen.model.family import Architecture, AttentionKind, Family, Module, uniform
from optimum_gen.parallel.plan import QUERY, WIDTH, by_input, by_output

from . import gptj, llama, phi

POSITION_OFFSET = 2  # the first rows of the position table are unused


def architecture(config: Config) -> Architecture:
    return uniform(config, AttentionKind(), config.max_position_embeddings)


def embed(model: Module, step: Step) -> Tensor:
    decoder = model.model.decoder
    hidden = decoder.embed_tokens(step.tokens)
    if decoder.project_in is not None:
        hidden = decoder.project_in(hidden)
    return hidden + decoder.embed_positions(step.positions + POSITION_OFFSET)


def pre_norm_layer(self: Module, hidden: Tensor, step: Step, pair: Pair) -> Tensor:
    hidden = hidden + self.sum_ranks(self.self_attn(self.self_attn_layer_norm(hidden), step, pair))
    return hidden + self.sum_ranks(phi.mlp(self, self.final_layer_norm(hidden)))


def layer(self: Module, hidden: Tensor, step: Step, pair: Pair) -> Tensor:
    if self.do_layer_norm_before:
        return pre_norm_layer(self, hidden, step, pair)
    hidden = self.self_attn_layer_norm(hidden + self.sum_ranks(self.self_attn(hidden, step, pair)))
    return self.final_layer_norm(hidden + self.sum_ranks(phi.mlp(self, hidden)))


def finish(model: Module, hidden: Tensor) -> Tensor:
    decoder = model.model.decoder
    if decoder.final_layer_norm is not None:
        hidden = decoder.final_layer_norm(hidden)
    return hidden if decoder.project_out is None else decoder.project_out(hidden)


FAMILY = Family(
    architecture=architecture,
    plain_elsewhere=("head",),
    embed=embed,
    layers="model.decoder.layers",
    attention="self_attn",
    final_norm=finish,
    forwards={"": layer, "self_attn": gptj.attention},
    splits={
        **llama.qkv_splits("self_attn"),
        "self_attn.out_proj": by_input(QUERY),
        "fc1": by_output(WIDTH),
        "fc2": by_input(WIDTH),
    },
    variants={
        "default": {"ffn_dim": 100},
        "projected_post_norm": {"ffn_dim": 100, "word_embed_proj_dim": 40, "do_layer_norm_before": False},
    },
)
