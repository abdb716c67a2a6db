"""Checks a chat's messages, and brings all that clients send to one form."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from optimum_gen.errors import InputError
from optimum_gen.text.json_reader import mended
from optimum_gen.text.tools import CUSTOM_INPUT, MAX_NAME, Json

REASONING_KEYS = ("reasoning_content", "reasoning")


def read_messages(messages: Any, label: str) -> list[Json]:
    """Copies, in which a call is its id, its name and an object of arguments, and reasoning is `reasoning_content`."""
    if not (isinstance(messages, Sequence) and messages and all(isinstance(each, Mapping) for each in messages)):
        raise InputError(f"{label} must be a list of one or more messages, each with a role and its content.")
    try:
        return [_read_message(message) for message in messages]
    except InputError as error:
        raise InputError(f"{label}: {error}") from error


def _read_message(given: Mapping[str, Any]) -> Json:
    # Client libraries send a reply back with null for all that it lacked, and templates ask whether a key is there.
    message = {key: value for key, value in given.items() if value is not None}
    if message.get("role") == "function":
        message["role"] = "tool"
    if message.get("role") == "assistant":
        _read_parts(message)
    if message.get("role") in ("assistant", "tool"):
        message.setdefault("content", "")
    if reasoning := next(filter(None, map(message.get, REASONING_KEYS)), None):
        message["reasoning_content"] = reasoning
    older = message.pop("function_call", None)
    if calls := message.pop("tool_calls", None) or ([older] if older else None):
        if not isinstance(calls, list | tuple):
            raise InputError("tool_calls must be a list.")
        message["tool_calls"] = [_read_call(call, number) for number, call in enumerate(calls)]
    return message


def _read_parts(message: Json) -> None:
    """An assistant's refusal is what it said, and a part of thinking is its reasoning."""
    if not message.get("content") and isinstance(message.get("refusal"), str):
        message["content"] = message.pop("refusal")
    if not isinstance(message.get("content"), list):
        return
    parts, thoughts = [], []
    for part in message["content"]:
        kind = part.get("type") if isinstance(part, Mapping) else None
        if kind == "thinking" and isinstance(part.get(kind), str):
            thoughts.append(part[kind])
        else:
            parts.append({"type": "text", "text": part.get(kind)} if kind == "refusal" else part)
    message["content"] = parts
    if thoughts:
        message.setdefault("reasoning_content", "\n".join(thoughts))


def _read_call(call: Any, number: int) -> Json:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if isinstance(function, Mapping) and isinstance(custom := function.get("custom"), Mapping):
        function = {"name": custom.get("name"), "arguments": {CUSTOM_INPUT: custom.get("input", "")}}
    if not isinstance(function, Mapping) or not isinstance(name := function.get("name"), str):
        raise InputError(f"each of tool_calls needs a function with a name; got {call!r:.60}.")
    if len(name) > MAX_NAME:  # each of its results repeats it
        raise InputError(f"a name in tool_calls is longer than the limit of {MAX_NAME} characters.")
    arguments = _read_arguments(function.get("arguments") or {})
    return {"id": str(call.get("id") or f"call_{number}"), "name": name, "arguments": arguments}


def _read_arguments(given: Any) -> Json:
    """Templates need an object. A client replays a broken call with every turn, so to refuse it would end the chat."""
    value = given
    if isinstance(given, str):
        try:
            value = _decoded(given)
        except (ValueError, RecursionError):
            value = given
    if isinstance(value, Mapping):
        return dict(value)
    return {"arguments": value} if value is not None and str(value).strip() else {}


def _decoded(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return json.loads(mended(text)[0]) if text.lstrip().startswith("{") else text
