"""A JSON schema as llguidance must get it, so that it lets nothing invalid through."""

from typing import Any

from optimum_gen.errors import InputError
from optimum_gen.keywords.values import JSON_OPTIONS

EXACT = 2**53  # llguidance holds numbers as floats
NAMED = ("properties", "patternProperties", "$defs", "definitions")  # their keys are no keywords
DATA = ("const", "enum", "default", "examples")


def enforceable(schema: dict[str, Any]) -> dict[str, Any]:
    return _mended(schema) | {"x-guidance": JSON_OPTIONS}


def _mended(schema: Any) -> Any:
    if isinstance(schema, list):
        return list(map(_mended, schema))
    if not isinstance(schema, dict):
        return schema
    mended = dict(schema)
    for key, value in schema.items():
        if key in NAMED and isinstance(value, dict):
            mended[key] = {name: _mended(each) for name, each in value.items()}
        elif key not in DATA:
            mended[key] = _mended(value)
        elif key in ("const", "enum") and _is_inexact(value):
            raise InputError(f"a whole number in {key} is beyond 2^53, and would be rounded. Use a string.")
    lows, highs = _numbers(schema, "minimum", "exclusiveMinimum"), _numbers(schema, "maximum", "exclusiveMaximum")
    low, high = max([-EXACT, *lows]), min([EXACT, *highs])
    if low > EXACT or high < -EXACT:
        raise InputError("minimum or maximum leaves only numbers beyond 2^53, which would be rounded.")
    if 0 < high - low < 1:  # in so short a range, llguidance lets in a whole number that is excluded
        margin = float(f"{(high - low) / 1000:.0e}")
        if low == schema.get("exclusiveMinimum") == int(low):
            mended["minimum"] = low + margin
        if high == schema.get("exclusiveMaximum") == int(high):
            mended["maximum"] = high - margin
    return mended


def _numbers(schema: dict[str, Any], *keys: str) -> list[float]:
    return [schema[key] for key in keys if type(schema.get(key)) in (int, float)]


def _is_inexact(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_is_inexact, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int) and abs(value) > EXACT
