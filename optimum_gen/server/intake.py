"""What the routes share when they turn a request into tasks: tokenizing, limits and seeds."""

from __future__ import annotations

import asyncio
import copy
import dataclasses
import logging
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from optimum_gen.errors import InputError
from optimum_gen.inputs.defaults import cure
from optimum_gen.inputs.processor import InputProcessor
from optimum_gen.params import SamplingParams
from optimum_gen.sampling.trials import run_abandonable
from optimum_gen.server.choices import Choice, ChoiceOutput, Collector
from optimum_gen.server.errors import ApiError, blaming
from optimum_gen.server.settings import GRAMMAR_THREADS, MAX_LOGPROBS, SMALL_BODY, Settings
from optimum_gen.text.detokenizer import decode
from optimum_gen.text.spelling import Spelling

logger = logging.getLogger(__name__)

SMALL_ANSWER = 2048  # by ChoiceOutput.size


class Exchange(ABC):
    """One request: its tasks, and how their updates are written back. The constructor checks the request."""

    choices: list[Choice]
    numbers: int  # the most log-probabilities that the answer can hold
    constrained_by: str | None = None  # the key that asks for a grammar, which may be slow to compile

    @abstractmethod
    def answer(self, results: list[ChoiceOutput]) -> bytes:
        """The whole response, from one update per task."""

    def events(self, updates: list[ChoiceOutput]) -> bytes:
        """The next part of a stream."""
        raise NotImplementedError

    def last_events(self) -> bytes:
        raise NotImplementedError


Reading = Callable[["Intake", bytes], Exchange]


class Intake:
    """Tokenizes and checks what the protocols parse. Each has its own tokenizer, which threads may not share."""

    def __init__(self, processor: InputProcessor, spelling: Spelling, settings: Settings) -> None:
        if processor.defaults.get("num_beams", 1) != 1:
            raise InputError(
                "The checkpoint's generation config sets num_beams, and these routes have no beam search. "
                f"{cure('num_beams')}"
            )
        self.processor, self.spelling, self.settings = copy.copy(processor), spelling, settings
        self.tokenizer = self.processor.tokenizer = copy.deepcopy(processor.tokenizer)
        self.max_length = processor.max_length
        self.models = [settings.served_model_name, *processor.adapters]

    def collector(self, exchange: Exchange) -> Collector:
        """Makes the engine's requests and compiles their grammars. It tokenizes nothing, so any thread may call it."""
        with blaming(exchange.constrained_by):
            return Collector(exchange.choices, self.processor, self.settings.report_cached_tokens)

    def adapter_for(self, model: str | None) -> str | None:
        require_model(model, self.models)
        return None if model == self.settings.served_model_name else model

    def encode(
        self, prompt: Any, key: str, label: str, add_special_tokens: bool = True, keep: int | None = None
    ) -> list[int]:
        """With `keep`, only so many tokens of the prompt's end."""
        if keep is not None:
            with blaming(key):
                prompt = self._end_of(prompt, label, add_special_tokens, keep)
        if isinstance(prompt, str):
            if self.far_exceeds(prompt, self.max_length):
                raise self._too_long(f"more than {2 * self.max_length}", key, label)
        elif isinstance(prompt, list) and len(prompt) > self.max_length:
            raise self._too_long(len(prompt), key, label)
        elif not (isinstance(prompt, list) and set(map(type, prompt)) <= {int}):
            raise ApiError(f"{label} must be a string or a list of token ids.", key)
        with blaming(key):
            return self._admit(self.processor.encode(prompt, label, add_special_tokens), key, label)

    @property
    def document_start(self) -> int:
        """The token that stands before a text."""
        known = (
            self.tokenizer.bos_token_id,
            self.tokenizer.eos_token_id,
            *sorted(self.processor.vocabulary.eos_ids),
            0,
        )
        return next(token for token in known if token is not None)

    def require_few(self, choices: int, key: str) -> None:
        if choices > self.settings.max_prompts:
            limit = f"the limit is {self.settings.max_prompts} a request"
            raise ApiError(f"{key} asks for {choices} texts, but {limit}.", key)

    def budget(
        self, prompt: list[int], prompt_key: str, asked: int | None, key: str, default: int | None = None
    ) -> int:
        """How many tokens may follow `prompt`. A default shrinks to fit, but a number that was asked for must fit."""
        length, most = self.max_length, self.settings.max_new_tokens or self.max_length
        if asked is None:
            default = self.processor.defaults.budget(len(prompt)) or default
            asked = min(default or most, most, length - len(prompt))
            if not asked:
                message = f"{prompt_key} has {length} tokens, which is the limit, and leaves no room for an answer."
                raise ApiError(message, prompt_key, code="context_length_exceeded")
        if len(prompt) + asked > length:
            message = f"A prompt of {len(prompt)} tokens and {key} of {asked} exceed the limit of {length} in all."
            raise ApiError(message, key, code="context_length_exceeded")
        if asked > most:
            raise ApiError(f"{key} is {asked}, but the limit is {most}.", key)
        return asked

    def far_exceeds(self, text: str, tokens: int) -> bool:
        """Megabytes take seconds to tokenize. Counting in slices errs a little at each cut, but can stop early."""
        size, count = max(4 * self.max_length, 4096), 0
        for stop in range(size, len(text), size):
            piece = text[stop - size : stop].encode(errors="replace").decode()  # a lone surrogate is refused later
            count += len(self.tokenizer(piece, verbose=False)["input_ids"])
            if count > 2 * tokens:
                return True
        return False

    def _end_of(self, prompt: Any, label: str, add_special_tokens: bool, keep: int) -> Any:
        """Only as much of a text is tokenized as it takes. A BOS that the tokenizer adds stays, as in vLLM."""
        if not isinstance(prompt, str):
            return prompt[-keep:] if isinstance(prompt, list) else prompt
        size = max(4 * self.max_length, 4096)
        while size < len(prompt) and not self.far_exceeds(prompt[-size:], self.max_length):
            size *= 2
        tokens = self.processor.encode(prompt[-size:], label, add_special_tokens)
        if len(tokens) > keep and add_special_tokens and tokens[0] == self.tokenizer.bos_token_id:
            return tokens[:1] + tokens[len(tokens) - keep + 1 :]
        return tokens[-keep:]

    def _too_long(self, count: int | str, key: str, label: str) -> ApiError:
        message = f"{label} has {count} tokens, but the limit is {self.max_length}."
        return ApiError(message, key, code="context_length_exceeded")

    def _admit(self, tokens: list[int], key: str, label: str) -> list[int]:
        if len(tokens) > self.max_length:
            raise self._too_long(len(tokens), key, label)
        if self.settings.log_prompts:
            logger.info("%s: %r", label, decode(self.tokenizer, tokens))
        return tokens


def require_model(asked: str | None, served: list[str]) -> None:
    if asked is not None and asked not in served:
        message = f"The model {asked!r:.100} is not served here. This server has {', '.join(map(repr, served))}."
        raise ApiError(message, "model", status=404, code="model_not_found")


def seeded(tasks: list[Choice], seed: int | None) -> list[Choice]:
    """A prompt gets the seed that it would get alone. Its repeats get the following ones, so that they differ."""
    repeats, result = Counter[tuple[int, ...]](), []
    for task in tasks:
        if seed is not None and task.params is not None and task.params.do_sample:
            own = (seed + repeats[tuple(task.prompt)]) % 2**64
            repeats[tuple(task.prompt)] += 1
            task = dataclasses.replace(task, params=task.params.updated(seed=own))
        result.append(task)
    return result


def require_few_logprobs(tasks: list[Choice], key: str) -> int:
    """Returns how many there can be."""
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
    return count


class TextThreads:
    """Keeps slow text work off the event loop. Large jobs and grammars have their own threads, so none waits."""

    def __init__(self, processor: InputProcessor, settings: Settings) -> None:
        spelling = Spelling(processor.tokenizer, processor.vocabulary.special_tokens)
        self._small = ThreadPoolExecutor(1, "small-texts"), Intake(processor, spelling, settings)
        self._large = ThreadPoolExecutor(1, "large-texts"), Intake(processor, spelling, settings)
        processor.grammars.prepare()  # it holds the interpreter for a while, which would pause every stream
        self._grammars = ThreadPoolExecutor(GRAMMAR_THREADS, "grammars")
        self.models, self.max_length = self._small[1].models, processor.max_length

    async def read(self, reading: Reading, body: bytes) -> tuple[Exchange, Collector]:
        thread, intake = self._small if len(body) <= SMALL_BODY else self._large
        run = asyncio.get_running_loop().run_in_executor
        exchange = await run(thread, reading, intake, body)
        return exchange, await run_abandonable(
            self._grammars if exchange.constrained_by else thread, intake.collector, exchange
        )

    async def write(self, writing: Callable[[list[ChoiceOutput]], bytes], updates: list[ChoiceOutput]) -> bytes:
        if sum(update.size for update in updates) <= SMALL_ANSWER:
            return writing(updates)
        return await asyncio.get_running_loop().run_in_executor(self._large[0], writing, updates)

    def close(self) -> None:
        for thread in (self._small[0], self._large[0], self._grammars):
            thread.shutdown(wait=False, cancel_futures=True)
