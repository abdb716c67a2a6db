"""The request of `/v1/chat/completions`. Its tools and template keywords are checked where the chat is prepared."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Literal

from pydantic import Field

from optimum_gen.params import MAX_TOP_LOGPROBS
from optimum_gen.server.bodies import Body, has_too_many_items
from optimum_gen.server.errors import ApiError, blaming
from optimum_gen.server.intake import Intake
from optimum_gen.server.openai_bodies import SharedBody
from optimum_gen.server.settings import MAX_JSON_ITEMS, MAX_MESSAGES
from optimum_gen.text.conversation import Chat

PASSED_ON = ("name", "tool_calls", "tool_call_id", "reasoning", "reasoning_content")


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Any = None
    refusal: str | None = None
    name: str | None = None
    tool_calls: list[Any] | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    parsed: Any = None  # OpenAI's client adds it to an answer, beside the content that it was read from

    def for_template(self, label: str) -> dict[str, Any]:
        self.require_known(label)
        if self.tool_calls and self.role != "assistant":
            raise ApiError(f"{label} has tool_calls, which only the assistant makes.", "messages")
        if self.role == "tool" and self.tool_call_id is None:
            raise ApiError(f"{label} is a tool's result, and needs a tool_call_id.", "messages")
        message = {"role": self.role, "content": self._content(label)}
        return message | {key: getattr(self, key) for key in PASSED_ON if getattr(self, key) is not None}

    def _content(self, label: str) -> str | list[dict[str, str]]:
        content = self.content or self.refusal or "" if self.role == "assistant" else self.content
        if isinstance(content, str):
            return content
        if isinstance(content, list) and all(map(self._is_text_part, content)):
            return [{"type": "text", "text": part[part["type"]]} for part in content]
        raise ApiError(f"{label}.content must be a string, or a list of parts of type text.", "messages")

    def _is_text_part(self, part: Any) -> bool:
        kinds = ("text", "refusal") if self.role == "assistant" else ("text",)
        return isinstance(part, dict) and part.get("type") in kinds and isinstance(part.get(part["type"]), str)


def _arguments(messages: list[Message]) -> Iterator[str]:
    for call in (call for message in messages for call in message.tool_calls or ()):
        function = call.get("function", call) if isinstance(call, dict) else None
        if isinstance(function, dict) and isinstance(text := function.get("arguments"), str):
            yield text


class Conversation(Body):
    """The keys that decide a chat's prompt."""

    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    tools: Any = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: Any = None
    reasoning_effort: str | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    def chat(self, intake: Intake, **more: Any) -> Chat:
        messages = [message.for_template(f"messages[{index}]") for index, message in enumerate(self.messages)]
        if has_too_many_items(",".join(_arguments(self.messages)).encode()):  # as texts, they have not been counted
            raise ApiError(f"The calls in messages have more than {MAX_JSON_ITEMS} JSON keys and values.", "messages")
        keywords = {key: getattr(self, key) for key in Conversation.model_fields if key != "messages"}
        with blaming("messages"):
            return intake.processor.chat(messages, label="messages", **keywords, **more)


class ChatBody(SharedBody, Conversation):
    max_tokens: int | None = Field(default=None, ge=1)
    max_completion_tokens: int | None = Field(default=None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=MAX_TOP_LOGPROBS)
    add_special_tokens: bool = False
    include_reasoning: bool = True

    def require_supported(self) -> None:
        super().require_supported()
        if self.top_logprobs and not self.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true.", "top_logprobs")
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise ApiError("max_tokens and max_completion_tokens differ. Give one of them.", "max_tokens")
