"""The settings of a checkpoint's generation config, and their forms. A test fails if transformers adds one.

inputs/defaults.py applies them to a request, or refuses it.
"""

from collections.abc import Callable, Mapping
from typing import Any

from optimum_gen.errors import InputError
from optimum_gen.params import FALLBACKS

# Each setting comes with the value that asks for nothing, which transformers 4 writes into every config.
APPLIED: dict[str, Any] = {
    **FALLBACKS,
    **dict.fromkeys(("max_new_tokens", "bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "stop_strings")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "sequence_bias")),
    "min_length": 0,
    "max_length": 20,
}
UNSUPPORTED: dict[str, Any] = {
    **dict.fromkeys(("renormalize_logits", "token_healing"), False),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "penalty_alpha", "diversity_penalty"), 0),
    **dict.fromkeys(("num_beam_groups", "num_return_sequences", "guidance_scale", "typical_p"), 1),
    **dict.fromkeys(("exponential_decay_length_penalty", "max_time", "top_h", "watermarking_config")),
    **dict.fromkeys(("constraints", "force_words_ids", "dola_layers")),
    "encoder_no_repeat_ngram_size": 0,  # without an encoder, both act on the prompt
    "encoder_repetition_penalty": 1,
}
SETTINGS = APPLIED | UNSUPPORTED
FOR_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff", "top_h")
FOR_BEAMS = ("length_penalty", "early_stopping", "num_beam_groups", "diversity_penalty", "renormalize_logits")


def stated_settings(generation_config: Any) -> dict[str, Any]:
    """The settings that a generation config gives a value."""
    # Not at the top: it imports torch, and this file is imported before Gaudi's mode is chosen.
    from optimum_gen.model.config_fields import IS_TRANSFORMERS_4

    stated = {}
    for name in SETTINGS:
        value = getattr(generation_config, name, None)
        # A neutral value of these still overrides a server's own default. transformers 4 cannot tell it from none.
        neutral_counts = name in FALLBACKS and not IS_TRANSFORMERS_4
        if _asks_something(name, value) or (neutral_counts and value is not None):
            stated[name] = value
    return stated


def settings_in_config(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The settings among the fields of a model's config, where older checkpoints keep them."""
    return {
        name: value
        for level in (fields.get("text_config") or {}, fields)
        for name, value in level.items()
        if name in SETTINGS and _asks_something(name, value)
    }


def disputed_settings(config_fields: Mapping[str, Any], generation_config: Any) -> dict[str, Any]:
    """The settings of a model's config that transformers 4 applies and transformers 5 does not.

    Both let the generation config decide, but 4 makes one that was derived from the model's config anew.
    """
    if not getattr(generation_config, "_from_model_config", False):
        return {}
    settings = settings_in_config(config_fields)
    return {name: value for name, value in settings.items() if value != getattr(generation_config, name, None)}


def bias_entries(sequence_bias: Any) -> list[Any]:
    """Pairs of a run of tokens and its bias. A file lists them, and Python code may give a mapping."""
    return list(sequence_bias.items() if isinstance(sequence_bias, Mapping) else sequence_bias)


def check_forms(settings: Mapping[str, Any], origin: str = "generation config") -> None:
    """Of the settings that are computed with. The others are checked as `SamplingParams`, by a call that uses them."""
    ids = ("a list of token ids", _are_ids)
    id_or_ids = ("a token id or a list of them", lambda value: _are_ids(value) or _are_ids([value]))
    count = ("a whole number", lambda value: type(value) is int)
    forms: dict[str, tuple[str, Callable[[Any], bool]]] = {
        **dict.fromkeys(("eos_token_id", "forced_bos_token_id", "forced_eos_token_id"), id_or_ids),
        **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens"), ids),
        **dict.fromkeys(("max_new_tokens", "min_new_tokens", "max_length", "min_length", "num_beams"), count),
        "num_return_sequences": count,
        "bad_words_ids": ("a list of lists of token ids", _are_runs),
        "early_stopping": ("true, false or 'never'", lambda value: value in (True, False, "never")),
        "stop_strings": ("a text or a list of them", _are_texts),
        "sequence_bias": ("a list of pairs of token ids and a number", _are_biases),
    }
    for name, (form, fits) in forms.items():
        if (value := settings.get(name)) is not None and not fits(value):
            raise InputError(f"{name} in the model's {origin} must be {form}; got {value!r:.60}.")


def _asks_something(name: str, value: Any) -> bool:
    return value not in (None, [], SETTINGS[name])


def _are_ids(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(type(each) is int and abs(each) < 2**63 for each in value)


def _are_runs(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(_are_ids(run) and run for run in value)


def _are_texts(value: Any) -> bool:
    texts = value if isinstance(value, list | tuple) else [value]
    return all(isinstance(text, str) and text for text in texts)


def _are_biases(value: Any) -> bool:
    if not isinstance(value, list | tuple | Mapping):
        return False
    return all(
        isinstance(pair, list | tuple) and len(pair) == 2 and _are_runs(pair[:1]) and type(pair[1]) in (int, float)
        for pair in bias_entries(value)
    )
