"""Which of a record's fields are settings, under our names or the server's, and what their values mean."""

import json
import re
from collections.abc import Mapping
from typing import Any

from optimum_gen.errors import InputError
from optimum_gen.keywords.declaring import BOOLEANS, declared
from optimum_gen.params import CONSTRAINTS, SamplingParams

# A field of any other name may be meant as data, so reading it as a setting is announced, and can be turned off.
USUAL_SETTINGS = {
    *("max_new_tokens", "min_new_tokens", "do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty"),
    *("seed", "end_strings", "include_end_string", "ignore_eos", "logprobs", "top_logprobs", "num_return_sequences"),
    *("num_beams", "length_penalty", "early_stopping", "no_repeat_ngram_size", "bad_words"),
}
SERVER_NAMES = {
    "max_tokens": "max_new_tokens",
    "max_completion_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
    "stop": "end_strings",
    "include_stop_str_in_output": "include_end_string",
}
CHAT_OPTIONS = (
    *("tools", "tool_choice", "parallel_tool_calls", "response_format", "chat_template_kwargs", "reasoning_effort"),
    *("add_generation_prompt", "continue_final_message"),
)
# Datasets use these names for their own ends. The constraints among them are taken from `structured_outputs`.
DATA_NAMES = ("choices", "regex", "grammar", "is_chat", "priority")
STRUCTURED = {"json": "json_schema", "regex": "regex", "choice": "choices", "grammar": "grammar"}
ADAPTER_NAMES = ("model", "adapter")
SETTING_NAMES = {*declared(SamplingParams), *SERVER_NAMES, *CHAT_OPTIONS, *ADAPTER_NAMES, "structured_outputs"}

Models = Mapping[str, str | None]  # each name that a record may ask for, and its adapter


def is_setting(name: str, models: Models) -> bool:
    """`models` is empty in a job without adapters."""
    return name in SETTING_NAMES and name not in DATA_NAMES and (bool(models) or name not in ADAPTER_NAMES)


def read_settings(given: Mapping[str, Any], models: Models) -> tuple[dict[str, Any], dict[str, Any]]:
    """Keywords of `SamplingParams`, and those of the chat."""
    settings, sources = dict[str, Any](), dict[str, str]()
    for name in given:
        if name not in CHAT_OPTIONS:
            own, value = _setting(name, given[name], models)
            if settings.setdefault(own, value) != value and own in sources:
                raise InputError(f"its {sources[own]} and its {name} differ. Give one of them")
            sources[own] = name
    SamplingParams(**settings)
    return settings, {name: _chat_option(given[name]) for name in given if name in CHAT_OPTIONS}


def without_constraint(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A record's own constraint replaces that of a flag."""
    return dict.fromkeys(CONSTRAINTS) if settings.keys() & {*CONSTRAINTS, "response_format"} else {}


def from_cell(text: str, openers: str = "[") -> Any:
    """The list or object that a cell spells in JSON, or else the cell."""
    try:
        return json.loads(text) if text.lstrip().startswith(tuple(openers)) else text
    except (ValueError, RecursionError):
        return text


def _chat_option(value: Any) -> Any:
    return BOOLEANS.get(value.strip().lower(), from_cell(value, "[{")) if isinstance(value, str) else value


def _setting(name: str, value: Any, models: Models) -> tuple[str, Any]:
    if name in ADAPTER_NAMES:
        if not isinstance(value, str) or value not in models:
            raise InputError(f"its {name} {value!r:.60} is none of {', '.join(models)}")
        return "adapter", models[value]
    if name == "structured_outputs":
        asked = _chat_option(value)
        if not isinstance(asked, dict) or len(asked) != 1 or not asked.keys() <= STRUCTURED.keys():
            raise InputError(f"its {name} must be an object with one of the keys {', '.join(STRUCTURED)}")
        [(key, value)] = asked.items()
        return STRUCTURED[key], value
    name = SERVER_NAMES.get(name, name)
    return name, _typed(name, value)


def _typed(name: str, value: Any) -> Any:
    """Tables hold only text, and spreadsheets write 20 as 20.0. `SamplingParams` refuses what stays wrong."""
    option = declared(SamplingParams)[name]
    types = option.types
    if bool in types:
        switch = BOOLEANS.get(str(value).strip().lower())
        if switch is None and len(types) == 1:
            raise InputError(f"{name} must be true or false; got {value!r:.40}")
        return value if switch is None else switch
    if int not in types and float not in types:
        return from_cell(value) if isinstance(value, str) and option.type != str | None else value
    if isinstance(value, str):
        text = value.strip()
        if re.fullmatch(r"[+-]?\d{1,30}", text):
            return int(text)
        if float not in types and re.fullmatch(r"\d+[.,]\d{3}", text):
            raise InputError(f"{name} is {text}, which has two readings. Write it without a separator")
        if re.fullmatch(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?", text):
            value = float(text.replace(",", "."))
    return int(value) if isinstance(value, float) and value.is_integer() else value
