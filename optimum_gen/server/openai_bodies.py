"""The requests of OpenAI's two generating routes, and which of their parameters are refused."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import Field, field_validator

from optimum_gen.engine.params import MAX_TOP_LOGPROBS, SamplingParams
from optimum_gen.server.bodies import Body, EndStrings
from optimum_gen.server.errors import ApiError
from optimum_gen.server.settings import MAX_MESSAGES

# Accepted with any value: they cannot change what is generated.
WITHOUT_EFFECT = {
    "metadata",
    "parallel_tool_calls",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "user",
}
# Not supported, but many clients send them with a value that asks for nothing.
NEUTRAL_VALUES: dict[str, list[Any]] = {
    "best_of": [1],
    "frequency_penalty": [0],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "logit_bias": [{}],
    "modalities": [["text"]],
    "presence_penalty": [0],
    "response_format": [{"type": "text"}],
    "store": [False],
    "suffix": [""],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
}


class StreamOptions(Body):
    include_usage: bool = False


class SharedBody(Body):
    """The defaults are OpenAI's, whatever the checkpoint's generation config says."""

    model: str | None = None
    n: int = Field(default=1, ge=1)
    temperature: float = Field(default=1.0, ge=0, le=2)
    top_p: float = Field(default=1.0, ge=0, le=1)
    seed: int | None = None
    stop: EndStrings = Field(default=[])
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    # Beyond OpenAI's own parameters, under the names that other open servers use.
    top_k: int = Field(default=0, ge=-1)
    min_p: float = Field(default=0.0, ge=0, le=1)
    repetition_penalty: float = Field(default=1.0, gt=0)
    min_tokens: int = Field(default=0, ge=0)
    ignore_eos: bool = False

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_several(cls, given: Any) -> Any:
        return [given] if isinstance(given, str) else given

    def require_supported(self) -> None:
        for key, value in self.other_keys.items():
            if key not in WITHOUT_EFFECT and value not in NEUTRAL_VALUES.get(key, []):
                raise ApiError(f"{key[:80]} is not supported. Leave it out.", key[:80], code="unsupported_parameter")
        if "" in self.stop:
            raise ApiError("stop may not hold an empty string.", "stop")

    def params(self, budget: int, alternatives: int | None) -> SamplingParams:
        """`alternatives` is None for no log-probabilities."""
        if self.min_tokens > budget:
            raise ApiError(f"min_tokens is {self.min_tokens}, but at most {budget} can be generated.", "min_tokens")
        return SamplingParams(
            max_new_tokens=budget,
            min_new_tokens=self.min_tokens,
            do_sample=self.temperature > 0 and self.top_p > 0,
            temperature=self.temperature,
            top_k=max(self.top_k, 0),
            top_p=self.top_p or 1.0,
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty,
            end_strings=self.stop,
            ignore_eos=self.ignore_eos,
            logprobs=alternatives is not None,
            top_logprobs=alternatives or 0,
        )


class CompletionBody(SharedBody):
    prompt: Any  # checked as it is encoded: a typed union would report an error for every element of a long list
    max_tokens: int | None = Field(default=None, ge=0)
    logprobs: int | None = Field(default=None, ge=0, le=MAX_TOP_LOGPROBS)
    echo: bool = False

    def prompts(self) -> list[Any]:
        """Each is a text or, if it is valid, a list of ids."""
        several = isinstance(self.prompt, list) and self.prompt and isinstance(self.prompt[0], str | list)
        return self.prompt if several else [self.prompt]


class Message(Body):
    role: Literal["system", "developer", "user", "assistant"]
    content: Any
    name: str | None = None

    def for_template(self, label: str) -> dict[str, str]:
        # An earlier answer that is sent back as it came has further keys, all empty.
        for key, value in self.other_keys.items():
            if value:
                raise ApiError(f"{label}.{key[:80]} is not supported.", "messages", code="unsupported_parameter")
        message = {"role": "system" if self.role == "developer" else self.role, "content": self._text(label)}
        return message if self.name is None else message | {"name": self.name}

    def _text(self, label: str) -> str:
        if isinstance(self.content, str):
            return self.content
        if isinstance(self.content, list) and all(map(_is_text_part, self.content)):
            return "\n".join(part["text"] for part in self.content)
        raise ApiError(f"{label}.content must be a string, or a list of parts of type text.", "messages")


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)


class ChatBody(SharedBody):
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    max_tokens: int | None = Field(default=None, ge=1)
    max_completion_tokens: int | None = Field(default=None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=MAX_TOP_LOGPROBS)

    def require_supported(self) -> None:
        super().require_supported()
        if self.top_logprobs and not self.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true.", "top_logprobs")
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise ApiError("max_tokens and max_completion_tokens differ. Give one of them.", "max_tokens")
