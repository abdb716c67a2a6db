"""What can be told from the config of a model that has no family."""

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_MASKED_LM_MAPPING_NAMES

from optimum_gen.errors import InputError
from optimum_gen.model.config_fields import Config, context_length
from optimum_gen.model.family import Architecture

LENGTH_FIELDS = ("n_positions", "max_seq_len", "max_sequence_length", "seq_length", "model_max_length")
UNBOUNDED_CONTEXT = 1 << 20  # state-space models name no limit


def require_causal(config: Config) -> None:
    """transformers would put a causal head on an encoder, or on half of an encoder-decoder, and generate nonsense."""
    model_type = config.model_type
    if getattr(config, "is_encoder_decoder", False):
        kind = "an encoder-decoder"
    elif "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or {}):
        return
    elif model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(config, "is_decoder", False):
        kind = "an encoder"
    elif model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        kind = "of another kind"
    else:
        return
    raise InputError(f"Only causal language models can generate here, and this {model_type} model is {kind}.")


def plain_architecture(config: Config) -> Architecture:
    """Only the context length is known. Heads and layers are the business of the model's own code."""
    return Architecture(heads=1, kv_heads=1, head_dim=1, context_length=_context_length(config), layers=[])


def _context_length(config: Config) -> int:
    if _is_length(getattr(config, "max_position_embeddings", None)):
        return context_length(config)
    return next(filter(_is_length, (getattr(config, name, 0) for name in LENGTH_FIELDS)), UNBOUNDED_CONTEXT)


def _is_length(value: object) -> bool:
    return isinstance(value, int) and value > 0
