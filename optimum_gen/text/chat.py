"""Gives a chat template its messages in the form that it reads: as strings, or as lists of typed parts."""

import contextlib
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from optimum_gen.errors import InputError

Message = Mapping[str, Any]
Template = Callable[[list[Message]], str]

# A placeholder stands in for a text, and holds the numbers of its message and its part.
PLACEHOLDER = re.compile(r"""(text['"]: ['"])?@@(\d+)\.(\d+)@@""")


class Trial(NamedTuple):
    """The messages in the form that suits a template best, and the numbers of those whose text it still leaves out."""

    messages: list[Message]
    lost: frozenset[int]


def try_forms(messages: Sequence[Message], template: Template) -> Trial | None:
    """A template says nothing of its form, and most fail silently on the other. So each is tried on placeholders.

    Returns None if the template rejects them all.
    """
    samples = [_with_placeholders(message, number) for number, message in enumerate(messages)]
    wanted = {
        (number, part)
        for number, message in enumerate(messages)
        for part, text in enumerate(_texts(message))
        if text.strip()
    }
    tried: list[list[Message]] = []
    missing: dict[Callable[[Message], Message], set[tuple[int, int]]] = {}
    for form in (_as_given, as_string, _as_parts, _as_parts_but_system, _as_one_part):
        if (formed := list(map(form, samples))) in tried:
            continue
        tried.append(formed)
        with contextlib.suppress(Exception):  # templates raise whatever they like
            missing[form] = wanted - _shown(template(formed), formed)
            if not missing[form]:
                break
    if not missing:
        return None
    best = min(missing, key=lambda form: len(missing[form]))
    return Trial(list(map(best, messages)), frozenset(number for number, _ in missing[best]))


def text_of(message: Message) -> str:
    return "\n".join(_texts(message))


def as_string(message: Message) -> Message:
    return message if message.get("content") is None else {**message, "content": text_of(message)}


def _shown(rendered: str, samples: list[Message]) -> set[tuple[int, int]]:
    """A part's placeholder that follows its key was not read: the template printed the whole part."""
    as_parts = {number for number, sample in enumerate(samples) if not isinstance(sample.get("content"), str)}
    found = ((key, int(number), int(part)) for key, number, part in PLACEHOLDER.findall(rendered))
    return {(number, part) for key, number, part in found if not (key and number in as_parts)}


def _texts(message: Message) -> list[str]:
    content = message.get("content")
    if isinstance(content, str | None):
        return [] if content is None else [content]
    for part in content:
        if not (isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)):
            raise InputError(f"content must be a string or a list of text parts; got {part!r:.60}.")
    return [part["text"] for part in content]


def _with_placeholders(message: Message, number: int) -> Message:
    texts = [f"@@{number}.{part}@@" if text.strip() else text for part, text in enumerate(_texts(message))]
    if not texts:
        return message
    return {**message, "content": texts[0] if isinstance(message["content"], str) else _parts(texts)}


def _parts(texts: list[str]) -> list[dict[str, str]]:
    return [{"type": "text", "text": text} for text in texts]


def _as_given(message: Message) -> Message:
    return message if text_of(message).strip() else as_string(message)  # no placeholder shows a blank list's fate


def _as_parts(message: Message) -> Message:
    return message if message.get("content") is None else {**message, "content": _parts(_texts(message))}


def _as_parts_but_system(message: Message) -> Message:
    return as_string(message) if message.get("role") == "system" else _as_parts(message)


def _as_one_part(message: Message) -> Message:
    return _as_parts(as_string(message))
