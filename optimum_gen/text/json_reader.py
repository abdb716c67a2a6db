"""Reads JSON as models write it, and passes it on as valid JSON with the types that a schema asks for.

It mends single quotes, bare keys, Python's literals, stray and missing commas, raw line breaks, unknown escapes,
unescaped quotes and missing brackets. Numbers keep their digits.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass

from optimum_gen.text.scanner import SPACE, Scanner, Waiting, any_but
from optimum_gen.text.schema_view import ANY_VALUE, SchemaView

Emit = Callable[[str], None]

BETWEEN_MEMBERS = re.compile(r"[\s,]*")
BARE_KEY = any_but(":=,{}[]()<`\"'")
BARE_VALUE = any_but(',}])<`"\n', spaces=False)
IN_STRING = any_but("\"'\\", spaces=False)
NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")
HEX_DIGITS = re.compile(r"[0-9a-fA-F]*")
SURROGATE = re.compile(r"(?i)d[89a-f][0-9a-f]{2}")
SURROGATE_PAIR = re.compile(r"(?i)\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}")
LITERALS = {"true": "true", "True": "true", "false": "false", "False": "false", "null": "null", "None": "null"}
TYPE_BY_FIRST = {"{": "object", "[": "array", '"': "string", "t": "boolean", "f": "boolean", "n": "null"}
AFTER_JSON = ("", "<", "`", ")")  # what can only follow it


@dataclass
class _Container:
    closer: str
    view: SchemaView
    is_empty: bool = True


class JsonReader:
    def __init__(self, scanner: Scanner, quote: str = "", unwraps: bool = True) -> None:
        """`quote` is a further marker around strings. With `unwraps`, a string may hold a value of another type."""
        self._scanner, self._unwraps = scanner, unwraps
        self._quotes = (quote, '"', "'")

    def value(self, view: SchemaView, emit: Emit) -> Waiting[None]:
        """It has a stack of its own, so that deep nesting neither overflows Python's nor slows each step."""
        stack: list[_Container] = []
        while True:
            yield from self._scanner.run(SPACE)
            if opener := (yield from self._scanner.take("{", "[")):
                emit(opener)
                stack.append(_Container("}" if opener == "{" else "]", view))
            else:
                yield from self._scalar(view, emit)
            while stack and not (yield from self.has_member()):
                emit(stack.pop().closer)
            if not stack:
                return
            view = yield from self._start_member(stack[-1], emit)

    def text(self, view: SchemaView = ANY_VALUE) -> Waiting[str]:
        """A whole value, as JSON."""
        pieces: list[str] = []
        yield from self.value(view, pieces.append)
        return "".join(pieces)

    def has_member(self) -> Waiting[bool]:
        """Moves to a container's next member, or else past its end."""
        yield from self._scanner.run(BETWEEN_MEMBERS)
        if (yield from self._scanner.take("}", "]")):
            return False
        return bool((yield from self._scanner.ahead(*self._quotes))) or (
            (yield from self._scanner.peek()) not in AFTER_JSON
        )

    def key(self) -> Waiting[str]:
        """Takes the colon too."""
        if quote := (yield from self._scanner.take(*self._quotes)):
            key = yield from self._whole_string(quote)
        else:
            key = (yield from self._scanner.run(BARE_KEY)) or (yield from self._scanner.take_character())
        yield from self._scanner.run(SPACE)
        yield from self._scanner.take(":", "=")
        yield from self._scanner.run(SPACE)
        return key

    def _start_member(self, container: _Container, emit: Emit) -> Waiting[SchemaView]:
        if not container.is_empty:
            emit(", ")
        container.is_empty = False
        if container.closer == "]":
            return container.view.item
        key = yield from self.key()
        emit(f'"{escaped(key)}": ')
        return container.view.member(key)

    def _scalar(self, view: SchemaView, emit: Emit) -> Waiting[None]:
        quote = yield from self._scanner.take(*self._quotes)
        if not quote:
            emit(_bare((yield from self._scanner.run(BARE_VALUE)).strip(), view))
        elif self._unwraps and view.types and "string" not in view.types:
            emit(typed((yield from self._whole_string(quote)), view))
        else:
            emit('"')
            yield from self._string(quote, emit)
            emit('"')

    def _whole_string(self, quote: str) -> Waiting[str]:
        pieces: list[str] = []
        yield from self._string(quote, pieces.append)
        return str(json.loads('"' + "".join(pieces) + '"'))

    def _string(self, quote: str, emit: Emit) -> Waiting[None]:
        scanner = self._scanner
        has_escapes = len(quote) == 1
        plain = IN_STRING if has_escapes else any_but(quote[0], spaces=False)
        while (yield from scanner.peek()):
            if text := (yield from scanner.chunk(plain)):
                emit(escaped(text))
            elif (yield from scanner.take(quote)):
                if not has_escapes or (yield from self._string_has_ended()):
                    return
                emit(escaped(quote))
            elif has_escapes and (yield from scanner.take("\\")):
                emit((yield from self._escape()))
            else:
                emit(escaped((yield from scanner.take_character())))

    def _string_has_ended(self) -> Waiting[bool]:
        """Behind a quote. If more words follow, the model forgot to escape it."""
        start = self._scanner.at
        gap = yield from self._scanner.run(SPACE)
        following = yield from self._scanner.peek()
        self._scanner.at = start
        return following in (*AFTER_JSON, *",:}]") or (bool(gap) and following == '"')

    def _escape(self) -> Waiting[str]:
        """Behind a backslash. One that starts no escape stands for itself."""
        scanner = self._scanner
        if letter := (yield from scanner.take(*"\"\\/bfnrt'")):
            return letter if letter == "'" else "\\" + letter
        if (yield from scanner.take("u")):
            digits = yield from scanner.run(HEX_DIGITS)
            if SURROGATE.match(digits):
                return (yield from self._surrogate_pair(digits))
            return ("\\u" if len(digits) >= 4 else "\\\\u") + digits
        return "\\\\"

    def _surrogate_pair(self, digits: str) -> Waiting[str]:
        """Half of a pair becomes U+FFFD, since strict JSON parsers and tokenizers refuse it."""
        scanner, start = self._scanner, self._scanner.at
        if (yield from scanner.take("\\u")):
            pair = f"\\u{digits}\\u" + (yield from scanner.run(HEX_DIGITS))
            if SURROGATE_PAIR.match(pair):
                return pair
        scanner.at = start
        return "\\ufffd" + digits[4:]


def escaped(text: str) -> str:
    """The inside of a JSON string. A lone surrogate becomes an escape, since UTF-8 cannot hold it."""
    return json.dumps(text, ensure_ascii=False)[1:-1].encode(errors="backslashreplace").decode()


def mended(text: str, view: SchemaView = ANY_VALUE, unwraps: bool = True) -> tuple[str, bool]:
    """The value that a whole text starts with, as valid JSON, and whether that is all of the text."""
    scanner, pieces = Scanner(), list[str]()
    scanner.add(text, last=True)
    next(JsonReader(scanner, unwraps=unwraps).value(view, pieces.append), None)
    return "".join(pieces), not text[scanner.at :].strip()


def typed(text: str, view: SchemaView) -> str:
    """The JSON for a text: another value, if it spells one that the schema allows, or else the string."""
    value, is_all = mended(text, view, unwraps=False)
    kind = TYPE_BY_FIRST.get(value[0], "number")
    if view.types:
        fits = kind in view.types or (kind == "null" and "string" not in view.types)
    else:  # with no schema to go by, only what needed no mending
        fits = "".join(value.split()) == "".join(text.split())
    return value if text.strip() and is_all and fits and kind != "string" else f'"{escaped(text)}"'


def _bare(word: str, view: SchemaView) -> str:
    value = word if NUMBER.fullmatch(word) else LITERALS.get(word or "null")
    if value == "null":
        return value
    if value and ("string" not in view.types or TYPE_BY_FIRST.get(value[0], "number") in view.types):
        return value
    return f'"{escaped(word)}"'
