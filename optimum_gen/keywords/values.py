"""Reads the settings that are more than a number: schemas, grammars, biases and lists. Each has a limit."""

import argparse
import functools
import itertools
import json
import numbers
import os
from collections.abc import Iterable, Mapping
from typing import Any

from optimum_gen.errors import InputError, first_line, require_integer
from optimum_gen.files.text import read_text

MAX_CONSTRAINT, MAX_NESTING, MAX_NAME = 1_000_000, 64, 256  # in characters, levels and characters
MAX_ENTRIES, MAX_CHOICES, MAX_BIAS = 1024, 10_000, 100


def file_or_text(given: str) -> str:
    """For a flag."""
    if not os.path.exists(given):
        return given
    try:
        return read_text(given, most=MAX_CONSTRAINT + 1)
    except InputError as error:  # argparse would drop its message
        raise argparse.ArgumentTypeError(str(error)) from error


def text(name: str, value: Any, most: int = MAX_CONSTRAINT) -> str:
    if not isinstance(value, str) or not value:
        raise InputError(f"{name} must be a text that is not empty; got {value!r:.60}.")
    if len(value) > most:
        raise InputError(f"{name} is too long: the limit is {most:,} characters.")
    try:
        value.encode()
    except UnicodeError as error:
        raise InputError(f"{name} holds half of a surrogate pair, which is no character.") from error
    return value


def texts(name: str, value: Any, most: int) -> tuple[str, ...]:
    found = _entries(name, [value] if isinstance(value, str) else value, most)
    if not all(map(isinstance, found, itertools.repeat(str))) or not all(found):  # no loop: each copy is checked
        raise InputError(f"{name} must be texts that are not empty.")
    text(name, "".join(found) or " ")
    return found


def token_ids(name: str, value: Any) -> tuple[int, ...]:
    found = _entries(name, value, MAX_ENTRIES)
    for token in found:
        require_integer(f"Each token id in {name}", token, 0, 2**31)
    return tuple(map(int, found))


def biases(value: Any) -> dict[int, float]:
    """JSON spells ids as texts."""
    value = _parse("logit_bias", text("logit_bias", value)) if isinstance(value, str) else value
    if not isinstance(value, Mapping):
        raise InputError(f"logit_bias must map token ids to numbers; got {value!r:.60}.")
    keys = _entries("logit_bias", value.keys(), MAX_ENTRIES)
    ids = token_ids("logit_bias", [int(k) if isinstance(k, str) and k.isdecimal() and len(k) < 20 else k for k in keys])
    for bias in value.values():
        is_number = isinstance(bias, numbers.Real) and not isinstance(bias, bool)
        if not is_number or not abs(bias) <= MAX_BIAS:
            raise InputError(f"Each bias in logit_bias must be a number from -{MAX_BIAS} to {MAX_BIAS}.")
    return dict(zip(ids, map(float, value.values()), strict=True))


def schema(value: Any) -> str:
    """As JSON text, which cannot change later and can be a cache's key."""
    if isinstance(value, Mapping):
        try:
            value = json.dumps(dict(value), ensure_ascii=False, allow_nan=False, separators=(",", ":"))
        except RecursionError as error:
            raise _too_deep("json_schema") from error
        except (TypeError, ValueError) as error:
            raise InputError(f"json_schema is not JSON: {first_line(error)}") from error
    if not isinstance(value, str):
        raise InputError(f"json_schema must be a dict or JSON text; got {value!r:.60}.")
    return _checked_schema(text("json_schema", value))


@functools.lru_cache(maxsize=16)  # a job's prompts share theirs
def _checked_schema(source: str) -> str:
    level = [_parse("json_schema", source)]
    if not isinstance(level[0], dict):
        raise InputError(f"json_schema must be a JSON object; got {source!r:.60}.")
    for _ in range(MAX_NESTING):
        inner = (each for outer in level for each in (outer.values() if isinstance(outer, dict) else outer))
        level = [each for each in inner if isinstance(each, dict | list)]
    if level:
        raise _too_deep("json_schema")
    return source


def _parse(name: str, source: str) -> Any:
    try:
        return json.loads(source)
    except RecursionError as error:
        raise _too_deep(name) from error
    except ValueError as error:
        raise InputError(f"{name} is not JSON ({first_line(error)}); got {source!r:.60}.") from error


def _too_deep(name: str) -> InputError:
    return InputError(f"{name} is nested too deeply: the limit is {MAX_NESTING} levels of objects and lists.")


def _entries(name: str, value: Any, most: int) -> tuple[Any, ...]:
    if not isinstance(value, Iterable) or isinstance(value, str | bytes | Mapping):
        raise InputError(f"{name} must be a list; got {value!r:.60}.")
    if len(found := tuple(itertools.islice(value, most + 1))) > most:
        raise InputError(f"{name} has too many entries: the limit is {most:,}.")
    return found
