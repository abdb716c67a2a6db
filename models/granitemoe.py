"""Granite MoE: Granite with Mixtral's experts, stored as stacks."""

from dataclasses import replace

from torch import Tensor

from optimum_gen.cache.pool import Pair
from optimum_gen.layers.step import Step
from optimum_gen.model.config_fields import (
    Config,
)
from optimum_gen.model.family import Architecture, Module

from . import granite, llama, mixtral

# Other names of the block's weights: in the released checkpoints, and in transformers 5.
OTHER_NAMES = (
    (".experts.gate_up_proj", ".input_linear.weight"),
    (".experts.down_proj", ".output_linear.weight"),
    (".gate.weight", ".router.layer.weight"),
    (".gate.weight", ".router.weight"),
)


def architecture(config: Config) -> Architecture:
    return replace(granite.architecture(config), mixture=mixtral.mixture(config))


def layer(self: Module, hidden: Tensor, step: Step, pair: Pair) -> Tensor:
    hidden = granite.add_block(self, hidden, self.self_attn(self.input_layernorm(hidden), step, pair))
    return granite.add_block(self, hidden, self.block_sparse_moe(self.post_attention_layernorm(hidden), step))


def stored_names(name: str) -> list[str]:
    return [name, *(name.replace(ours, theirs) for ours, theirs in OTHER_NAMES if name.endswith(ours))]


FAMILY = replace(
    mixtral.FAMILY,
    architecture=architecture,
    plain_elsewhere=("experts",),
    embed=granite.embed,
    forwards={"": layer, "self_attn": llama.attention},
    stored_names=stored_names,
    variants={"default": {**granite.TINY, "num_local_experts": 5, "num_experts_per_tok": 3}},
)
