"""The requests of OpenAI's two generating routes, and which of their parameters are refused."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, create_model, model_validator

from optimum_gen.keywords.declaring import declared
from optimum_gen.params import FALLBACKS, MAX_SALT, MAX_TOP_LOGPROBS, SamplingParams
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
    "frequency_penalty": [0],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "logit_bias": [{}],
    "modalities": [["text"]],
    "num_beams": [1],
    "presence_penalty": [0],
    "reasoning_effort": ["none"],
    "response_format": [{"type": "text"}],
    "store": [False],
    "suffix": [""],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
    "verbosity": ["medium"],
}
# What is offered under the first key is not used if the second is "none".
SWITCHES = {"tools": "tool_choice", "functions": "function_call"}
SERVED: dict[str, Any] = {
    name: (each.type, Field(default=FALLBACKS.get(name, each.default), ge=each.least, gt=each.above, le=each.most))
    for name, each in declared(SamplingParams).items()
    if each.served
}
Stop = Annotated[EndStrings, BeforeValidator(lambda given: [given] if isinstance(given, str) else given)]


def _unsupported(name: str, key: str) -> ApiError:
    return ApiError(f"{name} is not supported. Leave it out.", key, code="unsupported_parameter")


class StreamOptions(Body):
    include_usage: bool = False
    include_obfuscation: bool = False  # asks for padding, which cannot change the text


class SharedBody(create_model("Served", __base__=Body, **SERVED)):  # type: ignore[misc]
    """The defaults are OpenAI's, whatever the checkpoint's generation config says."""

    model: str | None = None
    n: int = Field(default=1, ge=1)
    temperature: float = Field(default=1.0, ge=0, le=2)
    top_p: float = Field(default=1.0, ge=0, le=1)
    seed: int | None = None
    stop: Stop = Field(default=[])
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    # Beyond OpenAI's own parameters, under the names that other open servers use.
    top_k: int = Field(default=0, ge=-1)
    cache_salt: str | None = Field(default=None, max_length=MAX_SALT)
    min_tokens: int = Field(default=0, ge=0)
    max_new_tokens: int | None = Field(default=None, ge=1)  # lm-eval sends a task's own beside its default max_tokens

    def require_supported(self) -> None:
        for key, value in self.other_keys.items():
            if not self._asks_for_nothing(key, value):
                raise _unsupported(key[:80], key[:80])
        for key in self.stream_options.other_keys:
            raise _unsupported(f"stream_options.{key[:80]}", "stream_options")
        if self.stream_options.model_fields_set and not self.stream:
            raise ApiError("stream_options needs stream to be true.", "stream_options")
        if "" in self.stop:
            raise ApiError("stop may not hold an empty string.", "stop")

    def _asks_for_nothing(self, key: str, value: Any) -> bool:
        if key == "best_of":
            return value in (1, self.n)
        is_off = key in SWITCHES and self.other_keys.get(SWITCHES[key]) == "none"
        return is_off or key in WITHOUT_EFFECT or value in NEUTRAL_VALUES.get(key, [])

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
            end_strings=self.stop,
            logprobs=alternatives is not None,
            top_logprobs=alternatives or 0,
            eos_alias=False,
            hold_end_strings=True,
            is_chat=isinstance(self, ChatBody),
            **{name: getattr(self, name) for name in SERVED},
        )


class CompletionBody(SharedBody):
    prompt: Any  # checked as it is encoded: a typed union would report an error for every element of a long list
    max_tokens: int | None = Field(default=None, ge=0)
    logprobs: int | None = Field(default=None, ge=0, le=MAX_TOP_LOGPROBS)
    echo: bool = False

    @model_validator(mode="before")
    @classmethod
    def _null_starts_a_document(cls, given: dict[str, Any]) -> dict[str, Any]:
        return given | {"prompt": ""} if given.get("prompt", "") is None else given

    def prompts(self) -> list[Any]:
        """Each is a text or, if it is valid, a list of ids."""
        several = isinstance(self.prompt, list) and self.prompt and isinstance(self.prompt[0], str | list)
        return self.prompt if several else [self.prompt]


class Message(Body):
    role: Literal["system", "developer", "user", "assistant"]
    content: Any = None
    refusal: str | None = None
    name: str | None = None

    def for_template(self, label: str) -> dict[str, Any]:
        # An earlier answer that is sent back as it came has further keys, all empty.
        for key, value in self.other_keys.items():
            if value:
                raise _unsupported(f"{label}.{key[:80]}", "messages")
        message = {"role": "system" if self.role == "developer" else self.role, "content": self._content(label)}
        return message if self.name is None else message | {"name": self.name}

    def _content(self, label: str) -> str | list[dict[str, str]]:
        content = self.content or self.refusal if self.role == "assistant" and self.refusal else self.content
        if isinstance(content, str):
            return content
        if isinstance(content, list) and all(map(self._is_text_part, content)):
            return [{"type": "text", "text": part[part["type"]]} for part in content]
        raise ApiError(f"{label}.content must be a string, or a list of parts of type text.", "messages")

    def _is_text_part(self, part: Any) -> bool:
        kinds = ("text", "refusal") if self.role == "assistant" else ("text",)
        return isinstance(part, dict) and part.get("type") in kinds and isinstance(part.get(part["type"]), str)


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
