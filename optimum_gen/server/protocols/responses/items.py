"""Turns the items of a conversation, given or referred to, into a chat's messages.

Each item first becomes a part of a message, as JSON. That is the form in which the store keeps it.
"""

from collections.abc import Iterator
from typing import Any

from pydantic_core import from_json, to_json

from optimum_gen.server.errors import ApiError
from optimum_gen.server.images import UNREADABLE_RESULT, image_part
from optimum_gen.server.messages import Message
from optimum_gen.server.protocols.responses.tools import tool_name
from optimum_gen.server.request_parser import RequestParser
from optimum_gen.server.responder import Json
from optimum_gen.server.settings import MAX_MESSAGES
from optimum_gen.server.translating import (
    call_json,
    joined_content,
    labelled_objects,
    refusal,
    string_in,
    unsupported_type,
)
from optimum_gen.text.tools import CUSTOM_INPUT

ROLES = ("system", "developer", "user", "assistant")
# By the type of a part of content: the key of its text.
TEXT_KEYS = dict.fromkeys(("input_text", "output_text", "reasoning_text", "summary_text"), "text")
TEXT_KEYS["refusal"] = "refusal"
# Records of searches that OpenAI ran. What they found is in the message that follows them.
SEARCH_RECORDS = ("web_search_call", "file_search_call")
NOT_STORED = (
    "is not stored. The server keeps only recent responses, in memory and for the API key that made them. "
    "Set store to false, and send the whole conversation as input."
)


def conversation(parser: RequestParser, previous_response_id: str | None, given: Any) -> list[bytes]:
    """The parts of the earlier response's conversation, and then those of `input`."""
    parts: list[bytes] = []
    if previous_response_id is not None:
        previous = parser.stored.response(previous_response_id) if parser.stored else None
        if previous is None:
            message = f"previous_response_id {previous_response_id!r:.80} {NOT_STORED}"
            raise ApiError(message, "previous_response_id", code="previous_response_not_found")
        parts += previous.items
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    if not isinstance(items, list) or not 0 < len(parts) + len(items) <= MAX_MESSAGES:
        raise refusal("input", f"must be a string or a list. A conversation has 1 to {MAX_MESSAGES} items in all.")
    parts += _input_parts(parser, items)
    # A small body can refer to a large item many times.
    limit = parser.settings.max_body_size
    if parser.stored and sum(map(len, parts)) > limit:
        raise refusal("input", f"makes, with all that it refers to, more than the limit of {limit} bytes.")
    return parts


def _input_parts(parser: RequestParser, items: list[Any]) -> Iterator[bytes]:
    for label, item in labelled_objects(items, "input"):
        is_bare_id = "id" in item and "role" not in item and item.get("type") is None
        if is_bare_id or item.get("type") == "item_reference":
            item_id = string_in(item, "id", label)
            part = parser.stored.item(item_id) if parser.stored else None
            if part is None:
                raise refusal(label, f"refers to {item_id!r:.80}, which {NOT_STORED}", "item_not_found")
            yield part
        elif item.get("type") not in SEARCH_RECORDS:
            yield message_part(item, label)


def message_part(item: Json, label: str) -> bytes:
    """What an item adds to a chat's messages."""
    kind = item.get("type") or "message"
    part: Json
    if kind == "message":
        if item.get("role") not in ROLES:
            raise refusal(f"{label}.role", "must be system, developer, user or assistant.")
        content = _content(item.get("content"), f"{label}.content", item["role"])
        part = {"role": item["role"], "content": content}
    elif kind == "reasoning":
        key = "content" if item.get("content") else "summary"
        part = {"role": "assistant", "reasoning_content": _content(item.get(key) or "", f"{label}.{key}", "assistant")}
    elif kind in ("function_call", "custom_tool_call"):
        if kind == "function_call":
            arguments = string_in(item, "arguments", label)
        else:
            arguments = to_json({CUSTOM_INPUT: string_in(item, "input", label)}).decode()
        call = call_json(string_in(item, "call_id", label), tool_name(item, label).for_model, arguments)
        part = {"role": "assistant", "tool_calls": [call]}
    elif kind in ("function_call_output", "custom_tool_call_output"):
        content = _content(item.get("output"), f"{label}.output", "tool")
        part = {"role": "tool", "tool_call_id": string_in(item, "call_id", label), "content": content}
    else:
        raise unsupported_type(label, kind, "Send messages, reasoning, calls and their outputs.")
    return to_json(part)


def _content(content: Any, label: str, role: str) -> str | list[Json]:
    if isinstance(content, str):
        return content
    pieces: list[str | Json] = []
    for part_label, part in labelled_objects(content, label):
        kind = string_in(part, "type", part_label)
        if kind in TEXT_KEYS:
            pieces.append(string_in(part, TEXT_KEYS[kind], part_label))
        elif role == "tool" and (kind == "input_file" or (kind == "input_image" and not part.get("image_url"))):
            pieces.append(UNREADABLE_RESULT)
        elif role in ("user", "tool") and kind == "input_image":
            pieces.append(image_part(string_in(part, "image_url", part_label), part_label))
        else:
            raise unsupported_type(part_label, kind, "Send input_text, output_text, or a user's input_image.")
    return joined_content(pieces)


def chat_messages(instructions: str | None, parts: list[bytes]) -> list[Message]:
    """The messages. An assistant's reasoning, text and calls are separate items, but one message."""
    messages: list[Json] = [{"role": "system", "content": instructions}] if instructions else []
    for part in map(from_json, parts):
        if part.get("reasoning_content") == "":  # clients send reasoning back without its text
            continue
        if messages and _continues(messages[-1], part):
            _join(messages[-1], part)
        else:
            messages.append(part)
    if not 0 < len(messages) <= MAX_MESSAGES:
        raise refusal("input", f"and instructions must make 1 to {MAX_MESSAGES} messages.")
    return [Message.model_validate(message) for message in messages]


def _continues(last: Json, part: Json) -> bool:
    """Whether a part belongs to the last message. No message may stand between calls and their results."""
    if not last["role"] == part["role"] == "assistant":
        return False
    return "tool_calls" in last or last.keys() & part.keys() == {"role"}


def _join(message: Json, part: Json) -> None:
    for key in part.keys() - {"role"}:
        if key in message:
            message[key] += part[key]
        else:
            message[key] = part[key]
