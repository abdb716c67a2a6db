"""What `Generator` returns."""

from dataclasses import dataclass, field
from typing import Literal

FinishReason = Literal["eos", "end_string", "length"]


@dataclass(frozen=True)
class Completion:
    """One prompt's continuation. Log-probabilities are the model's own, before penalties and temperature."""

    text: str
    token_ids: list[int]
    prompt_token_ids: list[int]
    finish_reason: FinishReason
    logprobs: list[float] | None = None
    top_logprobs: list[dict[int, float]] | None = None
    cached_tokens: int = field(default=0, compare=False)  # of the prompt, which were not read again


@dataclass(frozen=True)
class Score:
    """How likely a continuation is after its context. The lists have one entry per token of the continuation."""

    logprob: float
    is_greedy: bool
    token_logprobs: list[float]
    top_logprobs: list[dict[int, float]] | None = None
