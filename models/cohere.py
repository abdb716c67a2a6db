"""Command R and Aya: attention and MLP side by side, RoPE on neighbouring features, and scaled logits."""

from dataclasses import replace

from torch import Tensor

from optimum_gen.cache.pool import Pair
from optimum_gen.layers.step import Step
from optimum_gen.model.config_fields import Config, read_rope
from optimum_gen.model.family import Architecture, AttentionKind, Module
from optimum_gen.parallel.plan import OUTPUT_AXIS, Split

from . import llama, phi, qwen3


def architecture(config: Config, windows: list[int | None] | None = None) -> Architecture:
    kind = AttentionKind(read_rope(config, interleaved=True))
    return replace(llama.architecture(config, windows, kind), logit_scale=config.logit_scale)


def attention(self: Module, hidden: Tensor, step: Step, pair: Pair) -> Tensor:
    return (qwen3.attention if self.use_qk_norm else llama.attention)(self, hidden, step, pair)


FAMILY = replace(
    llama.FAMILY,
    architecture=architecture,
    forwards={"": phi.layer, "self_attn": attention, "mlp": llama.mlp},
    splits={
        **llama.FAMILY.splits,
        # These norms have a row of weights for each head.
        "self_attn.q_norm": Split(OUTPUT_AXIS, lambda shard, _: [shard.own_heads]),
        "self_attn.k_norm": Split(OUTPUT_AXIS, lambda shard, _: [shard.own_kv_heads]),
    },
    variants={"default": {"logit_scale": 0.5}, "normed_heads": {"logit_scale": 0.8, "use_qk_norm": True}},
)
