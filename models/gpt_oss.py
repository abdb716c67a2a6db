"""gpt-oss: attention sinks, a short window in every other layer, and experts with biases and a clamped activation."""

from dataclasses import replace

from transformers import GptOssConfig

from optimum_gen.layers.experts import Clamp
from optimum_gen.layers.routers import Router
from optimum_gen.model.config_fields import Config, layer_windows
from optimum_gen.model.family import Architecture, require
from optimum_gen.parallel.plan import OUTPUT_AXIS, by_head

from . import llama, mixtral, qwen2_moe


def architecture(config: Config) -> Architecture:
    require(config, hidden_act="silu")  # transformers would ignore another
    mixture = replace(
        mixtral.mixture(config),
        router=Router(biased=True),
        biased=True,
        clamp=Clamp(getattr(config, "swiglu_limit", 7.0), getattr(config, "swiglu_alpha", 1.702)),
        stacks_transposed=True,
        stacks_alternate=True,
    )
    return replace(llama.architecture(config, layer_windows(config)), mixture=mixture)


READS_LIMIT = hasattr(GptOssConfig, "swiglu_limit")  # transformers up to 5.17 at least has it fixed at 7
TINY = {
    "head_dim": 16,
    "num_local_experts": 5,
    "num_experts_per_tok": 2,
    "sliding_window": 6,
    "rope_scaling": {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 8, "truncate": False},
    "swiglu_limit": 2.0 if READS_LIMIT else 7.0,  # low enough to be reached
}

FAMILY = replace(
    llama.FAMILY,
    architecture=architecture,
    plain_elsewhere=("experts",),
    forwards={"": qwen2_moe.layer, "self_attn": llama.attention},
    splits={**llama.ATTENTION_SPLITS, "self_attn.sinks": by_head(OUTPUT_AXIS)},
    stored_names=lambda name: [name.replace(".mlp.gate.", ".mlp.router.")],
    variants={"default": TINY},
)
