"""A JSON schema as llguidance must get it, so that it lets nothing invalid through."""

import decimal
from typing import Any

from optimum_gen.errors import InputError
from optimum_gen.text.patterns import PatternRewriter

Schema = dict[str, Any]

EXACT = 2**53  # llguidance holds numbers as floats
DIGITS = decimal.Context(prec=15, rounding=decimal.ROUND_DOWN)  # so many survive a float
MAX_OPTIONAL = 1_000  # properties of one object. The parser weighs all that may come next, at every key
NAMED = ("properties", "patternProperties", "$defs", "definitions")  # their keys are no keywords
DATA = ("const", "enum", "default", "examples")
# They bound whitespace, and override a schema's own wish to be enforced only in part.
OPTIONS = {
    "whitespace_flexible": True,
    "whitespace_pattern": r"[\x20\x0A\x09]{1,20}",
    "item_separator": ",",
    "key_separator": ":",
    "lenient": False,
    "coerce_one_of": False,
    "json_allow_general_unicode_escapes": True,
}

# llguidance's formats allow the year 0, a 29 February in any year, and a leap second in any minute.
_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_FOURTH = "(?:0[48]|[2468][048]|[13579][26])"
_DAY = "(?:(?:0[13-9]|1[0-2])-[0-9]{2}|02-(?:[01][0-9]|2[0-8]))"
_DATE = f"(?:{_YEAR}-{_DAY}|(?:[0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29)"
_TIME = "[0-9]{2}:[0-9]{2}:[0-5][0-9][.0-9zZ:+-]+"
FORMAT_PATTERNS = {"date": f"^{_DATE}$", "time": f"^{_TIME}$", "date-time": f"^{_DATE}[tT]{_TIME}$"}


def enforceable(schema: Schema, patterns: PatternRewriter | None = None) -> Schema:
    """Raises InputError for what llguidance would accept, but not enforce."""
    return _mended(schema, patterns or PatternRewriter()) | {"x-guidance": OPTIONS}


def _mended(schema: Any, patterns: PatternRewriter) -> Any:
    if isinstance(schema, list):
        return [_mended(each, patterns) for each in schema]
    if not isinstance(schema, dict):
        return schema
    mended = dict(schema)
    for key, value in schema.items():
        if key in NAMED and isinstance(value, dict):
            mended[key] = {name: _mended(each, patterns) for name, each in value.items()}
        elif key not in DATA:
            mended[key] = _mended(value, patterns)
        elif key in ("const", "enum") and _is_inexact(value):
            raise InputError(f"a whole number in {key} is beyond 2^53, and would be rounded. Use a string.")
    _mend_bounds(mended)
    _mend_string(mended, patterns)
    _mend_object(mended, patterns)
    return mended


def _mend_bounds(schema: Schema) -> None:
    lows, highs = _numbers(schema, "minimum", "exclusiveMinimum"), _numbers(schema, "maximum", "exclusiveMaximum")
    low, high = max([-EXACT, *lows.values()]), min([EXACT, *highs.values()])
    if low > EXACT or high < -EXACT:
        raise InputError("minimum or maximum leaves only numbers beyond 2^53, which would be rounded.")
    for key, bound in (lows | highs).items():
        if abs(bound) > EXACT:
            schema[key] = float(DIGITS.create_decimal(bound).next_toward(0, DIGITS))  # into the range
    if 0 < high - low < 1:  # in so short a range, llguidance lets in a whole number that is excluded
        margin = float(f"{(high - low) / 1000:.0e}")
        if low == schema.get("exclusiveMinimum") == int(low):
            schema["minimum"] = low + margin
        if high == schema.get("exclusiveMaximum") == int(high):
            schema["maximum"] = high - margin


def _mend_string(schema: Schema, patterns: PatternRewriter) -> None:
    if isinstance(schema.get("pattern"), str):
        schema["pattern"] = patterns.for_value(schema["pattern"])
    name, others = schema.get("format"), schema.get("allOf", [])
    if isinstance(name, str) and name in FORMAT_PATTERNS and isinstance(others, list):
        if "pattern" in schema:
            schema["allOf"] = [*others, {"pattern": FORMAT_PATTERNS[name]}]
        else:
            schema["pattern"] = FORMAT_PATTERNS[name]


def _mend_object(schema: Schema, patterns: PatternRewriter) -> None:
    required = {name for name in _of_type(schema, "required", list) if isinstance(name, str)}
    names = _of_type(schema, "properties", dict).keys() | required
    is_closed = schema.get("additionalProperties") is False
    if len(names - required) > MAX_OPTIONAL:
        raise InputError(f"an object has {len(names - required):,} optional properties; the limit is {MAX_OPTIONAL:,}.")
    if any("\x7f" in name or "\x00" in name for name in names if isinstance(name, str)):
        raise InputError("the name of a property holds the control character NUL or DEL. Rename it.")
    if _numbers(schema, "minProperties").get("minProperties", 0) > len(required) + 1:
        raise InputError("minProperties could be met by repeating one key. Name the keys in required.")
    by_pattern = {}
    for pattern, each in _of_type(schema, "patternProperties", dict).items():
        exact = patterns.for_key(pattern)
        if exact != pattern and not is_closed:  # a key with NUL would then count as an additional one
            raise InputError(f"patternProperties with {pattern!r:.60} needs additionalProperties to be false.")
        by_pattern[exact] = each
    if by_pattern:
        schema["patternProperties"] = by_pattern


def _of_type(schema: Schema, key: str, kind: type) -> Any:
    """The keyword's value, or an empty one. llguidance refuses a value of another type."""
    return schema[key] if isinstance(schema.get(key), kind) else kind()


def _numbers(schema: Schema, *keys: str) -> dict[str, float]:
    return {key: schema[key] for key in keys if type(schema.get(key)) in (int, float)}


def _is_inexact(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_is_inexact, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int) and abs(value) > EXACT
