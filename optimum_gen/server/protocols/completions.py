"""OpenAI's `/v1/completions`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from pydantic import Field, model_validator

from optimum_gen.params import MAX_TOP_LOGPROBS, SamplingParams
from optimum_gen.server.bodies import parse
from optimum_gen.server.choices import Choice, ChoiceOutput, ScoredToken, finite
from optimum_gen.server.errors import ApiError, KeyNames, blaming
from optimum_gen.server.generation import Generation, shared_params, truncation
from optimum_gen.server.openai_format import OpenAiResponder
from optimum_gen.server.request_parser import RequestParser
from optimum_gen.server.responder import Json, Route
from optimum_gen.server.sampling_body import SamplingBody
from optimum_gen.text.detokenizer import decode
from optimum_gen.text.spelling import Offsets

DEFAULT_MAX_TOKENS = 16
ECHOED_PER_TOKEN = 8  # characters, about twice the usual
FINISH_REASONS = {"eos": "stop", "end_string": "stop", "length": "length", None: None}


class CompletionBody(SamplingBody):
    """The body of `/v1/completions`."""

    prompt: Any  # checked as it is encoded: a typed union would report an error for every element of a long list
    max_tokens: int | None = Field(default=None, ge=0)
    logprobs: int | None = Field(default=None, ge=0, le=MAX_TOP_LOGPROBS)
    echo: bool = False
    add_special_tokens: bool = True

    @model_validator(mode="before")
    @classmethod
    def _null_starts_a_document(cls, given: dict[str, Any]) -> dict[str, Any]:
        return given | {"prompt": ""} if given.get("prompt", "") is None else given

    @property
    def asked_tokens(self) -> int | None:
        return self.max_new_tokens or self.max_tokens

    def prompts(self) -> list[Any]:
        """Each is a string or, if it is valid, a list of ids."""
        several = isinstance(self.prompt, list) and self.prompt and isinstance(self.prompt[0], str | list)
        return self.prompt if several else [self.prompt]


class CompletionResponder(OpenAiResponder):
    """Writes each choice's text, behind its prompt if that is echoed."""

    def __init__(self, parser: RequestParser, data: bytes) -> None:
        body = parse(CompletionBody, data, parser.settings.max_prompts * parser.max_length)
        self._body = body.trimmed(*body.FORMAT_KEYS)
        self._generation = Generation(parser, body)
        body.require_supported()
        if body.max_tokens == 0 and not body.echo:
            raise ApiError("max_tokens must be at least 1, unless echo is true.", "max_tokens")
        prompts = body.prompts()
        parser.require_few(len(prompts), "prompt")
        parser.require_few(len(prompts) * body.n, "n")
        self.constrained_by, constraint = body.constraint(body.response_format, KeyNames())
        new_tokens = DEFAULT_MAX_TOKENS if body.asked_tokens is None else body.asked_tokens
        self._truncation = truncation(parser, body, new_tokens)
        shared = shared_params(parser, body, constraint, self.constrained_by)
        one_per_prompt = []
        for index, prompt in enumerate(prompts):
            label = f"prompt[{index}]" if len(prompts) > 1 else "prompt"
            one_per_prompt.append(self._choice(parser, prompt, label, shared))
        self._generation.plan(body, one_per_prompt)
        super().__init__(self._generation, body, "cmpl-", "text_completion")

        echoes = self._prompts_to_echo(parser) if body.echo else []
        self._echoes = dict(enumerate(echo for echo in echoes for _ in range(body.n)))  # by choice, until it is sent
        self._offsets = [Offsets(self._spelling, choice.prompt) for choice in self.choices]
        self._begun: set[int] = set()  # the choices whose prompt ids have been written

    def _choice(self, parser: RequestParser, given: Any, label: str, shared: SamplingParams) -> Choice:
        body = self._body
        if given == "":
            given = [parser.document_start]
        prompt = parser.encode(given, "prompt", label, body.add_special_tokens, self._truncation)
        budget = parser.budget(prompt, "prompt", body.asked_tokens, DEFAULT_MAX_TOKENS)
        with blaming(self.constrained_by):
            params = body.params(parser.processor.defaults, budget, body.logprobs, shared) if budget else None
        for_echo = body.logprobs if body.echo else None
        for_scores = body.prompt_logprobs if body.scores_prompt else None
        alternatives = max((each for each in (for_echo, for_scores) if each is not None), default=None)
        return Choice(prompt, params, body.stream, alternatives, adapter=self._generation.adapter)

    def _prompts_to_echo(self, parser: RequestParser) -> list[str]:
        """Each prompt as a string. They are limited, since a token may stand for hundreds of characters."""
        settings = parser.settings
        limit = settings.max_body_size + ECHOED_PER_TOKEN * settings.max_prompts * parser.max_length
        keep = self._truncation.keep if self._truncation else None
        echoes = []
        size = 0
        for prompt, choice in zip(self._body.prompts(), self.choices[:: self._body.n], strict=True):
            is_whole = isinstance(prompt, str) and (not prompt or len(choice.prompt) != keep)
            echoes.append(prompt if is_whole else decode(parser.tokenizer, choice.prompt))
            size += len(echoes[-1]) * self._body.n
            if size > limit:
                raise ApiError(f"echo would repeat more than the limit of {limit} characters.", "echo")
        return echoes

    def _write_choices(self, choice_output: ChoiceOutput) -> Iterator[Json]:
        self._generation.count(choice_output)
        index, output = choice_output.choice, choice_output.output
        echo = self._echoes.pop(index, None)
        logprobs = None if self._body.logprobs is None else self._logprobs(choice_output, echo)
        fields: Json = {"text": (echo or "") + output.text}
        if self._body.scores_prompt:
            fields["prompt_logprobs"] = self._prompt_logprobs(choice_output, self._body.prompt_logprobs)
        if self._body.return_token_ids and index not in self._begun:
            self._begun.add(index)
            fields["prompt_token_ids"] = self.choices[index].prompt
        if fields["text"] or logprobs or output.finish_reason or self._body.return_token_ids:
            yield self._choice_json(choice_output, logprobs, FINISH_REASONS[output.finish_reason], **fields)

    def _logprobs(self, choice_output: ChoiceOutput, echo: str | None) -> Json:
        counter = self._offsets[choice_output.choice]
        scored = choice_output.scored_tokens()
        unscored: list[int] = []  # nothing predicts a prompt's first token
        offsets: list[int] = []
        if echo is not None:
            prompt = self.choices[choice_output.choice].prompt
            unscored = prompt[:1]
            offsets = counter.of_prompt(prompt, echo)
            scored = choice_output.scored_prompt(prompt, self._body.logprobs) + scored
        blanks = [None for _ in unscored]
        return {
            "tokens": [self._spelling.name(token) for token in unscored + [each.token for each in scored]],
            "token_logprobs": [*blanks, *(finite(each.logprob) for each in scored)],
            "top_logprobs": [*blanks, *map(self._by_name, scored)],
            "text_offset": offsets + counter.of_generated(list(choice_output.output.token_ids)),
        }

    def _by_name(self, scored: ScoredToken) -> dict[str, float]:
        """The alternatives and the token itself. Of tokens that are spelled alike, the likeliest is kept."""
        named: dict[str, float] = {}
        for token, logprob in (*scored.alternatives.items(), (scored.token, scored.logprob)):
            named.setdefault(self._spelling.name(token), finite(logprob))
        return named


ROUTE = Route("POST", "/v1/completions", CompletionResponder)
