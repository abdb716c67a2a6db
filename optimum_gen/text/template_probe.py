"""Finds out what a chat template makes of tools, calls and results. It does not say, so it is tried on samples."""

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

from optimum_gen.text.chat import Message
from optimum_gen.text.formats import FORMATS, CallFormat
from optimum_gen.text.tools import Json

Render = Callable[[Sequence[Message], list[Json] | None], str]

PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}, "required": []}
TOOL = {"type": "function", "function": {"name": "probed_tool", "description": "A tool.", "parameters": PARAMETERS}}
QUESTION = {"role": "user", "content": "A question."}
NAME, VALUE, CALL_ID = "probed_call", "probed_value", "probed123"
ARGUMENTS = {"key": VALUE}
RESULT = {"role": "tool", "tool_call_id": CALL_ID, "name": "probed_tool", "content": "probed_result"}


class TemplateProbe:
    def __init__(self, render: Render, has_tools: bool) -> None:
        self._render, self._tools = render, [TOOL] if has_tools else None

    @functools.cached_property
    def shows_tools(self) -> bool:
        return "probed_tool" in self._with_tools

    @functools.cached_property
    def wants_text_arguments(self) -> bool:
        """Whether arguments must be given as JSON text, and not as an object."""
        if VALUE in self._with_object and "{'key'" not in self._with_object:
            return False
        return VALUE in self._exchange(json.dumps(ARGUMENTS))

    @property
    def shows_calls(self) -> bool:
        return VALUE in self._with_call

    @functools.cached_property
    def shows_several_calls(self) -> bool:
        return self._exchange(self._arguments, count=2).count(VALUE) > 1

    def shows_results(self, form: CallFormat) -> bool:
        if self.shows_calls:
            return "probed_result" in self._with_call
        # One that knows nothing of tools may print any role, but its model has never seen this one.
        knows_tools = self.shows_tools or bool(form.start)
        return knows_tools and "probed_result" in self._shown(QUESTION, {"role": "assistant", "content": "A"}, RESULT)

    def shows_calls_beside(self, fields: Json) -> bool:
        """Whether a call is still shown if its message has these fields too."""
        return VALUE in self._exchange(self._arguments, **fields)

    def accepts(self, tools: list[Json]) -> bool:
        return bool(self._attempt([QUESTION], tools))

    def call_format(self) -> CallFormat | None:
        """The format in which it writes a call. Failing that, the one that its prompt speaks of."""
        matches = [(self._evidence(form), form) for form in FORMATS.values()]
        evidence, best = max(matches, key=lambda match: match[0])
        if evidence:
            return best
        # Other formats start as Hermes' does, so its sign is no evidence beside a call that is written otherwise.
        ruled_out = FORMATS["hermes"] if self.shows_calls else None
        signed = (form for form in reversed(FORMATS.values()) if form.sign and form is not ruled_out)
        return next((form for form in signed if form.sign in self._with_tools), None)

    def _evidence(self, form: CallFormat) -> int:
        """How long the start of a call is that the template writes as this format does. Whitespace does not count."""
        if not self.shows_calls:
            return 0
        shown = self._with_call
        if form.history_id:
            shown = self._exchange(self._arguments, call_id=form.fit_id(CALL_ID, NAME, 0))
        # Most formats share their other spellings with another. One with markers around all its answers does not.
        for spelling in form.spellings if form.text[0] else [form]:
            start = spelling.write([(NAME, ARGUMENTS)], CALL_ID).partition(VALUE)[0]
            if _squeezed(start) in _squeezed(shown):
                return len(_squeezed(start))
        return 0

    @property
    def _arguments(self) -> Any:
        return json.dumps(ARGUMENTS) if self.wants_text_arguments else ARGUMENTS

    @functools.cached_property
    def _with_tools(self) -> str:
        return self._shown(QUESTION)

    @functools.cached_property
    def _with_object(self) -> str:
        return self._exchange(ARGUMENTS)

    @functools.cached_property
    def _with_call(self) -> str:
        return self._exchange(self._arguments) if self.wants_text_arguments else self._with_object

    def _exchange(self, arguments: Any, count: int = 1, call_id: str = CALL_ID, **fields: Any) -> str:
        call = {"id": call_id, "type": "function", "function": {"name": NAME, "arguments": arguments}}
        turn = {"role": "assistant", "content": "", "tool_calls": [call] * count, **fields}
        return self._shown(QUESTION, turn, RESULT | {"tool_call_id": call_id})

    def _shown(self, *sample: Message) -> str:
        return self._attempt(sample, self._tools)

    def _attempt(self, sample: Sequence[Message], tools: list[Json] | None) -> str:
        try:
            return self._render(sample, tools)
        except Exception:  # templates raise whatever they like
            return ""


def framing_format(template: str) -> CallFormat | None:
    """The format that puts markers around every answer, with or without tools, if the template has one."""
    return next((form for form in FORMATS.values() if form.text[0] and form.sign in template), None)


def _squeezed(text: str) -> str:
    return "".join(text.split())
