"""The `RequestParser`, which every protocol uses to tokenize prompts and to hold a request to the limits."""

from __future__ import annotations

import copy
import dataclasses
import logging
from collections import Counter
from typing import Any, Literal, NamedTuple

from optimum_gen.errors import InputError
from optimum_gen.inputs.defaults import cure
from optimum_gen.inputs.image_access import ImageAccess
from optimum_gen.inputs.processor import InputProcessor
from optimum_gen.params import SamplingParams
from optimum_gen.server.caller import Caller
from optimum_gen.server.choices import Choice, Collector
from optimum_gen.server.errors import ApiError, blaming
from optimum_gen.server.responder import Responder
from optimum_gen.server.response_store import ClientResponses
from optimum_gen.server.settings import MAX_LOGPROBS, Settings
from optimum_gen.text.detokenizer import decode
from optimum_gen.text.spelling import Spelling

logger = logging.getLogger(__name__)

PLACEHOLDER_MODEL = "dummy"  # what Hugging Face's InferenceClient sends when its user has named no model


class Truncation(NamedTuple):
    """How many tokens of a prompt are kept, and on which side the others are cut off."""

    keep: int
    side: Literal["left", "right"]

    def cut(self, prompt: Any, length: int) -> Any:
        """So many characters or tokens, from the side that is kept."""
        return prompt[-length:] if self.side == "left" else prompt[:length]


class RequestParser:
    """Tokenizes and checks what the protocols parse. Each has its own tokenizer, which threads may not share."""

    def __init__(self, processor: InputProcessor, spelling: Spelling, settings: Settings) -> None:
        if processor.defaults.get("num_beams", 1) != 1:
            raise InputError(
                "The checkpoint's generation config sets num_beams, and these routes have no beam search. "
                f"{cure('num_beams')}"
            )
        self.spelling = spelling
        self.settings = settings
        self.tokenizer = copy.deepcopy(processor.tokenizer)
        self.processor = copy.copy(processor)
        self.processor.tokenizer = self.tokenizer
        folders, hosts = settings.allowed_image_folders, settings.allowed_image_hosts
        self.processor.image_access = ImageAccess(folders or (), hosts or ())
        self.max_length = processor.max_length
        self.models = [*settings.model_names, *processor.adapters]
        self.stored: ClientResponses | None = None  # a batch file keeps no responses

    def for_client(self, stored: ClientResponses) -> RequestParser:
        """This parser, for one request of a client that has these earlier responses."""
        parser = copy.copy(self)
        parser.stored = stored
        return parser

    def collector(self, responder: Responder, caller: Caller | None = None) -> Collector:
        """Makes the engine's requests and compiles their grammars. It tokenizes nothing, so any thread may call it."""
        with blaming(responder.constrained_by):
            return Collector(responder.choices, self.processor, self.settings.report_cached_tokens, caller)

    def adapter_for(self, model: str | None) -> str | None:
        if model == PLACEHOLDER_MODEL and model not in self.models:
            return None
        require_model(model, self.models)
        return None if model in self.settings.model_names else model

    def encode(
        self, prompt: Any, key: str, label: str, add_special_tokens: bool = True, truncation: Truncation | None = None
    ) -> list[int]:
        """A prompt's checked token ids."""
        if truncation is not None:
            with blaming(key):
                prompt = self._truncated(prompt, label, add_special_tokens, truncation)
        if isinstance(prompt, str):
            if self.far_exceeds(prompt, self.max_length):
                raise self._too_long(f"more than {2 * self.max_length}", key, label)
        elif isinstance(prompt, list) and len(prompt) > self.max_length:
            raise self._too_long(len(prompt), key, label)
        elif not (isinstance(prompt, list) and set(map(type, prompt)) <= {int}):
            raise ApiError(f"{label} must be a string or a list of token ids.", key)
        with blaming(key):
            return self._checked(self.processor.encode(prompt, label, add_special_tokens), key, label)

    @property
    def document_start(self) -> int:
        """The token that stands before a document."""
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

    def budget(self, prompt: list[int], prompt_key: str, ceiling: int | None, default: int | None = None) -> int:
        """How many tokens may follow `prompt`: all that fit, up to the `ceiling` that was asked for or a default."""
        if ceiling == 0:
            return 0
        room = self.max_length - len(prompt)
        if room < 1:
            raise self._too_long(len(prompt), prompt_key, prompt_key)
        wanted = ceiling or self.processor.defaults.budget(len(prompt)) or default or room
        return min(wanted, room, self.settings.max_new_tokens or room)

    def require_room(self, prompt: list[int], asked: int, key: str) -> None:
        """Refuse a number of new tokens that does not fit, for a protocol that cannot say that a text was cut."""
        length = self.max_length
        most = self.settings.max_new_tokens or length
        if len(prompt) + asked > length:
            message = f"A prompt of {len(prompt)} tokens and {key} of {asked} exceed the limit of {length} in all."
            raise ApiError(message, key, code="context_length_exceeded")
        if asked > most:
            raise ApiError(f"{key} is {asked}, but the limit is {most}.", key)

    def log_prompt(self, label: str, tokens: list[int]) -> None:
        if self.settings.log_prompts:
            logger.info("%s: %r", label, decode(self.tokenizer, tokens))

    def far_exceeds(self, text: str, tokens: int) -> bool:
        """Whether `text` has over twice so many tokens.

        Megabytes take seconds to tokenize. Counting in slices errs a little at each cut, but can stop early.
        """
        size = max(4 * self.max_length, 4096)
        text = str(text)  # a slice of a `ChatText` walks all of its pieces
        count = 0
        for stop in range(size, len(text), size):
            piece = text[stop - size : stop].encode(errors="replace").decode()  # a lone surrogate is refused later
            count += len(self.tokenizer(piece, verbose=False)["input_ids"])
            if count > 2 * tokens:
                return True
        return False

    def _truncated(self, prompt: Any, label: str, add_special_tokens: bool, truncation: Truncation) -> Any:
        """The tokens that are kept, found without tokenizing the whole prompt. A BOS that is added stays."""
        keep = truncation.keep
        if not isinstance(prompt, str):
            return truncation.cut(prompt, keep) if isinstance(prompt, list) else prompt
        size = max(4 * self.max_length, 4096)
        while size < len(prompt) and not self.far_exceeds(truncation.cut(prompt, size), self.max_length):
            size *= 2
        tokens = self.processor.encode(truncation.cut(prompt, size), label, add_special_tokens)
        kept = truncation.cut(tokens, keep)
        if add_special_tokens and tokens[0] == self.tokenizer.bos_token_id:
            kept[0] = tokens[0]
        return kept

    def _too_long(self, count: int | str, key: str, label: str) -> ApiError:
        """Clients know an overflow by these words, and only then shorten their history.

        LiteLLM looks for "this model's maximum context length is", and LangChain for "prompt is too long".
        """
        message = (
            f"The prompt is too long: {label} has {count} tokens. "
            f"This model's maximum context length is {self.max_length} tokens, for the prompt and the answer together."
        )
        reason = f"{label} has {count} tokens, and the context is {self.max_length}."
        return ApiError(message, key, code="context_length_exceeded", reason=reason)

    def _checked(self, tokens: list[int], key: str, label: str) -> list[int]:
        if len(tokens) > self.max_length:
            raise self._too_long(len(tokens), key, label)
        self.log_prompt(label, tokens)
        return tokens


def require_model(asked: str | None, served: list[str]) -> None:
    if asked is not None and asked not in served:
        message = f"The model {asked!r:.100} is not served here. This server has {', '.join(map(repr, served))}."
        raise ApiError(message, "model", status=404, code="model_not_found", reason="The model is not served here.")


def seeded(choices: list[Choice], seed: int | None) -> list[Choice]:
    """The choices with their seeds. A prompt gets the one it would get alone, and its repeats the following ones."""
    repeats = Counter[tuple[int, ...]]()
    result = []
    for choice in choices:
        if seed is not None and choice.params is not None and choice.params.do_sample:
            own = (seed + repeats[tuple(choice.prompt)]) % 2**64
            repeats[tuple(choice.prompt)] += 1
            choice = dataclasses.replace(choice, params=choice.params.updated(seed=own))
        result.append(choice)
    return result


def require_few_logprobs(choices: list[Choice], key: str) -> int:
    """The most log-probabilities that these choices can give. Too many are refused."""
    count = 0
    for choice in choices:
        params = choice.params or SamplingParams()
        if params.logprobs:
            count += (params.max_new_tokens or 0) * (1 + params.top_logprobs)
        if choice.prompt_alternatives is not None:
            count += len(choice.prompt) * (1 + choice.prompt_alternatives)
    if count > MAX_LOGPROBS:
        message = f"{key} could take {count} log-probabilities, but the limit is {MAX_LOGPROBS}. Ask for fewer tokens."
        raise ApiError(message, key)
    return count
