"""Reads an answer with transformers' parser, for a tokenizer that describes its own responses."""

import json
import re
from typing import Any

from optimum_gen.results import Delta
from optimum_gen.text.call_reader import CallLog
from optimum_gen.text.formats import CallFormat
from optimum_gen.text.json_reader import mended
from optimum_gen.text.reasoning import Thinking
from optimum_gen.text.schema_view import view_of
from optimum_gen.text.tools import Json, Tools

REASONING_FIELDS = ("reasoning", "reasoning_content", "thinking")
PIECES = re.compile(r"\w+|\W")  # small enough that a region ends where a piece does


def described_thinking(fields: Json) -> Thinking | None:
    """The markers of reasoning in a response template's fields, if it gives them as plain texts."""
    for field in filter(None, map(fields.get, REASONING_FIELDS)):
        if isinstance(field.get("open"), str) and isinstance(field.get("close"), str):
            return Thinking(field["open"].strip(), field["close"].strip())
    return None


class TemplateParser:
    """What that parser cannot read stays text. A call comes in one piece."""

    def __init__(self, tokenizer: Any, prompt: str, tools: Tools, form: CallFormat) -> None:
        self.log = CallLog(tools, form)
        self.calls = self.log.calls
        self._tools = tools
        self._parser = tokenizer.get_response_parser(prefix=prompt, tools=tools.offered)
        self._unsent: list[str] = []  # what it was fed, and has yet to account for
        self._gaps: dict[str, str] = {}  # for each kind of text that has begun, the whitespace at its end

    def feed(self, text: str, last: bool = False, is_cut: bool = False) -> Delta:
        delta = Delta()
        pieces: list[str | None] = PIECES.findall(text)
        if last:
            pieces.append(None)
        for piece in pieces:
            self._unsent.append(piece or "")
            for event in self._events(piece):
                self._note(event, delta)
            if self._parser is None:
                self._add(delta, "content", self._take_unsent())
        return self.log.give(delta)

    def _events(self, piece: str | None) -> list[dict[str, Any]]:
        try:
            if self._parser is not None:
                return list(self._parser.finalize()[1] if piece is None else self._parser.feed(piece))
        except (ValueError, KeyError, TypeError, RecursionError):
            self._parser = None
        return []

    def _note(self, event: dict[str, Any], delta: Delta) -> None:
        if event["field"] != "tool_calls":
            if event["type"] == "region_chunk":
                self._unsent = [self._take_unsent().partition(event["text"])[2]]
                self._add(delta, "reasoning" if event["field"] in REASONING_FIELDS else "content", event["text"])
            elif event["type"] == "region_close" and event["field"] in REASONING_FIELDS:
                self._unsent.clear()
        elif event["type"] == "region_close":
            text, value = self._take_unsent(), event["value"]
            calls = [self._call(each) for each in (value if isinstance(value, list) else [value])]
            if not calls or None in calls:
                self._add(delta, "content", text)
                return
            for name, arguments in filter(None, calls):
                self.log.add(name, arguments)

    def _call(self, value: Any) -> tuple[str, str] | None:
        """Its name, and its arguments as JSON."""
        function = value.get("function", value) if isinstance(value, dict) else None
        if not (self._tools.callable and isinstance(function, dict) and isinstance(name := function.get("name"), str)):
            return None
        given = function.get("arguments") or {}
        text = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
        arguments, _ = mended(text, view_of(self._tools.callable.get(name, {})))
        return (name, arguments) if arguments.startswith("{") else None

    def _take_unsent(self) -> str:
        text, self._unsent = "".join(self._unsent), []
        return text

    def _add(self, delta: Delta, kind: str, text: str) -> None:
        """Without the whitespace at either end of the whole."""
        if text := self._gaps[kind] + text if kind in self._gaps else text.lstrip():
            settled = text.rstrip()
            self._gaps[kind] = text[len(settled) :]
            setattr(delta, kind, getattr(delta, kind) + settled)
