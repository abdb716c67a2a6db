"""A JSON schema as llguidance must get it, so that it lets nothing invalid through.

Some valid texts are lost on the way. A run of whitespace has at most 20 characters, a bound beyond 2^53 is rounded into
its range, and a discriminator's tag is always written. llguidance compares numbers as the decimals that they spell, so
one that is a prefix of its upper bound needs a trailing zero: under `"maximum": 0.25`, the model must write 0.20.
"""

import decimal
import itertools
import math
import re
from collections.abc import Callable
from typing import Any

from optimum_gen.errors import InputError
from optimum_gen.text.patterns import PatternRewriter
from optimum_gen.text.schema_view import Schema, SchemaView, properties, resolve

EXACT = 2**53  # llguidance holds numbers as floats
DIGITS = decimal.Context(prec=15, rounding=decimal.ROUND_DOWN)  # so many survive a float
NEAREST_TO_ZERO = 1e-30  # of the numbers beside an excluded 0. Each further digit makes the grammar larger
SHORT_DECIMALS = 6  # a number with more nines before an excluded bound must end in another digit
MAX_OPTIONAL = 1_000  # properties of one object. The parser weighs all that may come next, at every key
MAX_SETS, MAX_SET_VALUES = 32, 400  # arrays with uniqueItems in a schema, and the ways to write each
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

# JSON Schema's own formats. Any other, such as pydantic's "path", only annotates.
ENFORCED_FORMATS = {"date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uri", "uuid"}
UNENFORCED_FORMATS = {"regex", "json-pointer", "relative-json-pointer", "uri-template"}
NARROWER_FORMATS = {"uri-reference": "uri", "iri": "uri", "iri-reference": "uri", "url": "uri"}
NARROWER_FORMATS |= {"idn-email": "email", "idn-hostname": "hostname"}
UUID_VERSION = re.compile("uuid([1-8])")
# Patterns with a look-ahead that pydantic (Decimal) and zod (email) write, and a part of each that needs none.
WITHOUT_LOOK_AHEAD = {
    r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$": r"^[+-]?\d+(\.\d+)?$",
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$": (
        r"^([A-Za-z0-9_'+\-]+\.)*[A-Za-z0-9_'+\-]*[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
    ),
}
LOOKS_AROUND = re.compile(r"\(\?<?[=!]|\\[1-9]")
NOT_ENFORCED = {"uniqueItems", "not", "if", "then", "else", "contains", "minContains", "maxContains", "minProperties"}
NOT_ENFORCED |= {"dependentRequired", "dependentSchemas", "dependencies", "unevaluatedItems", "unevaluatedProperties"}
NOT_ENFORCED |= {"propertyNames", "discriminator"}


def relaxed(schema: Schema) -> Schema:
    """The schema without the usual keywords that cannot be enforced, for a tool that is not strict."""

    def relax(part: Schema) -> None:
        for key in NOT_ENFORCED:
            part.pop(key, None)
        if "oneOf" in part:
            part["anyOf"] = part.pop("oneOf")
        if str(part.get("format")) in UNENFORCED_FORMATS:
            del part["format"]
        if LOOKS_AROUND.search(pattern := str(part.get("pattern"))) and pattern not in WITHOUT_LOOK_AHEAD:
            del part["pattern"]
        if "$ref" in part and resolve(schema, part["$ref"]) is None:
            del part["$ref"]

    return dict(_each_schema(schema, relax))


def standalone(root: Schema, part: Any) -> Schema:
    """A part of the schema `root` as a document of its own, in which its references still hold."""
    if part is root:
        return root
    targets: dict[str, str] = {}  # the names in $defs, by reference
    pending: list[str] = []

    def redirect(schema: Schema) -> None:
        schema.pop("description", None)  # so that equal parts share a rule
        if resolve(root, reference := schema.get("$ref")) is not None:
            if reference not in targets:
                targets[str(reference)] = f"part_{len(targets)}"
                pending.append(str(reference))
            schema["$ref"] = f"#/$defs/{targets[str(reference)]}"

    document = _each_schema(part if isinstance(part, dict) else {"allOf": [part]}, redirect)
    definitions = {}
    while pending:
        reference = pending.pop()
        definitions[targets[reference]] = _each_schema(resolve(root, reference), redirect)
    return dict(document, **({"$defs": definitions} if definitions else {}))


def enforceable(schema: Schema, patterns: PatternRewriter | None = None) -> Schema:
    """Raises InputError for what llguidance would accept, but not enforce."""
    rewriter = patterns or PatternRewriter()
    sets = itertools.count()

    def mend(part: Schema) -> None:
        for key in ("const", "enum"):
            if _is_inexact(part.get(key)):
                raise InputError(f"a whole number in {key} is beyond 2^53, and would be rounded. Use a string.")
        _mend_bounds(part)
        _keep_off_excluded_bounds(part)
        _mend_string(part, rewriter)
        _mend_object(part, rewriter)

    def reword(part: Schema) -> None:
        _reword_format(part)
        _reword_property_names(part, schema)
        _reword_unions(part)
        if part.get("uniqueItems") is False or _numbers(part, "maxItems").get("maxItems", 2) <= 1:
            part.pop("uniqueItems", None)
        if part.get("uniqueItems") is True and next(sets) < MAX_SETS:
            _reword_set(part, schema)

    return dict(_each_schema(_each_schema(schema, reword), mend)) | {"x-guidance": OPTIONS}


def _each_schema(schema: Any, change: Callable[[Schema], None]) -> Any:
    """A copy, in which `change` has been applied to each schema, the inner ones first."""
    if isinstance(schema, list):
        return [_each_schema(each, change) for each in schema]
    if not isinstance(schema, dict):
        return schema
    copy = dict(schema)
    for key, value in schema.items():
        if key in NAMED and isinstance(value, dict):
            copy[key] = {name: _each_schema(each, change) for name, each in value.items()}
        elif key not in DATA:
            copy[key] = _each_schema(value, change)
    change(copy)
    return copy


def _reword_format(schema: Schema) -> None:
    if isinstance(pattern := schema.get("pattern"), str):
        schema["pattern"] = WITHOUT_LOOK_AHEAD.get(pattern, pattern)
    if not isinstance(name := schema.get("format"), str) or name in ENFORCED_FORMATS | UNENFORCED_FORMATS:
        return
    del schema["format"]
    if name in NARROWER_FORMATS:
        schema["format"] = NARROWER_FORMATS[name]
    elif version := UUID_VERSION.fullmatch(name):
        schema["format"] = "uuid"
        schema.setdefault("pattern", f"^[0-9a-f]{{8}}-[0-9a-f]{{4}}-{version[1]}[0-9a-f]{{3}}-[89ab][0-9a-f-]+$")


def _reword_property_names(schema: Schema, root: Schema) -> None:
    """A record whose keys are any strings, listed ones or those of a pattern. llguidance refuses any other."""
    names = schema.get("propertyNames")
    if isinstance(names, dict) and names.keys() == {"$ref"}:
        names = resolve(root, names["$ref"])
    if not isinstance(names, dict) or names.get("type", "string") != "string":
        return
    if names.keys() - {"type"} == {"format"} and names["format"] == "uuid":
        names = {"pattern": "^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$"}
    rules = names.keys() - {"type", "title", "description"}
    values = schema.get("additionalProperties", True)
    is_record = not properties(schema) and "patternProperties" not in schema
    listed = [names["const"]] if rules == {"const"} else names["enum"] if rules == {"enum"} else None
    if is_record and isinstance(listed, list) and all(isinstance(key, str) for key in listed):
        schema.update(properties=dict.fromkeys(listed, values), additionalProperties=False)
    elif is_record and rules == {"pattern"} and isinstance(names["pattern"], str):
        schema.update(patternProperties={names["pattern"]: values}, additionalProperties=False)
    elif rules:
        return
    del schema["propertyNames"]


def _reword_set(schema: Schema, root: Schema) -> None:
    """A set of a few listed values, as the list of all ways to write it. No grammar can hold any other set."""
    values = SchemaView(root, [schema.get("items", True)]).scalars
    if not values or schema.get("type") != "array" or schema.keys() & {"enum", "const", "prefixItems"}:
        return
    longest = min(len(values), _numbers(schema, "maxItems").get("maxItems", len(values)))
    orders = (list(order) for size in range(int(longest) + 1) for order in itertools.permutations(values, size))
    arrays = list(itertools.islice(orders, MAX_SET_VALUES + 1))
    if len(arrays) <= MAX_SET_VALUES:
        del schema["uniqueItems"]
        schema["enum"] = arrays


def _reword_unions(schema: Schema) -> None:
    if isinstance(branches := schema.get("anyOf"), list):  # zod writes "may be left out" as a branch that nothing fits
        schema["anyOf"] = [each for each in branches if each != {"not": {}}] or branches
    # A tag with a default is not required. Once it is, the branches cannot overlap.
    tag = _of_type(schema, "discriminator", dict).get("propertyName")
    if isinstance(tag, str) and isinstance(branches := schema.get("oneOf"), list):
        schema["oneOf"] = [{"allOf": [each, {"type": "object", "required": [tag]}]} for each in branches]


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


def _keep_off_excluded_bounds(schema: Schema) -> None:
    """llguidance compares decimals, but a reader rounds them: 0.99999999999999999999 is then the excluded 1.

    Whole numbers and multiples have too few decimals for that.
    """
    if schema.get("type") == "integer" or "multipleOf" in schema or not isinstance(schema.get("allOf", []), list):
        return
    for exclusive, inclusive, direction in (("exclusiveMinimum", "minimum", 1), ("exclusiveMaximum", "maximum", -1)):
        for bound in _numbers(schema, exclusive).values():
            nearest = decimal.Decimal(repr(bound)).next_toward(decimal.Decimal(direction * math.inf), DIGITS)
            rule: Schema = {inclusive: float(nearest) if bound else direction * NEAREST_TO_ZERO}
            # llguidance lets no number end within its bound's digits, as 0.9 does in 0.999. So short ones go apart.
            decimals = min(SHORT_DECIMALS, DIGITS.prec - 1 - nearest.adjusted())
            if bound * direction < 0 and decimals >= 0:
                rule = {"anyOf": [rule, {"multipleOf": float(f"1e-{decimals}")}]}
            schema["allOf"] = [*schema.get("allOf", []), rule]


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
