"""The body of a Messages request, and its translation into a chat."""

from __future__ import annotations

import base64
import itertools
from typing import Any, Literal

from pydantic import Field
from pydantic_core import to_json

from optimum_gen.server.bodies import Body
from optimum_gen.server.chat_request import ChatRequest, ChatSettings
from optimum_gen.server.errors import KeyNames, unsupported
from optimum_gen.server.images import UNREADABLE_RESULT, image_part
from optimum_gen.server.messages import Message
from optimum_gen.server.responder import Json
from optimum_gen.server.settings import MAX_MESSAGES
from optimum_gen.server.translating import (
    call_json,
    chat_settings,
    joined_content,
    labelled_objects,
    refusal,
    string_in,
    unsupported_type,
)

KEY_NAMES = KeyNames(
    stop="stop_sequences",
    response_format="output_config.format",
    reasoning_effort="output_config.effort",
    thinking_token_budget="thinking.budget_tokens",
)
# Accepted with any value: they cannot change what is generated.
WITHOUT_EFFECT = {
    "anthropic_beta",
    "anthropic_version",
    "betas",
    "billing_policy",
    "cache_control",
    "diagnostics",
    "inference_geo",
    "speed",
}
# The tool runner of Anthropic's SDK asks for a thread. At this code, it sends whole conversations instead.
NO_THREADS = "thread_unsupported_request"
# The variables by which chat templates switch reasoning on and off.
THINKING_SWITCHES = ("enable_thinking", "thinking")
# Claude Code starts its system prompt with this line. It differs between requests, and would defeat the prefix cache.
# Claude Code starts its system prompt with this line. It differs between requests, and would defeat prefix caching.
BILLING_LINE = "x-anthropic-billing-header:"
# With `display: "omitted"`, the signature is this and the reasoning in base64, so that the next turn gets it back.
CARRIED_REASONING = "reasoning:"


class Turn(Body):
    """An entry of `messages`."""

    role: Literal["user", "assistant", "system"]
    content: Any


class Thinking(Body):
    """The key `thinking`."""

    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = Field(default=None, ge=0)
    # The reasoning itself stands for its summary. Nothing shorter is written, so the other values all omit it.
    display: Literal["summarized", "omitted", "updates", "titles"] = "summarized"
    block_binding: Any = None  # it concerns signatures, which are not checked


class ToolChoice(Body):
    """The key `tool_choice`."""

    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False

    def for_chat(self) -> str | Json:
        self.require_known("tool_choice")
        if self.type != "tool":
            return "required" if self.type == "any" else self.type
        if self.name is None:
            raise refusal("tool_choice.name", "must be a string.")
        return {"type": "function", "function": {"name": self.name}}


class OutputConfig(Body):
    """The key `output_config`."""

    effort: str | None = None
    format: Json | None = None


class ContextManagement(Body):
    """The key `context_management`. Nothing is edited here, so it may only ask to keep everything."""

    edits: list[Json] = Field(default=[])

    def require_no_effect(self) -> None:
        self.require_known("context_management")
        for index, edit in enumerate(self.edits):
            keeps_all = edit.get("keep") in ("all", {"type": "all"})
            if not (keeps_all and str(edit.get("type")).startswith("clear_thinking")):
                raise unsupported(f"context_management.edits[{index}]", "context_management")


class MessagesBody(Body):
    """The body of both routes. Its other keys, such as `max_tokens` and `top_k`, are checked as `ChatSettings`."""

    messages: list[Turn] = Field(min_length=1, max_length=MAX_MESSAGES)
    system: Any = ""
    tools: list[Json] = Field(default=[])
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking | None = None
    stop_sequences: Any = None
    output_config: OutputConfig = OutputConfig()
    output_format: Json | None = None  # the older place of `output_config.format`
    context_management: ContextManagement = ContextManagement()
    thread: Json | None = None

    def chat_request(self) -> ChatRequest:
        if self.thread is not None:
            raise refusal("thread", "is not supported. Send the whole conversation as messages.", NO_THREADS)
        self.context_management.require_no_effect()
        self.output_config.require_known("output_config")
        messages = self._messages()
        last = messages[-1]
        is_prefilled = last.role == "assistant" and bool(last.content) and not last.tool_calls
        settings = self._settings(is_prefilled)
        tools = [_tool(tool, label) for label, tool in labelled_objects(self.tools, "tools")]
        output_format = self.output_config.format or self.output_format or settings.response_format
        return ChatRequest(messages, settings, tools, self.tool_choice.for_chat(), output_format, KEY_NAMES)

    def _settings(self, is_prefilled: bool) -> ChatSettings:
        translated: Json = {
            "stop": self.stop_sequences,
            "reasoning_effort": self.output_config.effort,
            "continue_final_message": is_prefilled or None,
            "parallel_tool_calls": False if self.tool_choice.disable_parallel_tool_use else None,
        }
        thinks = self.thinking is not None and self.thinking.type != "disabled"
        if self.thinking is not None:
            self.thinking.require_known("thinking")
            translated["thinking_token_budget"] = self.thinking.budget_tokens if thinks else 0
        # Some models reason whatever their template is told. A client that did not ask expects the text to come first.
        translated["include_reasoning"] = thinks
        variables = self.other_keys.get("chat_template_kwargs", {})
        if isinstance(variables, dict):
            translated["chat_template_kwargs"] = dict.fromkeys(THINKING_SWITCHES, thinks) | variables
        other_keys = {key: value for key, value in self.other_keys.items() if key not in WITHOUT_EFFECT}
        return chat_settings(other_keys, translated, KEY_NAMES)

    def _messages(self) -> list[Message]:
        messages = _system_messages(_blocks(self.system, "system"))
        # As at Anthropic, consecutive turns of one role are one turn.
        for role, turns in itertools.groupby(enumerate(self.messages), key=lambda each: each[1].role):
            blocks = []
            for index, turn in turns:
                turn.require_known(f"messages[{index}]")
                blocks += _blocks(turn.content, f"messages[{index}].content")
            messages += TRANSLATORS[role](blocks)
        if messages and messages[-1] == {"role": "assistant", "content": ""}:  # a prefill of nothing
            messages.pop()
        if not 0 < len(messages) <= MAX_MESSAGES:
            raise refusal("messages", f"must make 1 to {MAX_MESSAGES} messages, where each tool result counts as one.")
        return [Message.model_validate(message) for message in messages]


Blocks = list[tuple[str, Json]]  # each behind its label


def _blocks(content: Any, label: str) -> Blocks:
    if isinstance(content, str):
        return [(label, {"type": "text", "text": content})]
    return labelled_objects(content, label)


def _text(block: Json, label: str) -> str:
    if block.get("type") != "text":
        advice = "Send text, an assistant's thinking and tool_use, and a user's image and tool_result."
        raise unsupported_type(label, block.get("type"), advice)
    return string_in(block, "text", label)


def _system_messages(blocks: Blocks) -> list[Json]:
    texts = [_text(block, label) for label, block in blocks]
    if texts and texts[0].startswith(BILLING_LINE):
        texts[0] = texts[0].partition("\n")[2]
    content = "\n".join(filter(None, texts))
    return [{"role": "system", "content": content}] if content else []


def _user_messages(blocks: Blocks) -> list[Json]:
    """A message for each tool result, and then one for the user's own words."""
    results, pieces = [], []
    for label, block in blocks:
        if block.get("type") == "tool_result":
            results.append(_tool_result(block, label))
        else:
            pieces.append(_text_or_image(block, label))
    if results and not any(pieces):
        return results
    return [*results, {"role": "user", "content": joined_content(pieces)}]


def _text_or_image(block: Json, label: str) -> str | Json:
    if block.get("type") != "image":
        return _text(block, label)
    source, source_label = block.get("source"), f"{label}.source"
    if not isinstance(source, dict):
        raise refusal(source_label, "must be an object.")
    if source.get("type") == "url":
        return image_part(string_in(source, "url", source_label), label)
    if source.get("type") != "base64":
        raise unsupported_type(source_label, source.get("type"), "Send base64 or url.")
    return image_part(f"data:;base64,{string_in(source, 'data', source_label)}", label)  # the bytes tell the format


def _tool_result(result: Json, label: str) -> Json:
    pieces: list[str | Json] = []
    for inner_label, block in _blocks(result.get("content") or "", f"{label}.content"):
        if block.get("type") == "document":
            pieces.append(UNREADABLE_RESULT)
        elif block.get("type") == "tool_reference":  # the model has been shown every tool already
            pieces.append(string_in(block, "tool_name", inner_label))
        else:
            pieces.append(_text_or_image(block, inner_label))
    if result.get("is_error"):  # templates have no place for the flag
        has_words = pieces and isinstance(pieces[0], str)
        pieces.insert(0, f"Error: {pieces.pop(0) if has_words else ''}")
    content = joined_content(pieces)
    return {"role": "tool", "tool_call_id": string_in(result, "tool_use_id", label), "content": content}


def _assistant_messages(blocks: Blocks) -> list[Json]:
    thoughts, texts, calls = [], [], []
    for label, block in blocks:
        kind = block.get("type")
        if kind == "thinking":
            thoughts.append(_reasoning(block, label))
        elif kind == "tool_use":
            if not isinstance(block.get("input"), dict):
                raise refusal(f"{label}.input", "must be an object.")
            arguments = to_json(block["input"], inf_nan_mode="null").decode()
            calls.append(call_json(string_in(block, "id", label), string_in(block, "name", label), arguments))
        elif kind != "redacted_thinking":  # which only Anthropic can read
            texts.append(_text(block, label))
    message: Json = {"role": "assistant", "content": "".join(texts)}
    if any(thoughts):
        message["reasoning_content"] = "\n".join(thoughts)
    if calls:
        message["tool_calls"] = calls
    return [message]


def _reasoning(block: Json, label: str) -> str:
    signature = string_in(block, "signature", label, default="")
    if signature.startswith(CARRIED_REASONING):
        try:
            return base64.b64decode(signature.removeprefix(CARRIED_REASONING), validate=True).decode()
        except ValueError as error:
            raise refusal(f"{label}.signature", "is damaged. Send it back as it came.") from error
    return string_in(block, "thinking", label)


TRANSLATORS = {"system": _system_messages, "user": _user_messages, "assistant": _assistant_messages}


def _tool(tool: Json, label: str) -> Json:
    if tool.get("type") not in (None, "custom"):
        raise unsupported_type(label, tool["type"], "Give each tool an input_schema, and run it in the client.")
    description = string_in(tool, "description", label, default="")
    if examples := tool.get("input_examples"):
        description += f"\nExamples of its arguments: {to_json(examples).decode()}"
    function = {
        "name": tool.get("name"),
        "description": description or None,
        "parameters": tool.get("input_schema"),
        "strict": tool.get("strict"),
    }
    return {"type": "function", "function": function}
