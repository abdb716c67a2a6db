"""What becomes of each setting of a checkpoint's generation config. A test fails if transformers adds one."""

import logging
from collections.abc import Mapping
from typing import Any

from optimum_gen.errors import InputError
from optimum_gen.params import FALLBACKS

logger = logging.getLogger(__name__)

APPLIED = ("max_new_tokens", "eos_token_id", "bad_words_ids", "suppress_tokens", *FALLBACKS)
# These change transformers' answer, and are named in a warning unless they have the value that is given here.
NOT_APPLIED: dict[str, Any] = {
    **dict.fromkeys(("do_sample", "remove_invalid_values", "renormalize_logits", "token_healing"), False),
    **dict.fromkeys(("min_length", "epsilon_cutoff", "eta_cutoff", "penalty_alpha", "diversity_penalty"), 0),
    **dict.fromkeys(("num_beams", "num_beam_groups", "num_return_sequences", "guidance_scale", "typical_p"), 1),
    **dict.fromkeys(("begin_suppress_tokens", "forced_bos_token_id", "forced_eos_token_id", "sequence_bias")),
    **dict.fromkeys(("exponential_decay_length_penalty", "max_time", "stop_strings", "top_h", "watermarking_config")),
    **dict.fromkeys(("constraints", "force_words_ids", "dola_layers", "assistant_ensemble_weight")),
    "encoder_no_repeat_ngram_size": 0,  # without an encoder, both act on the prompt
    "encoder_repetition_penalty": 1,
    "max_length": 20,
}
# transformers 4 writes these defaults into every config.
DEFAULTS = NOT_APPLIED | FALLBACKS


def settings_in_config(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The settings among the fields of a model's config, where older checkpoints keep them."""
    return {
        name: value
        for level in (fields.get("text_config") or {}, fields)
        for name, value in level.items()
        if name in (*APPLIED, *NOT_APPLIED) and name != "eos_token_id" and _asks_something(name, value)
    }


def warn_of_overruled(config_fields: Mapping[str, Any], generation_config: Any) -> None:
    """transformers 4 may prefer the model's config to its generation config. transformers 5 never does."""
    for name, value in settings_in_config(config_fields).items():
        if value != getattr(generation_config, name, None):
            logger.warning("The model's config sets %s, which is not applied: its generation config decides.", name)


def warn_of_unapplied(generation_config: Any) -> None:
    for name in NOT_APPLIED:
        if _asks_something(name, getattr(generation_config, name, None)):
            hint = " Decoding is greedy unless you ask for sampling." if name == "do_sample" else ""
            logger.warning("The checkpoint's generation config sets %s, which is not applied.%s", name, hint)


def check_forms(settings: Mapping[str, Any], origin: str = "generation config") -> None:
    """Of the settings that are computed with. The others are checked as `SamplingParams`, by a call that uses them."""
    forms = {
        "eos_token_id": ("a token id or a list of them", lambda value: _are_ids(value) or _are_ids([value])),
        "suppress_tokens": ("a list of token ids", _are_ids),
        "bad_words_ids": ("a list of lists of token ids", _are_runs),
        "early_stopping": ("true, false or 'never'", lambda value: value in (True, False, "never")),
        "max_new_tokens": ("a number", lambda value: type(value) in (int, float)),
        "min_new_tokens": ("a number", lambda value: type(value) in (int, float)),
    }
    for name, (form, fits) in forms.items():
        if (value := settings.get(name)) is not None and not fits(value):
            raise InputError(f"{name} in the model's {origin} must be {form}; got {value!r:.60}.")


def _asks_something(name: str, value: Any) -> bool:
    return value not in (None, [], DEFAULTS.get(name))


def _are_ids(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(type(each) is int and abs(each) < 2**63 for each in value)


def _are_runs(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(_are_ids(run) and run for run in value)
