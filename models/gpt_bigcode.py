"""StarCoder and SantaCoder: GPT-2, usually with one KV head."""

from dataclasses import replace

from optimum_gen.model.config_fields import (
    Config,
)
from optimum_gen.model.family import Architecture, AttentionKind, require, uniform
from optimum_gen.parallel.plan import by_kv_head

from . import gpt2


def architecture(config: Config) -> Architecture:
    require(config, add_cross_attention=False)
    kind = AttentionKind(scale=None if config.scale_attn_weights else 1.0)
    return uniform(config, kind, config.n_positions, kv_heads=1 if config.multi_query else None)


FAMILY = replace(
    gpt2.FAMILY,
    architecture=architecture,
    splits={**gpt2.FAMILY.splits, "attn.c_attn": by_kv_head()},
    variants={"multi_query": {"n_inner": 100}, "multi_head": {"multi_query": False}},
)
