"""What the chat protocols share that have shapes of their own, and are translated into OpenAI's chat form."""

from typing import Any

from optimum_gen.server.bodies import validate
from optimum_gen.server.chat_request import ChatSettings
from optimum_gen.server.errors import ApiError, KeyNames, unsupported
from optimum_gen.server.responder import Json

# Of a chat's settings, these would change the answer's form.
CHAT_ONLY = ("messages", "n", "logprobs", "prompt_logprobs", "return_token_ids", "echo")


def chat_settings(other_keys: Json, translated: Json, names: KeyNames) -> ChatSettings:
    """The settings from the keys that a protocol has `translated`, and from those that it does not know."""
    for key in CHAT_ONLY:
        if other_keys.get(key) not in (None, False, 1 if key == "n" else None):
            raise unsupported(key, key)
    given = {key: value for key, value in other_keys.items() if key not in CHAT_ONLY}
    given |= {key: value for key, value in translated.items() if value is not None}
    return validate(ChatSettings, given, names)


def refusal(label: str, problem: str, code: str | None = None) -> ApiError:
    """The error for the part of a body that `label` names, such as `input[2].role`."""
    key = label.partition("[")[0].partition(".")[0]
    return ApiError(f"{label} {problem}", key, code=code)


def unsupported_type(label: str, kind: Any, advice: str) -> ApiError:
    return refusal(label, f"has the type {kind!r:.40}, which is not supported. {advice}", "unsupported_parameter")


def string_in(holder: Json, key: str, label: str, default: str | None = None) -> str:
    """The string under `key`. It is required unless it has a default."""
    value = default if holder.get(key) is None else holder[key]
    if not isinstance(value, str):
        raise refusal(f"{label}.{key}", "must be a string.")
    return value


def labelled_objects(given: Any, label: str) -> list[tuple[str, Json]]:
    """The objects of a list, each behind its label."""
    if not isinstance(given, list):
        raise refusal(label, "must be a list.")
    for index, each in enumerate(given):
        if not isinstance(each, dict):
            raise refusal(f"{label}[{index}]", "must be an object.")
    return [(f"{label}[{index}]", each) for index, each in enumerate(given)]


def joined_content(pieces: list[str | Json]) -> str | list[Json]:
    """A message's content from its texts and image parts: one string, unless there is an image."""
    if all(isinstance(piece, str) for piece in pieces):
        return "\n".join(map(str, pieces))
    return [{"type": "text", "text": piece} if isinstance(piece, str) else piece for piece in pieces]


def call_json(call_id: str, name: str, arguments: str) -> Json:
    """An entry of an assistant's `tool_calls`."""
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
