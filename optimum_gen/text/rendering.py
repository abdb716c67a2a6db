"""Runs a chat template so that it shows every message, and so that what the client wrote stays text."""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from optimum_gen.text import turns
from optimum_gen.text.chat import Message, as_string, try_forms
from optimum_gen.text.formats import FORMATS, atoms
from optimum_gen.text.image_parts import with_image_parts
from optimum_gen.text.markers import ChatText, Markers, each_string, markers_of
from optimum_gen.text.reasoning import THINKING
from optimum_gen.text.template_probe import TemplateProbe
from optimum_gen.text.tools import Json, Tools

REASONING_MARKERS = frozenset(marker for each in THINKING for marker in (each.opener, each.closer))
CALL_ATOMS = {atom for form in FORMATS.values() for text in form.call_markup() for atom in atoms(text)}
CALL_MARKERS = frozenset(atom for atom in CALL_ATOMS if re.fullmatch(r"<.+>|\[.+\]", atom))
KNOWN_MARKERS = REASONING_MARKERS | CALL_MARKERS | {"<tool_response>", "</tool_response>"}
SPLIT_AT = re.compile(r"""\.split\(\s*['"]([^'"]+)['"]""")
DEVELOPER_ROLE = re.compile(r"""['"]developer['"]""")


def chat_markers(tokenizer: Any, template: str) -> Markers:
    return markers_of(tokenizer.added_tokens_decoder, template, KNOWN_MARKERS)


def probe_template(tokenizer: Any, template: str, tools: Tools, keywords: Json) -> TemplateProbe:
    def attempt(sample: Sequence[Message], listed: list[Json] | None) -> str:
        trial = try_forms(sample, lambda formed: _apply(tokenizer, template, formed, listed, keywords))
        return _apply(tokenizer, template, trial.messages if trial else list(map(as_string, sample)), listed, keywords)

    return TemplateProbe(attempt, has_tools=bool(tools.offered))


def render(
    tokenizer: Any,
    template: str,
    messages: Sequence[Message],
    tools: Tools,
    keywords: Json,
    ending: Mapping[str, bool],
    fit: Callable[[list[Json], Tools], tuple[list[Json], list[Json] | None]],
) -> ChatText:
    """`keywords` are the template's own variables, and `ending` says whether a turn is started or continued.

    `fit` gives tools, calls and results the form that the template reads. It gets them once their markers are quoted.
    """

    def run(messages: Sequence[Message], listed: list[Json] | None, keywords: Json) -> str:
        return _apply(tokenizer, template, messages, listed, {**ending, **keywords})

    markers = chat_markers(tokenizer, template)
    reasoning = REASONING_MARKERS | (markers.ids.keys() & SPLIT_AT.findall(template))
    if not DEVELOPER_ROLE.search(template):  # it may print any role, but its model has never seen this one
        messages = turns.developer_as_system(messages)
    quoted = [_quote(message, markers, reasoning) for message in messages]
    tools = dataclasses.replace(tools, offered=each_string(tools.offered, markers.quote))
    keywords = {name: each_string(value, markers.quote) for name, value in keywords.items()}

    fitted, listed = fit(quoted, tools)
    arranged = turns.arrange(fitted, lambda formed: run(formed, listed, keywords))
    text = run(arranged, listed, keywords)

    # The template may have put a marker together, from two fields or from a field and its own brackets. Breaking
    # such fragments shows that. If it did not, the first text stands, since a broken key or value may mislead it.
    broken_turns = [_quote_fragments(message, markers) for message in arranged]
    broken_tools = each_string(listed, markers.quote_fragments)
    broken_keywords = {name: each_string(value, markers.quote_fragments) for name, value in keywords.items()}
    if (broken_turns, broken_tools, broken_keywords) != (arranged, listed, keywords):
        with contextlib.suppress(Exception):  # templates raise whatever they like
            other = run(broken_turns, broken_tools, broken_keywords)
            if markers.count_broken(other) > markers.count_broken(text):
                text = other
    return markers.read(text)


def _apply(tokenizer: Any, template: str, messages: Sequence[Message], tools: list[Json] | None, keywords: Json) -> str:
    settings = {"tools": tools, "chat_template": template, "tokenize": False, **keywords}
    return str(tokenizer.apply_chat_template(list(map(with_image_parts, messages)), **settings))


def _quote(message: Message, markers: Markers, reasoning: frozenset[str]) -> Json:
    """An assistant's content may hold its reasoning as the model wrote it. Templates look for those markers."""
    quoted: Json = each_string(message, markers.quote)
    if message.get("role") == "assistant" and "content" in message and not message.get("reasoning_content"):
        quoted["content"] = each_string(message["content"], lambda text: markers.quote(text, reasoning))
    return quoted


def _quote_fragments(message: Message, markers: Markers) -> Message:
    """Not in the role, of which some templates rightly make a marker."""
    return {
        key: value if key == "role" else each_string(value, markers.quote_fragments) for key, value in message.items()
    }
