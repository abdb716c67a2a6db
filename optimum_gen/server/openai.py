"""`/v1/completions`, and what chats share with it. A whole answer is written as a stream of one piece would be."""

from __future__ import annotations

import itertools
import time
import uuid
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

from pydantic_core import to_json

from optimum_gen.params import SamplingParams
from optimum_gen.results import Score
from optimum_gen.server.bodies import parse
from optimum_gen.server.choices import Choice, ChoiceOutput, finite
from optimum_gen.server.errors import ApiError, blaming
from optimum_gen.server.formats import Formatted
from optimum_gen.server.intake import Exchange, Intake, require_few_logprobs, seeded
from optimum_gen.server.openai_bodies import CompletionBody, SharedBody
from optimum_gen.text.detokenizer import decode
from optimum_gen.text.spelling import Offsets

Json = dict[str, Any]
Scored = list[tuple[int, float, dict[int, float]]]

DEFAULT_COMPLETION_TOKENS = 16
ECHOED_A_TOKEN = 8  # characters, about twice the usual
SPENT = ("messages", "tools", "tool_choice", "chat_template_kwargs", *Formatted.model_fields)  # once the tasks are made
FINISH_REASONS = {"eos": "stop", "end_string": "stop", "length": "length", None: None}


def event(payload: Json) -> bytes:
    return b"data: " + to_json(payload) + b"\n\n"


class OpenAiExchange(Exchange):
    def __init__(self, intake: Intake, body: SharedBody, id_prefix: str, kind: str) -> None:
        self._adapter = intake.adapter_for(body.model)
        model = self._adapter or intake.settings.served_model_name
        body.require_supported()
        self._shared, self._spelling = body.trimmed(*SPENT), intake.spelling
        self._head = {"id": id_prefix + uuid.uuid4().hex, "object": kind, "created": int(time.time()), "model": model}
        self._prompt_tokens = self._completion_tokens = self._cached_tokens = 0

    def answer(self, results: list[ChoiceOutput]) -> bytes:
        return to_json(self.whole(results))

    def events(self, updates: list[ChoiceOutput]) -> bytes:
        return b"".join(map(event, self.chunks(updates)))

    def last_events(self) -> bytes:
        usage = event(self._head | {"choices": [], "usage": self.usage()})
        return (usage if self._shared.stream_options.include_usage else b"") + b"data: [DONE]\n\n"

    def whole(self, results: list[ChoiceOutput]) -> Json:
        choices = [choice for result in results for choice in self._count_and_write(result)]
        return self._head | {"choices": choices, "usage": self.usage()}

    def chunks(self, updates: list[ChoiceOutput]) -> list[Json]:
        head = self._head | {"usage": None} if self._shared.stream_options.include_usage else self._head
        return [head | {"choices": [choice]} for update in updates for choice in self._count_and_write(update)]

    def _kept_tokens(self, intake: Intake, budget: int | None) -> int | None:
        keep, most = self._shared.truncate_prompt_tokens, intake.max_length
        if keep is not None and keep > most:
            raise ApiError(f"truncate_prompt_tokens is {keep}, but the limit is {most}.", "truncate_prompt_tokens")
        return max(most - (1 if budget is None else budget), 1) if keep == -1 else keep

    def _settings(self, intake: Intake, constraint: Json) -> SamplingParams:
        """What is large, or must be checked against the model. It is read once, and all choices share it."""
        settings: Json = {"adapter": self._adapter}
        for key in ("logit_bias", "stop_token_ids", "bad_words"):
            if value := getattr(self._shared, key):
                with blaming(key):  # bad words become tokens here, on a thread that owns a tokenizer
                    settings[key] = getattr(intake.processor.resolve(SamplingParams(**{key: value}), room=1), key)
        with blaming(self.constrained_by):
            return SamplingParams(**settings, **constraint)

    def _plan(self, tasks: list[Choice]) -> None:
        """`tasks` has one entry per prompt."""
        self._prompt_tokens = sum(len(task.prompt) for task in tasks)
        self.choices = seeded([task for task in tasks for _ in range(self._shared.n)], self._shared.seed)
        self.numbers = require_few_logprobs(self.choices, "prompt_logprobs" if self._scores_prompt else "logprobs")

    @property
    def _scores_prompt(self) -> bool:
        return self._shared.prompt_logprobs is not None and not self._shared.stream

    def _prompt_logprobs(self, update: ChoiceOutput) -> list[Json | None]:
        """vLLM's shape. A token's rank is known only if it is among the alternatives."""
        entries: list[Json | None] = [None]
        for token, logprob, likeliest in _scored(
            self.choices[update.choice].prompt, update, self._shared.prompt_logprobs
        ):
            ranks = {each: rank for rank, each in enumerate(likeliest, 1)}
            entries.append(
                {
                    str(each): {
                        "logprob": finite(value),
                        "rank": ranks.get(each),
                        "decoded_token": self._spelling.name(each),
                    }
                    for each, value in ({token: logprob} | likeliest).items()
                }
            )
        return entries

    def _choice(self, update: ChoiceOutput, logprobs: Json | None, **content: Any) -> Json:
        ids = {"token_ids": update.output.token_ids} if self._shared.return_token_ids else {}
        reason = FINISH_REASONS[update.output.finish_reason]
        return {"index": update.choice, **content, **ids, "logprobs": logprobs, "finish_reason": reason}

    def _count_and_write(self, update: ChoiceOutput) -> Iterator[Json]:
        self._completion_tokens += len(update.output.token_ids)
        if update.output.finish_reason and update.choice % self._shared.n == 0:  # a prompt counts once, whatever `n`
            self._cached_tokens += update.output.cached_tokens
        return self._choices(update)

    @abstractmethod
    def _choices(self, update: ChoiceOutput) -> Iterator[Json]:
        """One for a whole answer. In a stream, one per event: none while there is nothing to show."""

    def usage(self) -> Json:
        prompt, completion = self._prompt_tokens, self._completion_tokens
        counts = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
        return counts | {"prompt_tokens_details": {"cached_tokens": self._cached_tokens}}


def _scored(prompt: list[int], update: ChoiceOutput, most: int | None) -> Scored:
    """A prompt's tokens from the second on, with their log-probabilities and at `most` so many alternatives."""
    score = update.prompt_score or Score(0.0, True, [])
    tables = [dict(itertools.islice(each.items(), most)) for each in score.top_logprobs or [{}] * (len(prompt) - 1)]
    return list(zip(prompt[1:], score.token_logprobs, tables, strict=True))


def generated(update: ChoiceOutput) -> Scored:
    """Each new token, with its log-probability and its alternatives."""
    alternatives = update.output.top_logprobs or [{}] * len(update.output.token_ids)
    return list(zip(update.output.token_ids, update.output.logprobs, alternatives, strict=True))


class TextCompletion(OpenAiExchange):
    def __init__(self, intake: Intake, data: bytes) -> None:
        body = parse(CompletionBody, data, intake.settings.max_prompts * intake.max_length)
        self._body = body.trimmed(*SPENT)
        super().__init__(intake, body, "cmpl-", "text_completion")
        if body.max_tokens == 0 and not body.echo:
            raise ApiError("max_tokens must be at least 1, unless echo is true.", "max_tokens")
        prompts = body.prompts()
        intake.require_few(len(prompts), "prompt")
        intake.require_few(len(prompts) * body.n, "n")
        labels = [f"prompt[{index}]" for index in range(len(prompts))] if len(prompts) > 1 else ["prompt"]
        self.constrained_by, constraint = body.constraint()
        asked = body.max_new_tokens or body.max_tokens
        self._keep = self._kept_tokens(intake, DEFAULT_COMPLETION_TOKENS if asked is None else asked)
        settings = self._settings(intake, constraint)
        self._plan([self._task(intake, *each, settings) for each in zip(prompts, labels, strict=True)])
        self._begun: set[int] = set()
        texts = self._texts_to_echo(intake) if body.echo else []
        self._echoes = dict(enumerate(text for text in texts for _ in range(body.n)))  # each is taken when it is sent
        self._offsets = [Offsets(self._spelling, task.prompt) for task in self.choices]

    def _texts_to_echo(self, intake: Intake) -> list[str]:
        """A token may stand for hundreds of characters, and `n` repeats them."""
        settings, texts, size = intake.settings, [], 0
        limit = settings.max_body_size + ECHOED_A_TOKEN * settings.max_prompts * intake.max_length
        for prompt, task in zip(self._body.prompts(), self.choices[:: self._body.n], strict=True):
            is_whole = isinstance(prompt, str) and (not prompt or len(task.prompt) != self._keep)
            texts.append(prompt if is_whole else decode(intake.tokenizer, task.prompt))
            size += len(texts[-1]) * self._body.n
            if size > limit:
                raise ApiError(f"echo would repeat more than the limit of {limit} characters.", "echo")
        return texts

    def _task(self, intake: Intake, given: Any, label: str, settings: SamplingParams) -> Choice:
        body = self._body
        given = [intake.document_start] if given == "" else given
        prompt = intake.encode(given, "prompt", label, body.add_special_tokens, self._keep)
        key = "max_new_tokens" if body.max_new_tokens else "max_tokens"
        budget = intake.budget(prompt, "prompt", body.max_new_tokens or body.max_tokens, key, DEFAULT_COMPLETION_TOKENS)
        with blaming(self.constrained_by):
            params = body.params(intake.processor.defaults, budget, body.logprobs, settings) if budget else None
        asked = (body.logprobs if body.echo else None, body.prompt_logprobs if self._scores_prompt else None)
        alternatives = max((each for each in asked if each is not None), default=None)
        return Choice(prompt, params, body.stream, alternatives, adapter=self._adapter)

    def _choices(self, update: ChoiceOutput) -> Iterator[Json]:
        echo = self._echoes.pop(update.choice, None)
        logprobs = None if self._body.logprobs is None else self._logprobs(update, echo)
        text = (echo or "") + update.output.text
        more: Json = {"prompt_logprobs": self._prompt_logprobs(update)} if self._scores_prompt else {}
        if self._body.return_token_ids and update.choice not in self._begun:
            self._begun.add(update.choice)
            more["prompt_token_ids"] = self.choices[update.choice].prompt
        if text or logprobs or update.output.finish_reason or self._body.return_token_ids:
            yield self._choice(update, logprobs, text=text, **more)

    def _logprobs(self, update: ChoiceOutput, echo: str | None) -> Json:
        first: list[int] = []  # nothing predicts a prompt's first token
        scored, offsets, counter = generated(update), [], self._offsets[update.choice]
        if echo is not None:
            prompt = self.choices[update.choice].prompt
            first, offsets = prompt[:1], counter.of_prompt(prompt, echo)
            scored[:0] = _scored(prompt, update, self._body.logprobs)
        unscored = [None] * len(first)
        return {
            "tokens": [self._spelling.name(token) for token in first + [token for token, _, _ in scored]],
            "token_logprobs": [*unscored, *(finite(logprob) for _, logprob, _ in scored)],
            "top_logprobs": [*unscored, *(self._by_name(*each) for each in scored)],
            "text_offset": offsets + counter.of_generated(list(update.output.token_ids)),
        }

    def _by_name(self, token: int, logprob: float, alternatives: dict[int, float]) -> dict[str, float]:
        """The alternatives and the token itself. Of tokens that are spelled alike, the likeliest is kept."""
        named: dict[str, float] = {}
        for each, value in (*alternatives.items(), (token, logprob)):
            named.setdefault(self._spelling.name(each), finite(value))
        return named
