"""Gives each `%json` schema in a user's Lark grammar the checks and repairs that a `json_schema` gets."""

import json
import re
from typing import Any

from optimum_gen.errors import InputError
from optimum_gen.keywords import values
from optimum_gen.text.patterns import PatternRewriter
from optimum_gen.text.schemas import OPTIONS, enforceable

MAX_ADDED = 1 << 22  # characters by which repairs may lengthen a grammar
# `%json`, and each of Lark's tokens in which that is only text: a string, a comment, a regex and a special token.
# A closing mark is optional, so that an unclosed token is not searched again from each of its characters.
TOKEN = re.compile(r'"(?:\\.|[^"\\])*"?|(?:#|//)[^\n]*|/(?:\\.|[^/\\])+/?|<[^<>\s]+>|(?P<keyword>%json)[ \t\r\n]*')
LAYOUT = ("whitespace_flexible", "whitespace_pattern", "item_separator", "key_separator")


def with_enforceable_schemas(grammar: str) -> str:
    """The grammar with its schemas rewritten. Every rule stays on its line, so that errors name the right one."""
    patterns = PatternRewriter()
    pieces: list[str] = []
    position = added = 0
    while token := TOKEN.search(grammar, position):
        pieces.append(grammar[position : token.end()])
        position = token.end()
        if not token["keyword"]:
            continue
        try:
            source, rewritten = _rewrite(grammar, position, patterns)
        except ValueError as error:
            line = grammar.count("\n", 0, token.start()) + 1
            raise InputError(f"the %json of line {line}: {error}") from error
        pieces += ["\n" * source.count("\n"), rewritten]
        position += len(source)
        added += len(rewritten) - len(source)
        if added > MAX_ADDED:
            raise InputError("its %json schemas are too large once they are spelled out. Use fewer, or simpler ones.")
    return "".join([*pieces, grammar[position:]])


def _rewrite(grammar: str, start: int, patterns: PatternRewriter) -> tuple[str, str]:
    """The text of the schema that begins at `start`, and what replaces it."""
    try:
        schema, end = json.JSONDecoder().raw_decode(grammar, start)
    except RecursionError:
        raise InputError("it is nested too deeply.") from None
    source = grammar[start:end]
    if not isinstance(schema, dict):  # `true` or `false` has nothing to repair, and llguidance refuses the rest
        return source, source
    values.schema(source)
    repaired = enforceable(schema, patterns) | {"x-guidance": _options(schema.get("x-guidance"))}
    return source, json.dumps(repaired, ensure_ascii=False, separators=(",", ":"))


def _options(own: Any) -> dict[str, Any]:
    """A grammar's author may choose the layout, but not to have the schema enforced only in part."""
    layout = {key: own[key] for key in LAYOUT if key in own} if isinstance(own, dict) else {}
    options = {key: value for key, value in OPTIONS.items() if not (layout and key in LAYOUT)}
    # Amid arbitrary text, escapes cannot be decoded before the grammar sees them, so only those that JSON needs pass.
    return options | layout | {"json_allow_general_unicode_escapes": False}
