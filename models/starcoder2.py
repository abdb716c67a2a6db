"""StarCoder2: Mistral's attention, with biases, LayerNorm and an MLP without a gate."""

from dataclasses import replace

from torch import Tensor

from optimum_gen.model.family import Module
from optimum_gen.parallel.plan import WIDTH, by_input, by_output

from . import llama, mistral


def mlp(self: Module, hidden: Tensor) -> Tensor:
    return self.c_proj(self.act(self.c_fc(hidden)))


FAMILY = replace(
    mistral.FAMILY,
    forwards={**llama.FAMILY.forwards, "mlp": mlp},
    splits={**llama.ATTENTION_SPLITS, "mlp.c_fc": by_output(WIDTH), "mlp.c_proj": by_input(WIDTH)},
)
