"""The request of `/v1/responses`, and the chat request that means the same."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import Field

from optimum_gen.inputs.defaults import CheckpointDefaults
from optimum_gen.server.bodies import Body
from optimum_gen.server.errors import ApiError
from optimum_gen.server.settings import MAX_MESSAGES

Json = dict[str, Any]

STATEFUL = ("previous_response_id", "conversation", "prompt", "store", "background", "context_management")
# What `include` may name besides log-probabilities belongs to tools and ciphers that are not here, so it adds nothing.
LOGPROBS = "message.output_text.logprobs"
# Of the chat route's keys, these would change the answer's form.
CHAT_ONLY = ("messages", "n", "logprobs", "prompt_logprobs", "return_token_ids", "echo")
# The keys that a refusal by the chat route names, as they are called here.
OWN_NAMES = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "response_format": "text.format",
    "reasoning_effort": "reasoning.effort",
}
TEXT_KEYS = {"input_text": "text", "output_text": "text", "reasoning_text": "text", "refusal": "refusal"}


def _unsupported(name: str, advice: str = "Leave it out.") -> ApiError:
    key = name.partition("[")[0].partition(".")[0]
    return ApiError(f"{name} is not supported. {advice}", key, code="unsupported_parameter")


class Text(Body):
    format: Json = Field(default={"type": "text"})
    verbosity: str | None = None


class Reasoning(Body):
    """A summary is never written, since the reasoning itself is returned."""

    effort: str | None = None


class ResponsesBody(Body):
    """Its other keys, such as `temperature`, go to the chat route, which checks them."""

    input: Any
    instructions: str | None = None
    max_output_tokens: int | None = Field(default=None, ge=1)
    tools: list[Json] = Field(default=[])
    tool_choice: Any = "auto"
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    include: list[str] = Field(default=[])
    top_logprobs: int = 0
    truncation: Literal["disabled", "auto"] = "disabled"
    max_tool_calls: int | None = None  # it limits only built-in tools

    def as_chat(self) -> Json:
        for key in STATEFUL:
            if self.other_keys.get(key):
                raise _unsupported(key, "This server keeps no state: send the whole conversation as input.")
        for key in CHAT_ONLY:
            if self.other_keys.get(key) not in (None, False, 1 if key == "n" else None):
                raise _unsupported(key)
        if self.truncation == "auto":
            raise _unsupported("truncation", "Shorten the input, and leave it out.")
        chat = {key: value for key, value in self.other_keys.items() if key not in STATEFUL}
        own = {
            "messages": self._messages(),
            "max_tokens": self.max_output_tokens,
            "tools": [_tool(tool, f"tools[{index}]") for index, tool in enumerate(self.tools)],
            "tool_choice": self.tool_choice if isinstance(self.tool_choice, str) else _tool(self.tool_choice),
            "response_format": _nested(self.text.format, "json_schema"),
            "verbosity": self.text.verbosity,
            "reasoning_effort": self.reasoning.effort,
            "logprobs": LOGPROBS in self.include,
            "top_logprobs": LOGPROBS in self.include and self.top_logprobs,
        }
        if own["response_format"] == {"type": "text"}:
            del own["response_format"]
        return chat | {key: value for key, value in own.items() if value or (key == "tool_choice" and self.tools)}

    def echoed(self, checkpoint: CheckpointDefaults) -> Json:
        """What a response repeats of its request."""
        defaults: Json = {"parallel_tool_calls": True, "metadata": {}}
        defaults |= {name: checkpoint.get(name, 1.0) for name in ("temperature", "top_p")}
        own = self.model_dump(include={"instructions", "max_output_tokens", "tools", "tool_choice", "truncation"})
        own |= {"text": {"format": self.text.format}, "reasoning": {"effort": self.reasoning.effort}, "store": False}
        return own | {key: self.other_keys.get(key, default) for key, default in defaults.items()}

    def _messages(self) -> list[Json]:
        items = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        if not isinstance(items, list) or not 0 < len(items) <= MAX_MESSAGES:
            raise ApiError(f"input must be a string, or a list of 1 to {MAX_MESSAGES} items.", "input")
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for index, item in enumerate(items):
            message = _message(item, f"input[{index}]")
            if messages and _continues(messages[-1], message):
                calls = [*messages[-1].get("tool_calls", []), *message.get("tool_calls", [])]
                messages[-1] |= message | ({"tool_calls": calls} if calls else {})
            else:
                messages.append(message)
        return [each if "tool_calls" in each else {"content": ""} | each for each in messages]


def _continues(last: Json, message: Json) -> bool:
    """The reasoning, the text and the calls of one turn are items of their own, but one message of a chat."""
    return last["role"] == message["role"] == "assistant" and last.keys() & message.keys() <= {"role", "tool_calls"}


def _message(item: Any, label: str) -> Json:
    if not isinstance(item, dict):
        raise ApiError(f"{label} must be an object.", "input")
    kind = item.get("type") or "message"
    if kind == "message":
        if item.get("role") not in ("system", "developer", "user", "assistant"):
            raise ApiError(f"{label}.role must be system, developer, user or assistant.", "input")
        return {"role": item["role"], "content": _text(item.get("content"), f"{label}.content")}
    if kind == "reasoning":
        return {"role": "assistant", "reasoning_content": _text(item.get("content") or "", f"{label}.content")}
    if kind == "function_call":
        function = {key: _string(item, key, label) for key in ("name", "arguments")}
        call = {"id": _string(item, "call_id", label), "type": "function", "function": function}
        return {"role": "assistant", "tool_calls": [call]}
    if kind == "function_call_output":
        content = _text(item.get("output"), f"{label}.output")
        return {"role": "tool", "tool_call_id": _string(item, "call_id", label), "content": content}
    raise _unsupported(f"{label} of type {kind!r:.40}", "Send messages, reasoning, function calls and their outputs.")


def _string(item: Json, key: str, label: str) -> str:
    if not isinstance(value := item.get(key), str):
        raise ApiError(f"{label}.{key} must be a string.", "input")
    return value


def _text(content: Any, label: str) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        texts = [part.get(TEXT_KEYS.get(str(part.get("type")))) for part in content]
        if all(isinstance(text, str) for text in texts):
            return "\n".join(texts)
    raise ApiError(f"{label} must be a string, or a list of parts of type input_text or output_text.", "input")


def _tool(tool: Any, label: str = "tool_choice") -> Json:
    if not isinstance(tool, dict) or tool.get("type") != "function":
        raise _unsupported(f"{label} of another type than function", "Tools run in the client.")
    return _nested(tool, "function")


def _nested(flat: Json, kind: str) -> Json:
    """This route puts beside `type` what the chat route puts under a key of that name."""
    if flat.get("type") != kind:
        return flat
    return {"type": kind, kind: {key: value for key, value in flat.items() if key != "type" and value is not None}}
