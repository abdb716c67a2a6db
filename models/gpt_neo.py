"""GPT-Neo: GPT-2 with separate projections, unscaled scores, and a window in every other layer."""

from dataclasses import replace

from torch import Tensor

from optimum_gen.cache.pool import Pair
from optimum_gen.layers.step import Step
from optimum_gen.model.config_fields import Config
from optimum_gen.model.family import Architecture, AttentionKind, Module, uniform
from optimum_gen.parallel.plan import QUERY, WIDTH, by_input, by_output

from . import gpt2, gptj, llama


def architecture(config: Config) -> Architecture:
    windows = [config.window_size if kind == "local" else None for kind in config.attention_layers]
    layers = [AttentionKind(window=window, scale=1.0) for window in windows[: config.num_layers]]
    return replace(uniform(config, AttentionKind(), config.max_position_embeddings), layers=layers)


def outer_attention(self: Module, hidden: Tensor, step: Step, pair: Pair) -> Tensor:
    return self.attention(hidden, step, pair)


FAMILY = replace(
    gpt2.FAMILY,
    architecture=architecture,
    attention="attn.attention",
    forwards={**gpt2.FAMILY.forwards, "attn": outer_attention, "attn.attention": gptj.attention},
    splits={
        **llama.qkv_splits("attn.attention"),
        "attn.attention.out_proj": by_input(QUERY),
        "mlp.c_fc": by_output(WIDTH),
        "mlp.c_proj": by_input(WIDTH),
    },
    variants={"windowed": {"num_layers": 2, "attention_types": [[["global", "local"], 1]], "window_size": 6}},
)
