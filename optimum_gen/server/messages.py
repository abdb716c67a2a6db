"""A chat's messages, and their way through the chat template. `prepare_chat` also checks the tools."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Literal

from pydantic import Field

from optimum_gen.inputs.images import ImagesTooLongError
from optimum_gen.server.bodies import Body, has_too_many_items
from optimum_gen.server.errors import ApiError, KeyNames, blaming
from optimum_gen.server.images import image_part, without_images_in_results
from optimum_gen.server.request_parser import RequestParser
from optimum_gen.server.settings import MAX_JSON_ITEMS, MAX_MESSAGES
from optimum_gen.text.conversation import Chat

PASSED_ON = ("name", "tool_calls", "function_call", "tool_call_id", "reasoning", "reasoning_content")
# What client libraries add to a message: their own records, hints for a cache, and copies of what other keys hold.
IGNORED = {
    "annotations",
    "cache_control",
    "id",
    "index",
    "metadata",
    "parsed",
    "provider_specific_fields",
    "reasoning_details",
    "status",
    "thinking_blocks",
}


class Message(Body):
    """One turn of a chat."""

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Any = None
    refusal: str | None = None
    name: str | None = None
    tool_calls: list[Any] | None = None
    function_call: Any = None  # OpenAI's older form of one call, which the role `function` answers
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None

    @property
    def calls(self) -> list[Any]:
        return self.tool_calls or ([self.function_call] if self.function_call else [])

    def for_template(self, key: str, index: int) -> dict[str, Any]:
        """The message as templates read it. An error names it as `key[index]`."""
        label = f"{key}[{index}]"
        self.require_known(label, IGNORED)
        if self.calls and self.role != "assistant":
            raise ApiError(f"{label} has tool_calls, which only the assistant makes.", key)
        if self.role == "tool" and self.tool_call_id is None:
            raise ApiError(f"{label} is a tool's result, and needs a tool_call_id.", key)
        message = {"role": self.role, "content": self._content(label, key)}
        return message | {name: getattr(self, name) for name in PASSED_ON if getattr(self, name) is not None}

    def _content(self, label: str, key: str) -> str | list[dict[str, Any]]:
        content = self.content
        if self.role in ("assistant", "function"):
            content = content or self.refusal or ""
        if isinstance(content, str):
            return content
        if isinstance(content, list) and all(self._is_text_part(part) or _is_image_part(part) for part in content):
            return [_read_part(part, f"{label}.content[{index}]") for index, part in enumerate(content)]
        raise ApiError(f"{label}.content must be a string, or a list of parts of type text or image_url.", key)

    def _is_text_part(self, part: Any) -> bool:
        kinds = ("text", "refusal") if self.role == "assistant" else ("text",)
        return isinstance(part, dict) and part.get("type") in kinds and isinstance(part.get(part["type"]), str)


def _is_image_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "image_url"


def _read_part(part: dict[str, Any], label: str) -> dict[str, Any]:
    if _is_image_part(part):
        return image_part(part.get("image_url"), part.get("label") or label)
    return {"type": "text", "text": part[part["type"]]}


def _arguments(messages: list[Message]) -> Iterator[str]:
    for call in (call for message in messages for call in message.calls):
        function = call.get("function", call) if isinstance(call, dict) else None
        if isinstance(function, dict) and isinstance(text := function.get("arguments"), str):
            yield text


class TemplateOptions(Body):
    """The keys that decide a chat's prompt, besides its messages and tools."""

    parallel_tool_calls: bool | None = None
    chat_template_kwargs: Any = None
    reasoning_effort: str | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None


class Conversation(Body):
    """The messages and tools of a body in OpenAI's chat form."""

    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    tools: Any = None
    tool_choice: Any = None


def prepare_chat(
    parser: RequestParser, messages: list[Message], options: TemplateOptions, names: KeyNames, **keywords: Any
) -> Chat:
    """The rendered chat. `keywords` are those of `InputProcessor.chat`, such as the tools."""
    key = names["messages"]
    turns = [message.for_template(key, index) for index, message in enumerate(messages)]
    turns = without_images_in_results(turns, reads_images=parser.processor.vision is not None)
    # Arguments are JSON inside strings, so the count of the body's items has missed them.
    if has_too_many_items(",".join(_arguments(messages)).encode()):
        raise ApiError(f"The calls in {key} have more than {MAX_JSON_ITEMS} JSON keys and values.", key)
    keywords |= {name: getattr(options, name) for name in TemplateOptions.model_fields}
    with blaming(key, names):
        try:
            return parser.processor.chat(turns, label=key, **keywords)
        except ImagesTooLongError as error:
            raise ApiError(str(error), key, code="context_length_exceeded") from error
