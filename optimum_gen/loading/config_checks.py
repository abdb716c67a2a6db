"""Whether a config can run, and what transformers would take from it, or drop, without a word."""

import logging
import math
from pathlib import Path
from typing import Any

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_MASKED_LM_MAPPING_NAMES

from optimum_gen.errors import InputError, require_integer
from optimum_gen.model.config_fields import IS_TRANSFORMERS_4, TRAINED_LENGTH, Config, context_length, rope_parameters
from optimum_gen.model.encoder import ENCODER_TYPES
from optimum_gen.model.family import Architecture

logger = logging.getLogger(__name__)

# Fields of config.json that count something, in their several spellings.
SIZES = (
    *("vocab_size", "hidden_size", "intermediate_size", "head_dim", "max_position_embeddings"),
    *("num_hidden_layers", "num_attention_heads", "num_key_value_heads", "num_kv_heads"),
    *("n_embd", "n_inner", "n_positions", "n_layer", "n_head", "d_model", "max_seq_len", "n_layers", "n_heads"),
)
ZERO_IF_UNUSED = ("sliding_window", "num_experts_per_tok")
POSITIVE_NUMBERS = ("rope_theta", "rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon", "norm_epsilon")
# transformers 4's fields at the top level, and the keys of 5's rope_parameters that they became.
ROPE_FIELDS = {
    "rope_theta": "rope_theta",
    "rotary_emb_base": "rope_theta",
    "partial_rotary_factor": "partial_rotary_factor",
    "rotary_pct": "partial_rotary_factor",
}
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
    cure = " Loaded by its name, it can embed or rerank." if model_type in ENCODER_TYPES else ""
    raise InputError(f"Only causal language models can generate here, and this {model_type} model is {kind}.{cure}")


def plain_architecture(config: Config) -> Architecture:
    """Of a model without a family. Heads and layers are the business of its own code, so only the length is known."""
    lengths = [getattr(config, name, None) for name in ("max_position_embeddings", *LENGTH_FIELDS)]
    length = next((each for each in lengths if isinstance(each, int) and each > 0), UNBOUNDED_CONTEXT)
    if length == lengths[0]:
        length = context_length(config)  # which RoPE may stretch
    return Architecture(heads=1, kv_heads=1, head_dim=1, context_length=length, layers=[])


def check_numbers(fields: dict[str, Any], path: Path) -> None:
    """transformers takes most nonsense without a word, or fails later in a way that does not name the field."""
    fields = fields | (fields.get("rope_parameters") or {})
    for name in (*SIZES, *ZERO_IF_UNUSED):
        if fields.get(name) is not None:
            require_integer(f"{name} in {path}", fields[name], least=0 if name in ZERO_IF_UNUSED else 1)
    for name in POSITIVE_NUMBERS:
        value = fields.get(name)
        if value is not None and not (isinstance(value, int | float) and 0 < value < math.inf):
            raise InputError(f"{name} in {path} must be a number above 0; got {value!r}.")


def check_rope(fields: dict[str, Any], config: Config, path: Path) -> None:
    """Where `fields` spell a RoPE setting in two ways that disagree, `config` has kept only one."""
    fields, config = fields.get("text_config") or fields, config.get_text_config()
    used, newer = rope_parameters(config), fields.get("rope_parameters") or {}
    if "full_attention" in used:
        used, newer = used["full_attention"] or {}, newer.get("full_attention") or {}
    elif any(isinstance(value, dict) for value in used.values()):
        return  # nested in a way of the model's own
    used = {key: getattr(config, key) for key in ROPE_FIELDS.values() if hasattr(config, key)} | used
    stated = [(name, key, fields.get(name)) for name, key in ROPE_FIELDS.items()]
    stated += [(f"rope_parameters.{key}", key, value) for key, value in newer.items() if key != "type"]
    for name, key, value in stated:
        if value is None or value == used.get(key, value if name in ROPE_FIELDS else None):
            continue
        is_lost = used.get(key) not in [other for _, same, other in stated if same == key]
        scaling = fields.get("rope_scaling")
        if newer and scaling and key in ROPE_FIELDS and key not in scaling and is_lost:
            raise InputError(
                f"{path} has both rope_scaling and rope_parameters, so transformers would drop {name}={value!r}. "
                "Move the fields of rope_scaling into rope_parameters."
            )
        if value != "default":
            logger.warning("%s sets %s=%r, which is not applied: it is read as %r.", path, name, value, used.get(key))
    if IS_TRANSFORMERS_4 and not newer and used.get("rope_type") == "yarn" and used.get(TRAINED_LENGTH):
        derived = config.max_position_embeddings / used[TRAINED_LENGTH]
        if not math.isclose(derived, used.get("factor") or derived):
            raise InputError(
                f"transformers 4 would replace YaRN's factor in {path} by max_position_embeddings / {TRAINED_LENGTH}, "
                f"which is {derived:g}. Set max_position_embeddings to match the factor, or install transformers 5."
            )
