"""transformers' default configs, which have the sizes of real models."""

from transformers import AutoConfig

LEFT_UNSET = {"deepseek_v2": {"num_experts_per_tok": 6}}  # transformers cannot run without them either


def default_config(model_type):
    return AutoConfig.for_model(model_type, **LEFT_UNSET.get(model_type, {}))
