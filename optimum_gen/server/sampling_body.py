"""The sampling keys that completions and chats share, and which other keys are accepted or refused."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, create_model

from optimum_gen.inputs.defaults import CheckpointDefaults
from optimum_gen.keywords.declaring import declared
from optimum_gen.keywords.values import MAX_ENTRIES
from optimum_gen.params import MAX_SALT, MAX_TOP_LOGPROBS, SamplingParams
from optimum_gen.server.bodies import Body, EndStrings, Priority
from optimum_gen.server.errors import ApiError, unsupported
from optimum_gen.server.formats import Formatted
from optimum_gen.server.settings import MAX_BAD_WORDS, MAX_END_STRING_LENGTH

# Accepted with any value: they cannot change what is generated.
WITHOUT_EFFECT = {
    "cache_control",
    "cache_prompt",
    "guided_decoding_backend",
    "keep_alive",
    "metadata",
    "parallel_tool_calls",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "request_id",
    "safety_identifier",
    "service_tier",
    "session_id",
    "spaces_between_special_tokens",
    "store",
    "stream_interval",
    "usage",
    "user",
}
# Not supported, but many clients send them with a value that asks for nothing.
NEUTRAL_VALUES: dict[str, list[Any]] = {
    "chat_template": [""],
    "chat_template_kwargs": [{}],
    "documents": [[]],
    "early_stopping": [False],
    "echo": [False],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "length_penalty": [1],
    "logits_processors": [[]],
    "mm_processor_kwargs": [{}],
    "modalities": [["text"]],
    "num_beams": [1],
    "reasoning_effort": ["none"],
    "return_prompt_text": [False],
    "return_tokens_as_token_ids": [False],
    "suffix": [""],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
    "top_logprobs": [0],
    "use_beam_search": [False],
    "verbosity": ["medium"],
    "vllm_xargs": [{}],
}
# What is offered under the first key is not used if the second is "none".
SWITCHES = {"tools": "tool_choice", "functions": "function_call"}
SERVED: dict[str, Any] = {
    name: (each.type, Field(default=each.default, ge=each.least, gt=each.above, le=each.most))
    for name, each in declared(SamplingParams).items()
    if each.served
}
Stop = Annotated[EndStrings, BeforeValidator(lambda given: [given] if isinstance(given, str) else given)]
Word = Annotated[str, Field(min_length=1, max_length=MAX_END_STRING_LENGTH)]


class StreamOptions(Body):
    """How a stream is written. That cannot change the answer, so other keys are ignored."""

    include_usage: bool = False
    continuous_usage_stats: bool = False  # with `include_usage`, every chunk has the usage so far


class SamplingBody(create_model("Served", __base__=Formatted, **SERVED)):  # type: ignore[misc]
    """A body's sampling keys. One that is None comes from the generation config, or else is OpenAI's default."""

    model: str | None = None
    n: int = Field(default=1, ge=1)
    temperature: float | None = Field(default=None, ge=0, le=2)
    top_p: float | None = Field(default=None, ge=0, le=1)
    logit_bias: dict[str, Any] = Field(default={}, max_length=MAX_ENTRIES)
    seed: int | None = None
    stop: Stop = Field(default=[])
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    # Beyond OpenAI's own parameters, under the names that other open servers use.
    top_k: int | None = Field(default=None, ge=-1)
    cache_salt: str | None = Field(default=None, max_length=MAX_SALT)
    priority: Priority = 0
    min_tokens: int | None = Field(default=None, ge=0)
    max_new_tokens: int | None = Field(default=None, ge=1)  # lm-eval sends a task's own beside its default max_tokens
    stop_token_ids: list[int] = Field(default=[], max_length=MAX_ENTRIES)
    allowed_token_ids: list[int] = Field(default=[], max_length=MAX_ENTRIES)
    bad_words: list[Word] = Field(default=[], max_length=MAX_BAD_WORDS)
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    truncate_prompt_tokens: int | None = Field(default=None, ge=-1)
    truncation_side: Literal["left", "right"] = "left"
    prompt_logprobs: int | None = Field(default=None, ge=0, le=MAX_TOP_LOGPROBS)
    return_token_ids: bool = False

    @property
    def scores_prompt(self) -> bool:
        return self.prompt_logprobs is not None and not self.stream

    def require_supported(self) -> None:
        for key, value in self.other_keys.items():
            if not self._asks_for_nothing(key, value):
                raise unsupported(key[:80], key[:80])
        if self.prompt_logprobs and self.stream:
            raise ApiError("prompt_logprobs cannot be streamed.", "prompt_logprobs")
        if self.truncate_prompt_tokens == 0:
            raise ApiError(
                "truncate_prompt_tokens must be at least 1, or -1 for all that fit.", "truncate_prompt_tokens"
            )
        if "" in self.stop:
            raise ApiError("stop may not hold an empty string.", "stop")

    def _asks_for_nothing(self, key: str, value: Any) -> bool:
        if key == "best_of":
            return value in (1, self.n)
        is_off = key in SWITCHES and self.other_keys.get(SWITCHES[key]) == "none"
        return is_off or key in WITHOUT_EFFECT or value in NEUTRAL_VALUES.get(key, [])

    def params(
        self, defaults: CheckpointDefaults, budget: int, alternatives: int | None, shared: SamplingParams
    ) -> SamplingParams:
        """The sampling parameters of one choice. `alternatives` is None for no log-probabilities."""
        if (self.min_tokens or 0) > budget:
            raise ApiError(f"min_tokens is {self.min_tokens}, but at most {budget} can be generated.", "min_tokens")
        samples = defaults.choose("temperature", self.temperature, 1.0) != 0 and self.top_p != 0
        return shared.updated(
            max_new_tokens=budget,
            min_new_tokens=self.min_tokens,
            do_sample=samples,
            temperature=self.temperature,
            top_k=defaults.choose("top_k", 0 if self.top_k == -1 else self.top_k, 0) if samples else 0,
            top_p=self.top_p or None,
            end_strings=self.stop,
            logprobs=alternatives is not None,
            top_logprobs=alternatives or 0,
            eos_alias=False,
            hold_end_strings=True,
            include_end_string=self.include_stop_str_in_output,
            skip_special_tokens=self.skip_special_tokens,
            **{name: getattr(self, name) for name in SERVED},
        )
