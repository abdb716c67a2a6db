"""BLOOM: ALiBi, and a norm on the embeddings."""

from dataclasses import replace

from torch import Tensor
from torch.nn import functional as F

from optimum_gen.cache.pool import Pair
from optimum_gen.layers.alibi import Alibi
from optimum_gen.layers.step import Step
from optimum_gen.model.config_fields import (
    Config,
)
from optimum_gen.model.family import Architecture, AttentionKind, Module, require, uniform

from . import falcon

CONTEXT_LENGTH = 65536  # ALiBi sets no limit, and the config names none


def architecture(config: Config) -> Architecture:
    if config.pretraining_tp > 1:
        require(config, slow_but_exact=False)  # transformers would drop two biases a layer
    return uniform(config, AttentionKind(alibi=Alibi()), CONTEXT_LENGTH)


def embed(model: Module, step: Step) -> Tensor:
    return model.transformer.word_embeddings_layernorm(model.transformer.word_embeddings(step.tokens))


def layer(self: Module, hidden: Tensor, step: Step, pair: Pair) -> Tensor:
    from_normed = self.apply_residual_connection_post_layernorm
    normed = self.input_layernorm(hidden)
    hidden = (normed if from_normed else hidden) + self.sum_ranks(self.self_attention(normed, step, pair))
    normed = self.post_attention_layernorm(hidden)
    return (normed if from_normed else hidden) + self.sum_ranks(self.mlp(normed))


def mlp(self: Module, hidden: Tensor) -> Tensor:
    return self.dense_4h_to_h(F.gelu(self.dense_h_to_4h(hidden), approximate="tanh"))


FAMILY = replace(
    falcon.FAMILY,
    architecture=architecture,
    plain_elsewhere=("head",),
    embed=embed,
    forwards={**falcon.FAMILY.forwards, "": layer, "mlp": mlp},
    variants={
        "default": {},
        "normed_residual": {
            "apply_residual_connection_post_layernorm": True,
            "hidden_size": 48,
            "num_attention_heads": 6,
        },
    },
)
