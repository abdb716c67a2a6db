"""Reads an answer with transformers' parser, for a tokenizer that describes its own responses."""

import json
import re
from typing import Any

from optimum_gen.results import Delta, ToolCall
from optimum_gen.text.answers import as_call
from optimum_gen.text.formats import CallFormat
from optimum_gen.text.tools import Tools

REASONING_FIELDS = ("reasoning", "reasoning_content", "thinking")
PIECES = re.compile(r"\w+|\W")  # small enough that a region ends where a piece does


class TemplateParser:
    """What that parser cannot read stays text, and so does a call to a tool that is not on offer."""

    def __init__(self, tokenizer: Any, prompt: str, tools: Tools, form: CallFormat) -> None:
        self.calls: list[ToolCall] = []
        self._tools, self._form = tools, form
        self._parser = tokenizer.get_response_parser(prefix=prompt, tools=tools.offered)
        self._unsent: list[str] = []  # what it was fed, and has yet to account for
        self._gaps: dict[str, str] = {}  # for each kind of text that has begun, the whitespace at its end

    def feed(self, text: str, last: bool = False) -> Delta:
        delta, known = Delta(), len(self.calls)
        for piece in [*PIECES.findall(text), *[None] * last]:
            self._unsent.append(piece or "")
            for event in self._events(piece):
                self._note(event, delta)
            if self._parser is None:
                self._add(delta, "content", self._take_unsent())
        delta.calls = self.calls[known:]
        return delta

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
            else:
                self.calls += filter(None, calls if self._tools.parallel else calls[: not self.calls])

    def _call(self, value: Any) -> ToolCall | None:
        function = value.get("function", value) if isinstance(value, dict) else None
        if isinstance(function, dict) and isinstance(function.get("arguments"), dict):
            function = function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}
        return as_call(function, self._tools, self._form)

    def _take_unsent(self) -> str:
        text, self._unsent = "".join(self._unsent), []
        return text

    def _add(self, delta: Delta, kind: str, text: str) -> None:
        """Without the whitespace at either end of the whole."""
        if text := self._gaps[kind] + text if kind in self._gaps else text.lstrip():
            settled = text.rstrip()
            self._gaps[kind] = text[len(settled) :]
            setattr(delta, kind, getattr(delta, kind) + settled)
