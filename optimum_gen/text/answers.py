"""Splits an answer into reasoning, content and tool calls as it arrives."""

import json
import re
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from optimum_gen.results import Delta, ToolCall
from optimum_gen.text.formats import CallFormat
from optimum_gen.text.tools import Tools

T = TypeVar("T")
Waiting = Generator[None, None, T]  # it yields whenever it needs more text

SPACE, WORD, NAME = re.compile(r"\s*"), re.compile(r"[^\s<\[]*"), re.compile(r"[\w.:/-]*")
IN_STRING, OUTSIDE_STRINGS = re.compile(r'[^"\\\n]*'), re.compile(r"[\w\s,:.+-]*")


class Parser(Protocol):
    calls: list[ToolCall]

    def feed(self, text: str, last: bool = False) -> Delta: ...


@dataclass(frozen=True)
class Thinking:
    opener: str
    closer: str
    is_open: bool = False  # by the prompt


THINKING = (Thinking("<think>", "</think>"), Thinking("[THINK]", "[/THINK]"))


class AnswerParser:
    """Reads the text once, from left to right, and pauses where it ends. So the cuts cannot change the result."""

    def __init__(self, tools: Tools, form: CallFormat, thinking: Thinking | None) -> None:
        self.calls: list[ToolCall] = []
        self._tools, self._form, self._thinking = tools, form, thinking
        self._text, self._at, self._ended = "", 0, False
        self._reasoning: list[str] = []
        self._content: list[str] = []
        self._taken: list[str] = []  # since the start of what may be a call
        self._reading = self._read()

    def feed(self, text: str, last: bool = False) -> Delta:
        self._text, self._at, self._ended, known = self._text[self._at :] + text, 0, last, len(self.calls)
        next(self._reading, None)
        delta = Delta("".join(self._reasoning), "".join(self._content), self.calls[known:])
        self._reasoning.clear()
        self._content.clear()
        return delta

    def _read(self) -> Waiting[None]:
        gap = ""
        if thinking := self._thinking:
            gap = yield from self._run(SPACE)
            if (yield from self._take(thinking.opener)) or thinking.is_open:
                yield from self._run(SPACE)
                yield from self._copy(self._reasoning, thinking.closer)
                yield from self._take(thinking.closer)
                yield from self._run(SPACE)
                gap = ""
        if self._tools.callable:
            yield from self._read_calls(gap)
            return
        self._content.append(gap)
        while (yield from self._peek()):
            self._content.append(self._advance(len(self._text)))

    def _read_calls(self, gap: str) -> Waiting[None]:
        """Whitespace next to a call is dropped, but for what parts two texts."""
        form, has_text, after_call = self._form, False, False
        openers = [opener for opener in form.openers if opener]
        while True:
            gap += yield from self._run(SPACE)
            if after_call and not has_text and form.single and (yield from self._take(";")):
                continue
            if not (first := (yield from self._peek())):
                self._content.append("" if after_call else gap)
                return
            self._taken.clear()
            may_be_call = (yield from self._take(*openers)) or (first == form.bare and not has_text)
            if may_be_call and (yield from self._call()):
                gap, after_call = "", True
                continue
            self._content += [gap if has_text or not self.calls else "", *self._taken]
            has_text, after_call = True, False
            gap = yield from self._copy(self._content, *openers)

    def _call(self) -> Waiting[bool]:
        form, name = self._form, ""
        yield from self._run(SPACE)
        if form.after_name and (name := (yield from self._run(NAME))):
            while (yield from self._take(*form.after_name)):
                yield from self._run(NAME)
        value = yield from self._json(0 if name else 2 if (yield from self._peek()) == "[" else 1)
        values = [{"name": name, "arguments": value}] if name else value if isinstance(value, list) else [value]
        calls = [as_call(each, self._tools, form) for each in values]
        if not calls or None in calls:
            return False
        self.calls += filter(None, calls if self._tools.parallel else calls[: not self.calls])
        if form.closer:
            yield from self._run(SPACE)
            if not (yield from self._take(form.closer)) and form.closer.startswith(self._text[self._at :]):
                self._advance(len(self._text))  # the text ends inside it
        return True

    def _json(self, arguments_depth: int) -> Waiting[Any]:
        """An object or a list, or None at the first character that cannot belong to one.

        What is nested at `arguments_depth` comes as its text, so that numbers keep their digits.
        """
        start, depth, outer = len(self._taken), 0, list[str]()
        while mark := (yield from self._peek()):
            if mark not in ('{["]}' if depth else "{["):
                break
            if mark in "{[" and depth == arguments_depth:
                outer += self._taken[start:]
                start = len(self._taken)
            self._take_next()
            depth += (mark in "{[") - (mark in "]}")
            if mark in "]}" and depth == arguments_depth:
                outer.append(json.dumps("".join(self._taken[start:])))
                start = len(self._taken)
            if not depth:
                return _parsed("".join(outer + self._taken[start:]))
            while mark == '"':
                yield from self._run(IN_STRING)
                if (inner := (yield from self._take('"', "\\"))) == '"':
                    break
                if not inner or not (yield from self._peek()):
                    return None
                self._take_next()
            yield from self._run(OUTSIDE_STRINGS)
        return None

    def _copy(self, out: list[str], *markers: str) -> Waiting[str]:
        """Pass text on, up to a marker or the end. Returns the whitespace before that, which it holds back."""
        while True:
            gap = yield from self._run(SPACE)
            if not (yield from self._peek()) or (yield from self._ahead(*markers)):
                return gap
            self._taken.clear()
            out += [gap, self._advance(_end(WORD, self._text, self._at + 1))]

    def _peek(self) -> Waiting[str]:
        while self._at == len(self._text) and not self._ended:
            yield
        return self._text[self._at : self._at + 1]

    def _ahead(self, *markers: str) -> Waiting[str]:
        for marker in markers:
            while (seen := self._text[self._at : self._at + len(marker)]) != marker:
                if self._ended or not marker.startswith(seen):
                    break
                yield
            else:
                return marker
        return ""

    def _take(self, *markers: str) -> Waiting[str]:
        marker = yield from self._ahead(*markers)
        self._taken.append(self._advance(self._at + len(marker)))
        return marker

    def _take_next(self) -> None:
        self._taken.append(self._advance(self._at + 1))

    def _run(self, characters: re.Pattern[str]) -> Waiting[str]:
        pieces = []
        while (yield from self._peek()) and (piece := self._advance(_end(characters, self._text, self._at))):
            pieces.append(piece)
        self._taken.append(run := "".join(pieces))
        return run

    def _advance(self, stop: int) -> str:
        piece, self._at = self._text[self._at : stop], stop
        return piece


def as_call(value: Any, tools: Tools, form: CallFormat) -> ToolCall | None:
    """`value` holds its arguments as text."""
    if not isinstance(value, dict) or not isinstance(name := value.get("name"), str) or name not in tools.callable:
        return None
    # An object with a name and other keys is data that happens to hold a tool's name.
    text = value.get("arguments", value.get("parameters", "{}" if len(value) == 1 else None))
    if not isinstance(text, str) or not isinstance(_parsed(text), dict):
        return None
    return ToolCall(form.new_id(), name, text.encode(errors="backslashreplace").decode())  # for lone surrogates


def _parsed(text: str) -> Any:
    try:
        return json.loads(text, parse_int=float, parse_constant=int)  # which refuses NaN and Infinity
    except (ValueError, RecursionError):
        return None


def _end(characters: re.Pattern[str], text: str, start: int) -> int:
    match = characters.match(text, start)
    return match.end() if match else start
