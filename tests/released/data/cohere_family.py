from dataclasses import replace

from optimum_gen.config_fields import read_rope
from optimum_gen.family import AttentionKind, require
from optimum_gen.models import llama


def architecture(config):
    require(config, use_qk_norm=False)
    kind = AttentionKind(rope=read_rope(config, interleaved=True))
    return replace(llama.architecture(config, kind=kind), logit_scale=config.logit_scale)


def layer(self, hidden, step, pair):
    normed = self.input_layernorm(hidden)
    return hidden + self.sum_ranks(self.self_attn(normed, step, pair) + self.mlp(normed))


FAMILY = replace(
    llama.FAMILY,
    architecture=architecture,
    forwards={**llama.FAMILY.forwards, "": layer},
    variants={"default": {"logit_scale": 0.5}},
)
