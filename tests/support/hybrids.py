"""Tiny hybrids whose states last, so that a mistake far back in a text still shows in its logits."""

import torch

from optimum_gen.diagnostics.tiny import tiny_model

HYBRIDS = ("granitemoehybrid", "qwen3_5_text")  # one for each kind of recurrence


def long_memory(model_type, **overrides):
    model = tiny_model(model_type, **overrides)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.copy_(torch.linspace(-5, 2, len(parameter)))
    return model
