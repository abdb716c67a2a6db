"""The body of `/v1/responses`, and its translation into a `ChatRequest`."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import Field

from optimum_gen.inputs.defaults import CheckpointDefaults
from optimum_gen.server.bodies import Body
from optimum_gen.server.chat_request import ChatRequest, ChatSettings
from optimum_gen.server.errors import KeyNames
from optimum_gen.server.protocols.responses.items import chat_messages
from optimum_gen.server.protocols.responses.tools import OfferedTools
from optimum_gen.server.responder import Json
from optimum_gen.server.translating import chat_settings, refusal

# The keys that ask for state of a kind that is not kept here, each with what to do in its place.
STATEFUL = {
    "conversation": "Use previous_response_id, or send the whole conversation as input.",
    "prompt": "Send its text as instructions.",
    "background": "Wait for the answer, or stream it.",
    "context_management": 'Shorten the input, or set truncation to "auto".',
}
# What `include` may name besides log-probabilities belongs to tools and ciphers that are not here, so it adds nothing.
LOGPROBS = "message.output_text.logprobs"
KEY_NAMES = KeyNames(
    messages="input",
    max_tokens="max_output_tokens",
    response_format="text.format",
    reasoning_effort="reasoning.effort",
)


class Text(Body):
    """The key `text`, which holds the output format."""

    format: Json = Field(default={"type": "text"})
    verbosity: Literal["low", "medium", "high"] | None = None  # a hint that only OpenAI's models are trained to read


class Reasoning(Body):
    """The key `reasoning`. A summary is never written, since the reasoning itself is returned."""

    effort: str | None = None
    summary: str | None = None
    generate_summary: str | None = None
    context: Literal["auto"] = "auto"  # the chat template decides which earlier reasoning the model sees
    mode: Literal["standard"] = "standard"


class ResponsesBody(Body):
    """The body of `/v1/responses`. Its other keys, such as `temperature`, are checked as `ChatSettings`."""

    input: Any = Field(default=[])
    previous_response_id: str | None = None
    store: bool = True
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
    client_metadata: Any = None

    def chat_request(self, conversation: list[bytes], tools: OfferedTools) -> ChatRequest:
        self._require_supported()
        settings = self._settings()
        output_format = self.text.format
        if output_format in ({}, {"type": "text"}):
            output_format = settings.response_format
        messages = chat_messages(self.instructions, conversation)
        tool_choice = tools.chat_choice(self.tool_choice)
        return ChatRequest(messages, settings, tools.functions, tool_choice, output_format, KEY_NAMES)

    def echoed(self, checkpoint: CheckpointDefaults) -> Json:
        """What a response repeats of its request, besides `tools` and `store`."""
        defaults: Json = {"parallel_tool_calls": True, "metadata": {}}
        defaults |= {name: checkpoint.get(name, 1.0) for name in ("temperature", "top_p")}
        keys = ("instructions", "max_output_tokens", "previous_response_id", "tool_choice", "truncation")
        own = {key: getattr(self, key) for key in keys}
        own |= {"text": {"format": self.text.format}, "reasoning": {"effort": self.reasoning.effort}}
        return own | {key: self.other_keys.get(key, default) for key, default in defaults.items()}

    def _require_supported(self) -> None:
        for key, advice in STATEFUL.items():
            if self.other_keys.get(key):
                raise refusal(key, f"is not supported. {advice}", "unsupported_parameter")
        self.text.require_known("text")
        self.reasoning.require_known("reasoning")

    def _settings(self) -> ChatSettings:
        translated: Json = {"max_tokens": self.max_output_tokens, "reasoning_effort": self.reasoning.effort or None}
        if LOGPROBS in self.include:
            translated |= {"logprobs": True, "top_logprobs": self.top_logprobs}
        other_keys = {key: value for key, value in self.other_keys.items() if key not in STATEFUL}
        return chat_settings(other_keys, translated, KEY_NAMES)
