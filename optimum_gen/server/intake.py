"""What the routes share when they turn a request into tasks: tokenizing, limits and seeds."""

from __future__ import annotations

import asyncio
import copy
import dataclasses
import logging
import secrets
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from optimum_gen.engine.params import SamplingParams
from optimum_gen.prompts import PromptReader
from optimum_gen.server.errors import ApiError, blaming
from optimum_gen.server.settings import MAX_LOGPROBS, Settings
from optimum_gen.server.spelling import Spelling
from optimum_gen.server.tasks import Task, Update

logger = logging.getLogger(__name__)

SMALL_BODY = 32 << 10  # bytes
SMALL_ANSWER = 2048  # by Update.size


class Exchange(ABC):
    """One request: its tasks, and how their updates are written back. The constructor checks the request."""

    tasks: list[Task]

    @abstractmethod
    def answer(self, results: list[Update]) -> bytes:
        """The whole response, from one update per task."""

    def events(self, updates: list[Update]) -> bytes:
        """The next part of a stream."""
        raise NotImplementedError

    def last_events(self) -> bytes:
        raise NotImplementedError


Reading = Callable[["Intake", bytes], Exchange]


class Intake:
    """It has a tokenizer of its own, because tokenizers may not be shared between threads."""

    def __init__(self, reader: PromptReader, spelling: Spelling, settings: Settings) -> None:
        self.reader, self.spelling, self.settings = copy.copy(reader), spelling, settings
        self.tokenizer = self.reader.tokenizer = copy.deepcopy(reader.tokenizer)
        self._engines_reader = reader

    @property
    def max_length(self) -> int:
        return self._engines_reader.max_length  # settled only when the weights load, after the copy was made

    def encode(self, prompt: Any, key: str, label: str, add_special_tokens: bool = True) -> list[int]:
        if not isinstance(prompt, str) and not (isinstance(prompt, list) and set(map(type, prompt)) <= {int}):
            raise ApiError(f"{label} must be a string or a list of token ids.", key)
        if isinstance(prompt, str):
            self._refuse_if_far_too_long(prompt, key, label)
        with blaming(key):
            return self._admit(self.reader.encode(prompt, label, add_special_tokens), key, label)

    def encode_chat(self, messages: list[dict[str, str]], key: str) -> list[int]:
        # Some templates shorten the assistant's earlier turns, so those prove nothing.
        kept = "".join(message["content"] for message in messages if message["role"] != "assistant")
        self._refuse_if_far_too_long(kept, key, key)
        with blaming(key):
            return self._admit(self.reader.encode_chat(messages, key), key, key)

    def decode(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)

    def require_few(self, choices: int, key: str) -> None:
        if choices > self.settings.max_prompts:
            limit = f"the limit is {self.settings.max_prompts} a request"
            raise ApiError(f"{key} asks for {choices} texts, but {limit}.", key)

    def budget(self, prompt: list[int], asked: int | None, key: str, default: int | None = None) -> int:
        """How many tokens may follow `prompt`. A default shrinks to fit, but a number that was asked for must fit."""
        length, most = self.max_length, self.settings.max_new_tokens or self.max_length
        if asked is None:
            asked = max(min(default or most, most, length - len(prompt)), 1)
        if len(prompt) + asked > length:
            message = f"A prompt of {len(prompt)} tokens and {key} of {asked} exceed the limit of {length} in all."
            raise ApiError(message, key, code="context_length_exceeded")
        if asked > most:
            raise ApiError(f"{key} is {asked}, but the limit is {most}.", key)
        return asked

    def _refuse_if_far_too_long(self, text: str, key: str, label: str) -> None:
        """Megabytes take seconds to tokenize, and their beginning is enough to tell."""
        size = 16 * self.max_length
        while size < len(text):
            if len(self.tokenizer(text[:size], verbose=False)["input_ids"]) > 2 * self.max_length:
                message = f"{label} has more than {2 * self.max_length} tokens, but the limit is {self.max_length}."
                raise ApiError(message, key, code="context_length_exceeded")
            size *= 4

    def _admit(self, tokens: list[int], key: str, label: str) -> list[int]:
        if len(tokens) > self.max_length:
            message = f"{label} has {len(tokens)} tokens, but the limit is {self.max_length}."
            raise ApiError(message, key, code="context_length_exceeded")
        if self.settings.log_prompts:
            logger.info("%s: %r", label, self.decode(tokens))
        return tokens


def seeded(tasks: list[Task], seed: int | None) -> list[Task]:
    """A prompt gets the seed that it would get alone. Its repeats get the following ones, so that they differ."""
    repeats, result = Counter[tuple[int, ...]](), []
    for task in tasks:
        if task.params is not None and task.params.do_sample:
            own = secrets.randbits(63) if seed is None else (seed + repeats[tuple(task.prompt)]) % 2**64
            repeats[tuple(task.prompt)] += 1
            task = dataclasses.replace(task, params=dataclasses.replace(task.params, seed=own))
        result.append(task)
    return result


def require_few_logprobs(tasks: list[Task], key: str) -> None:
    count = 0
    for task in tasks:
        params = task.params or SamplingParams()
        if params.logprobs:
            count += (params.max_new_tokens or 0) * (1 + params.top_logprobs)
        if task.prompt_alternatives is not None:
            count += len(task.prompt) * (1 + task.prompt_alternatives)
    if count > MAX_LOGPROBS:
        message = f"{key} could take {count} log-probabilities, but the limit is {MAX_LOGPROBS}. Ask for fewer tokens."
        raise ApiError(message, key)


class TextThreads:
    """Keeps slow text work off the event loop. Large jobs have a thread of their own, so small ones need not wait."""

    def __init__(self, reader: PromptReader, settings: Settings) -> None:
        spelling = Spelling(reader.tokenizer, reader.vocabulary.special_tokens)
        self._small = ThreadPoolExecutor(1, "small-texts"), Intake(reader, spelling, settings)
        self._large = ThreadPoolExecutor(1, "large-texts"), Intake(reader, spelling, settings)

    async def read(self, reading: Reading, body: bytes) -> Exchange:
        thread, intake = self._small if len(body) <= SMALL_BODY else self._large
        return await asyncio.get_running_loop().run_in_executor(thread, reading, intake, body)

    async def write(self, writing: Callable[[list[Update]], bytes], updates: list[Update]) -> bytes:
        if sum(update.size for update in updates) <= SMALL_ANSWER:
            return writing(updates)
        return await asyncio.get_running_loop().run_in_executor(self._large[0], writing, updates)

    def close(self) -> None:
        for thread, _ in (self._small, self._large):
            thread.shutdown(wait=False, cancel_futures=True)
