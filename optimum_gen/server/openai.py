"""`/v1/completions` and `/v1/chat/completions`. A whole answer is written as a stream of one piece would be."""

from __future__ import annotations

import time
import uuid
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

from pydantic_core import to_json

from optimum_gen.server.bodies import parse
from optimum_gen.server.errors import ApiError
from optimum_gen.server.intake import Exchange, Intake, require_few_logprobs, seeded
from optimum_gen.server.openai_bodies import ChatBody, CompletionBody, SharedBody
from optimum_gen.server.tasks import Task, Update, finite
from optimum_gen.text.detokenizer import decode
from optimum_gen.text.spelling import Offsets

Json = dict[str, Any]

DEFAULT_COMPLETION_TOKENS = 16
ECHOED_A_TOKEN = 8  # characters, about twice the usual
FINISH_REASONS = {"eos": "stop", "end_string": "stop", "length": "length", None: None}


def event(payload: Json) -> bytes:
    return b"data: " + to_json(payload) + b"\n\n"


def require_model(asked: str | None, served: str) -> None:
    if asked not in (None, served):
        message = f"The model {asked!r:.100} is not served here. This server has {served!r}."
        raise ApiError(message, "model", status=404, code="model_not_found")


class _OpenAiExchange(Exchange):
    def __init__(self, intake: Intake, body: SharedBody, id_prefix: str, kind: str) -> None:
        model = intake.settings.served_model_name
        require_model(body.model, model)
        body.require_supported()
        self._shared, self._spelling = body.trimmed("messages"), intake.spelling
        self._head = {"id": id_prefix + uuid.uuid4().hex, "object": kind, "created": int(time.time()), "model": model}
        self._prompt_tokens = self._completion_tokens = self._cached_tokens = 0

    def answer(self, results: list[Update]) -> bytes:
        choices = [choice for result in results for choice in self._count_and_write(result)]
        return to_json(self._head | {"choices": choices, "usage": self._usage()})

    def events(self, updates: list[Update]) -> bytes:
        head = self._head | {"usage": None} if self._shared.stream_options.include_usage else self._head
        choices = (choice for update in updates for choice in self._count_and_write(update))
        return b"".join(event(head | {"choices": [choice]}) for choice in choices)

    def last_events(self) -> bytes:
        usage = event(self._head | {"choices": [], "usage": self._usage()})
        return (usage if self._shared.stream_options.include_usage else b"") + b"data: [DONE]\n\n"

    def _plan(self, tasks: list[Task]) -> None:
        """`tasks` has one entry per prompt."""
        self._prompt_tokens = sum(len(task.prompt) for task in tasks)
        self.tasks = seeded([task for task in tasks for _ in range(self._shared.n)], self._shared.seed)
        self.numbers = require_few_logprobs(self.tasks, "logprobs")

    def _count_and_write(self, update: Update) -> Iterator[Json]:
        self._completion_tokens += len(update.token_ids)
        if update.finish_reason and update.choice % self._shared.n == 0:  # a prompt counts once, whatever `n`
            self._cached_tokens += update.cached_tokens
        return self._choices(update)

    @abstractmethod
    def _choices(self, update: Update) -> Iterator[Json]:
        """One for a whole answer. In a stream, one per event: none while there is nothing to show."""

    def _usage(self) -> Json:
        prompt, completion = self._prompt_tokens, self._completion_tokens
        counts = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
        return counts | {"prompt_tokens_details": {"cached_tokens": self._cached_tokens}}


def _choice(update: Update, logprobs: Json | None, **content: Any) -> Json:
    reason = FINISH_REASONS[update.finish_reason]
    return {"index": update.choice, **content, "logprobs": logprobs, "finish_reason": reason}


def _generated(update: Update) -> list[tuple[int, float, dict[int, float]]]:
    """Each new token, with its log-probability and its alternatives."""
    alternatives = update.top_logprobs or [{}] * len(update.token_ids)
    return list(zip(update.token_ids, update.logprobs, alternatives, strict=True))


class TextCompletion(_OpenAiExchange):
    def __init__(self, intake: Intake, data: bytes) -> None:
        body = parse(CompletionBody, data, intake.settings.max_prompts * intake.max_length)
        self._body = body.trimmed()
        super().__init__(intake, body, "cmpl-", "text_completion")
        if body.max_tokens == 0 and not body.echo:
            raise ApiError("max_tokens must be at least 1, unless echo is true.", "max_tokens")
        prompts = body.prompts()
        intake.require_few(len(prompts), "prompt")
        intake.require_few(len(prompts) * body.n, "n")
        labels = [f"prompt[{index}]" for index in range(len(prompts))] if len(prompts) > 1 else ["prompt"]
        self._plan([self._task(intake, prompt, label) for prompt, label in zip(prompts, labels, strict=True)])
        texts = self._texts_to_echo(intake) if body.echo else []
        self._echoes = dict(enumerate(text for text in texts for _ in range(body.n)))  # each is taken when it is sent
        self._offsets = [Offsets(self._spelling, task.prompt) for task in self.tasks]

    def _texts_to_echo(self, intake: Intake) -> list[str]:
        """A token may stand for hundreds of characters, and `n` repeats them."""
        settings, texts, size = intake.settings, [], 0
        limit = settings.max_body_size + ECHOED_A_TOKEN * settings.max_prompts * intake.max_length
        for prompt in self._body.prompts():
            texts.append(prompt if isinstance(prompt, str) else decode(intake.tokenizer, prompt))
            size += len(texts[-1]) * self._body.n
            if size > limit:
                raise ApiError(f"echo would repeat more than the limit of {limit} characters.", "echo")
        return texts

    def _task(self, intake: Intake, given: Any, label: str) -> Task:
        body = self._body
        prompt = [intake.document_start] if given == "" else intake.encode(given, "prompt", label)
        key = "max_new_tokens" if body.max_new_tokens else "max_tokens"
        budget = intake.budget(prompt, "prompt", body.max_new_tokens or body.max_tokens, key, DEFAULT_COMPLETION_TOKENS)
        params = body.params(budget, body.logprobs) if budget else None
        return Task(prompt, params, body.stream, prompt_alternatives=body.logprobs if body.echo else None)

    def _choices(self, update: Update) -> Iterator[Json]:
        echo = self._echoes.pop(update.choice, None)
        logprobs = None if self._body.logprobs is None else self._logprobs(update, echo)
        text = (echo or "") + update.text
        if text or logprobs or update.finish_reason:
            yield _choice(update, logprobs, text=text)

    def _logprobs(self, update: Update, echo: str | None) -> Json:
        first: list[int] = []  # nothing predicts a prompt's first token
        scored, offsets, counter = _generated(update), [], self._offsets[update.choice]
        if echo is not None:
            prompt, score = self.tasks[update.choice].prompt, update.prompt_score
            first, offsets = prompt[:1], counter.of_prompt(prompt, echo)
            if score is not None:
                alternatives = score.top_logprobs or [{}] * len(score.token_logprobs)
                scored[:0] = zip(prompt[1:], score.token_logprobs, alternatives, strict=True)
        unscored = [None] * len(first)
        return {
            "tokens": [self._spelling.name(token) for token in first + [token for token, _, _ in scored]],
            "token_logprobs": [*unscored, *(finite(logprob) for _, logprob, _ in scored)],
            "top_logprobs": [*unscored, *(self._by_name(*each) for each in scored)],
            "text_offset": offsets + counter.of_generated(update.token_ids),
        }

    def _by_name(self, token: int, logprob: float, alternatives: dict[int, float]) -> dict[str, float]:
        """The alternatives and the token itself. Of tokens that are spelled alike, the likeliest is kept."""
        named: dict[str, float] = {}
        for each, value in (*alternatives.items(), (token, logprob)):
            named.setdefault(self._spelling.name(each), finite(value))
        return named


class ChatCompletion(_OpenAiExchange):
    def __init__(self, intake: Intake, data: bytes) -> None:
        body = parse(ChatBody, data)
        self._body = body.trimmed("messages")
        super().__init__(intake, body, "chatcmpl-", "chat.completion.chunk" if body.stream else "chat.completion")
        intake.require_few(body.n, "n")
        messages = [message.for_template(f"messages[{index}]") for index, message in enumerate(body.messages)]
        prompt = intake.encode_chat(messages, "messages")
        key = next((key for key in ("max_new_tokens", "max_completion_tokens") if getattr(body, key)), "max_tokens")
        budget = intake.budget(prompt, "messages", getattr(body, key), key)
        self._plan([Task(prompt, body.params(budget, body.top_logprobs if body.logprobs else None), body.stream)])
        self._begun: set[int] = set()

    def _choices(self, update: Update) -> Iterator[Json]:
        logprobs = self._logprobs(update) if self._body.logprobs else None
        if not self._body.stream:
            yield _choice(update, logprobs, message={"role": "assistant", "content": update.text, "refusal": None})
            return
        if update.choice not in self._begun:
            self._begun.add(update.choice)
            yield _choice(update._replace(finish_reason=None), None, delta={"role": "assistant", "content": ""})
        if update.text or logprobs or update.finish_reason:
            yield _choice(update, logprobs, delta={"content": update.text})

    def _logprobs(self, update: Update) -> Json:
        content = [
            self._entry(token, logprob) | {"top_logprobs": [self._entry(*each) for each in alternatives.items()]}
            for token, logprob, alternatives in _generated(update)
        ]
        return {"content": content, "refusal": None}

    def _entry(self, token: int, logprob: float) -> Json:
        spelling = self._spelling
        return {"token": spelling.name(token), "logprob": finite(logprob), "bytes": list(spelling.bytes_of(token))}
