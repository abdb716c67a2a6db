"""Gives a chat template its messages in the form that it reads: as strings, or as lists of typed parts."""

import contextlib
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from optimum_gen.errors import InputError

Message = Mapping[str, Any]

# A mark stands in for a text. One that follows a key was not read: the template printed its whole part.
SHOWN_MARK = re.compile(r"""(?<!text['"]: ['"])§\d+¶""")


def render(messages: Sequence[Message], template: Callable[[list[Message]], str]) -> str:
    """A template says nothing of its form, and most fail silently on the other. So each is tried on marks."""
    marked = [_marked(message, number) for number, message in enumerate(messages)]
    wanted = sum(bool(_texts(message)) for message in marked)
    shown: dict[Callable[[Message], Message], int] = {}
    for form in (_as_given, _as_string, _as_parts, _as_parts_but_system):
        with contextlib.suppress(Exception):  # templates raise whatever they like
            shown[form] = len(set(SHOWN_MARK.findall(template(list(map(form, marked))))))
        if shown.get(form) == wanted:
            break
    best = max(shown, key=shown.__getitem__, default=_as_string)
    if wanted and shown.get(best) == 0:
        raise InputError("it shows none of the messages' text.")
    return template(list(map(best, messages)))


def text_of(message: Message) -> str:
    return "\n".join(_texts(message))


def _texts(message: Message) -> list[str]:
    content = message.get("content")
    if isinstance(content, str | None):
        return [] if content is None else [content]
    for part in content:
        if not (isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)):
            raise InputError(f"content must be a string or a list of text parts; got {part!r:.60}.")
    return [part["text"] for part in content]


def _marked(message: Message, number: int) -> Message:
    if not _texts(message):
        return message
    marked = {**message, "content": f"§{number}¶"}
    return marked if isinstance(message["content"], str) else _as_parts(marked)


def _as_given(message: Message) -> Message:
    return message if _texts(message) else _as_string(message)  # an empty list has no mark to show its fate


def _as_string(message: Message) -> Message:
    return message if message.get("content") is None else {**message, "content": text_of(message)}


def _as_parts(message: Message) -> Message:
    parts = [{"type": "text", "text": text} for text in _texts(message)]
    return message if message.get("content") is None else {**message, "content": parts}


def _as_parts_but_system(message: Message) -> Message:
    return _as_string(message) if message.get("role") == "system" else _as_parts(message)
