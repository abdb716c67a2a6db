"""CodeGen: GPT-J with one fused projection, stored as the four devices that trained it held it."""

from dataclasses import replace

from torch import Tensor

from optimum_gen.cache.pool import Pair
from optimum_gen.errors import InputError
from optimum_gen.layers.attention import attend, split_qkv
from optimum_gen.layers.step import Step
from optimum_gen.model.config_fields import Config
from optimum_gen.model.family import Architecture, Module
from optimum_gen.parallel.plan import OUTPUT_AXIS, Shard, Split

from . import gptj

BLOCKS = 4  # each holds the queries, then the values, then the keys of its heads


def architecture(config: Config) -> Architecture:
    if config.n_head % BLOCKS:
        raise InputError(f"This {config.model_type} config sets n_head={config.n_head}, which {BLOCKS} must divide.")
    return gptj.architecture(config)


def qkv_runs(shard: Shard, _size: int) -> list[range]:
    per_block = shard.heads // BLOCKS
    queries = [head + 2 * per_block * (head // per_block) for head in shard.own_heads]
    heads = [query + part * per_block for part in (0, 2, 1) for query in queries]
    return [range(head * shard.head_dim, (head + 1) * shard.head_dim) for head in heads]


def attention(self: Module, hidden: Tensor, step: Step, pair: Pair) -> Tensor:
    return self.out_proj(attend(self, *split_qkv(self, self.qkv_proj(hidden)), step, pair))


FAMILY = replace(
    gptj.FAMILY,
    architecture=architecture,
    forwards={**gptj.FAMILY.forwards, "attn": attention},
    splits={**gptj.FAMILY.splits, "attn.qkv_proj": Split(OUTPUT_AXIS, qkv_runs)},
)
