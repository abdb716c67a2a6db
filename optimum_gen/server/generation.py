"""The steps from a `SamplingBody` to choices, which completions and chats share, and the count of their tokens."""

from dataclasses import dataclass, replace
from typing import Any

from optimum_gen.params import SamplingParams
from optimum_gen.server.choices import Choice, ChoiceOutput
from optimum_gen.server.errors import ApiError, blaming
from optimum_gen.server.request_parser import RequestParser, Truncation, require_few_logprobs, seeded
from optimum_gen.server.sampling_body import SamplingBody


@dataclass
class Usage:
    """The tokens of one answer so far. A prompt counts once, however many choices it has."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0  # a part of `completion_tokens`

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


class Generation:
    """One request's model, choices and usage, in no protocol's form. `plan` fills in the choices."""

    def __init__(self, parser: RequestParser, body: SamplingBody) -> None:
        self.adapter = parser.adapter_for(body.model)
        self.model = self.adapter or parser.settings.served_model_name
        self.spelling = parser.spelling
        self.choices: list[Choice] = []
        self.max_numbers = 0
        self.usage = Usage()
        self._choices_per_prompt = body.n
        self._reasoning_tokens: dict[int, int] = {}  # by choice

    def plan(self, body: SamplingBody, one_per_prompt: list[Choice]) -> None:
        """Give each prompt its `n` choices, and each choice its seed."""
        self.usage.prompt_tokens = sum(len(choice.prompt) for choice in one_per_prompt)
        repeated = [replace(choice, priority=body.priority) for choice in one_per_prompt for _ in range(body.n)]
        self.choices = seeded(repeated, body.seed)
        key = "prompt_logprobs" if body.scores_prompt else "logprobs"
        self.max_numbers = require_few_logprobs(self.choices, key)

    def count(self, choice_output: ChoiceOutput) -> None:
        """Add an output to the usage."""
        output = choice_output.output
        self.usage.completion_tokens += len(output.token_ids)
        self.usage.reasoning_tokens += output.reasoning_tokens - self._reasoning_tokens.get(choice_output.choice, 0)
        self._reasoning_tokens[choice_output.choice] = output.reasoning_tokens
        is_first_of_prompt = choice_output.choice % self._choices_per_prompt == 0
        if output.finish_reason and is_first_of_prompt:
            self.usage.cached_tokens += output.cached_tokens


def truncation(parser: RequestParser, body: SamplingBody, budget: int | None) -> Truncation | None:
    """How the request's prompts are truncated, if they are."""
    key, keep = "truncate_prompt_tokens", body.truncate_prompt_tokens
    if keep is None:
        return None
    if keep == -1:  # all that fit
        keep = parser.max_length - (1 if budget is None else budget)
        if keep < 1:
            raise ApiError(f"{key} is -1, but {budget} new tokens leave no room within {parser.max_length}.", key)
    elif keep > parser.max_length:
        raise ApiError(f"{key} is {keep}, but the limit is {parser.max_length}.", key)
    return Truncation(keep, body.truncation_side)


def shared_params(
    parser: RequestParser, body: SamplingBody, constraint: dict[str, Any], constrained_by: str | None
) -> SamplingParams:
    """The settings that are large, or must be checked against the model. All choices share one copy of them."""
    fields: dict[str, Any] = {"adapter": parser.adapter_for(body.model)}
    for key in ("logit_bias", "stop_token_ids", "allowed_token_ids", "bad_words"):
        if value := getattr(body, key):
            with blaming(key):  # bad words become tokens here, on a thread that owns a tokenizer
                resolved = parser.processor.resolve(SamplingParams(**{key: value}), room=1)
            fields[key] = getattr(resolved, key)
    with blaming(constrained_by):
        return SamplingParams(**fields, **constraint)
