"""Checks what the user asks for against the model, and turns it into the engine's requests."""

from __future__ import annotations

import dataclasses
import logging
import random
from collections import abc
from typing import TYPE_CHECKING, Any

from optimum_gen.errors import InputError
from optimum_gen.inputs.defaults import CheckpointDefaults
from optimum_gen.inputs.image_access import ImageAccess
from optimum_gen.inputs.images import TextWithImages, TokensWithImages, place_images, read_images, spell_out
from optimum_gen.params import SAMPLING_ONLY, SamplingParams
from optimum_gen.request import Request, ScoreTask, TokenPrompt, outgrows
from optimum_gen.sampling.bans import BadRuns
from optimum_gen.sampling.grammars import Grammars
from optimum_gen.text.chat import Message
from optimum_gen.text.conversation import Chat
from optimum_gen.text.image_parts import take_images
from optimum_gen.text.prompts import Prompt, PromptReader, as_ids
from optimum_gen.text.stopping import EOS_ALIAS
from optimum_gen.text.vocabulary import Vocabulary

if TYPE_CHECKING:
    from optimum_gen.loading.source import Source

logger = logging.getLogger(__name__)

Params = SamplingParams | abc.Iterable[SamplingParams] | None  # one for all prompts, or one each


class InputProcessor(PromptReader):
    """Makes `Request`s of prompts and chats. It needs no weights, so bad input is refused before any are loaded."""

    def __init__(self, source: Source, max_length: int | None, ignored_settings: str | None = None) -> None:
        super().__init__(source.tokenizer, source.config.vocab_size)
        self.defaults = CheckpointDefaults(source, ignored_settings)
        self._shares_contexts = not source.architecture.depends_on_length
        self.adapters = list(source.adapters)
        self._reread_length = source.architecture.reread_length
        self.max_length: int = source.architecture.context_length
        self._limit = f"the model's context holds {self.max_length} tokens"
        if max_length is not None:
            self.limit_length(max_length)
        self.vocabulary = Vocabulary(self.tokenizer, _eos_ids(source), _special_tokens(self.tokenizer))
        self.grammars = Grammars(self.tokenizer, self.vocab_size, self.vocabulary.eos_ids)
        self._last_bad_words: tuple[object, BadRuns] = None, BadRuns()
        self._warned_of_greedy = False
        self.vision, self._image_refusal = source.vision, source.image_refusal
        self.image_access = ImageAccess()

    def chat(self, messages: abc.Sequence[Message], **keywords: Any) -> Chat:
        """The rendered chat. If it has images, its text holds them, and so do the tokens that `encode` makes of it."""
        messages, parts = take_images(messages)
        if not parts:
            return super().chat(messages, **keywords)
        if self.vision is None:
            raise InputError(f"{parts[0].label} is an image. {self._image_refusal}")
        chat = super().chat(messages, **keywords)
        images = read_images(parts, self.vision, self.image_access, self.max_length)
        return dataclasses.replace(chat, text=spell_out(chat.text, images, self.vision, self.tokenizer))

    def encode(self, prompt: Prompt, label: str = "The prompt", add_special_tokens: bool = True) -> list[int]:
        if isinstance(prompt, TokensWithImages):
            return prompt
        tokens = super().encode(prompt, label, add_special_tokens)
        if isinstance(prompt, TextWithImages) and self.vision is not None:
            return place_images(tokens, prompt.images, self.vision)
        return tokens

    def limit_length(self, max_length: int, cause: str = "") -> None:
        if max_length > self.max_length:
            raise InputError(f"max_length is {max_length}, but {self._limit}.")
        if max_length < self.max_length:
            self.max_length, self._limit = max_length, cause or f"max_length is {max_length}"

    @property
    def abilities(self) -> tuple[str, ...]:
        """The jobs that the model was loaded for."""
        return ("generate",)

    def cannot(self, job: str) -> InputError:
        """The error for a job that is not among its `abilities`."""
        return InputError(
            f"This model is loaded to {' or '.join(self.abilities)}, and cannot {job}. "
            "If its weights suit another task, name that with --task (in Python, task=)."
        )

    def check_adapter(self, name: str | None) -> None:
        if name is not None and name not in self.adapters:
            loaded = ", ".join(self.adapters) or "none (give adapters=, or --lora_modules, at the start)"
            raise InputError(f"There is no adapter {name!r:.60}. Loaded: {loaded}.")

    def requests(self, prompts: abc.Iterable[Prompt], params: Params) -> list[Request]:
        """A request per prompt or, when sampling, per returned sequence. One string counts as one prompt."""
        prompts = [prompts] if isinstance(prompts, str) else as_list(prompts, "prompts")
        shared = params is None or isinstance(params, SamplingParams)
        each: list[Any] = [params] * len(prompts) if shared else as_list(params, "params")
        if len(each) != len(prompts):
            raise InputError(f"There are {len(prompts)} prompts and {len(each)} SamplingParams. Give one, or one each.")
        labels = [f"Prompt {number + 1}" for number in range(len(prompts))]
        requests = list(map(self.request, prompts, each, labels))
        self.warn_if_greedy(each)
        return [copy for request in requests for copy in self.copies(request)]

    def single(
        self, prompt: Prompt, params: SamplingParams | None, streams: bool, label: str = "The prompt"
    ) -> Request:
        """The request of a call that has one answer: a stream, or a chat's reply."""
        request = self.request(prompt, params, label, streams)
        self.warn_if_greedy([params])
        if request.params.num_return_sequences > 1:
            raise InputError(
                f"A {'stream' if streams else 'reply'} is one sequence. Drop num_return_sequences, or use generate."
            )
        return request

    def single_chat(
        self, messages: abc.Sequence[Message], params: SamplingParams | None, streams: bool, keywords: dict[str, Any]
    ) -> tuple[Chat, Request]:
        """A chat, which can parse its answer, and the request for that answer."""
        chat = self.chat(messages, is_constrained=bool(getattr(params, "constraint", None)), **keywords)
        tokens = self.encode(chat.text, "The chat", add_special_tokens=False)
        return chat, self.single(tokens, chat.params(params), streams, "The chat")

    def behind_reasoning(self, messages: abc.Sequence[Message], params: SamplingParams) -> SamplingParams:
        """`params` for a chat whose answer is not parsed. They get its reasoning markers, if any setting needs them."""
        has_end_strings = params.end_strings or self.defaults.get("stop_strings")
        if not has_end_strings and params.thinking_token_budget is None:
            return params
        return self.chat(messages).with_reasoning(params)

    def warn_if_greedy(self, each: abc.Iterable[SamplingParams | None]) -> None:
        """In vLLM a temperature is enough to sample. The warning is given once."""
        greedy = [params for params in each if params and not params.do_sample and params.temperature != 0]
        idle = [name for name in SAMPLING_ONLY if any(getattr(params, name) for params in greedy)]
        if idle and not self._warned_of_greedy:
            logger.warning("Decoding is greedy without do_sample=True, so this has no effect: %s", ", ".join(idle))
            self._warned_of_greedy = True

    def copies(self, request: Request) -> list[Request]:
        """The request and, for each further sample that it asks for, a copy with a seed derived from its own."""
        params = request.params
        count = params.num_return_sequences if params.do_sample else 1
        if params.seed is None:
            return [request] * count
        seeds = [random.Random(f"{params.seed} {index}").getrandbits(63) for index in range(1, count)]
        return [request, *map(request.with_seed, seeds)]

    def request(
        self, prompt: Prompt, params: SamplingParams | None, label: str = "The prompt", streams: bool = False
    ) -> Request:
        """The request to continue one prompt, with its settings filled in and its grammar compiled."""
        if not isinstance(params, SamplingParams | None):
            raise InputError(f"params must be SamplingParams; got {type(params).__name__}.")
        tokens = self.encode(prompt, label)
        images = tokens.images if isinstance(tokens, TokensWithImages) else ()
        tokens = list(tokens) if images else tokens  # so that no completion holds the files
        params = self.resolve(params or SamplingParams(), room=self.max_length - len(tokens))
        if len(tokens) + (params.max_new_tokens or 0) > self.max_length:
            raise InputError(
                f"{label} has {len(tokens)} tokens and asks for {params.max_new_tokens} more, but {self._limit}. "
                "Shorten it or lower max_new_tokens."
            )
        if self.tokenizer is None and (streams or set(params.end_strings) - {EOS_ALIAS}):
            raise InputError("End strings and streaming need a tokenizer, and this model came without one.")
        if params.beams == 1:
            return Request.to_generate(tokens, params, streams, self.grammars.compile(params), images)
        if streams:
            raise InputError("Beam search cannot stream: its text is not known until it ends. Set num_beams to 1.")
        if params.beams > self.vocab_size // 2:
            raise InputError(f"num_beams must be at most half of the vocabulary of {self.vocab_size}.")
        if self._reread_length and outgrows(self._reread_length, len(tokens), params.max_new_tokens or 0):
            raise InputError(
                f"This model changes its positions at {self._reread_length} tokens, which beam search cannot cross. "
                "Lower max_new_tokens, or set num_beams to 1."
            )
        return Request.to_generate(tokens, params, images=images)

    def resolve(self, params: SamplingParams, room: int) -> SamplingParams:
        """Fill in what the user left unset. An unset token budget shrinks to the `room` that is left."""
        self.check_adapter(params.adapter)
        for name in ("logit_bias", "stop_token_ids", "allowed_token_ids"):
            if (last := max(getattr(params, name) or [0])) >= self.vocab_size:
                raise InputError(f"{name} has the token id {last}, outside the vocabulary of {self.vocab_size}.")
        prompt_length = self.max_length - room
        filled = self.defaults.fill(self.with_closing_tokens(params), prompt_length, room)
        steps = self.defaults.step_rules(filled, prompt_length)
        return filled.updated(bad_words=self._bad_runs(params).with_steps(steps))

    def with_closing_tokens(self, params: SamplingParams) -> SamplingParams:
        """`params` with the tokens that a `thinking_token_budget` forces."""
        if params.thinking_token_budget is None or params.closing_tokens:
            return params
        if params.reasoning_end is None:
            raise InputError("thinking_token_budget needs a chat, or reasoning_end, to know what ends the reasoning.")
        return params.updated(closing_tokens=tuple(self.encode_inside(params.reasoning_end, "reasoning_end")))

    def _bad_runs(self, params: SamplingParams) -> BadRuns:
        """Prompts mostly share their bad words, so the last list's tokens are kept."""
        if isinstance(words := params.bad_words, BadRuns):  # resolved before
            return words
        if words is not None:
            words = [w if isinstance(w, str) else as_ids(w, "A bad word") for w in as_list(words, "bad_words")]
        known = self.vocabulary.size if params.known_tokens_only and self.tokenizer is not None else self.vocab_size
        key, runs = self._last_bad_words
        if key != (words, known):
            runs = BadRuns(dict.fromkeys([*self._encode_bad_words(words), *zip(range(known, self.vocab_size))]))
            self._last_bad_words = (words, known), runs
        return runs

    def _encode_bad_words(self, words: abc.Iterable[Prompt] | None) -> abc.Iterator[tuple[int, ...]]:
        """Each word's tokens: as at the start of a text, and as in one, with and without a space before it."""
        label = "The generation config's bad_words_ids" if words is None else "A bad word"
        if words is None:
            words = self.defaults.get("bad_words_ids", [])
            # transformers lets EOS through even when it is listed here.
            words = [run for run in words if len(run) > 1 or not self.vocabulary.eos_ids.issuperset(run)]
        suppressed = self.defaults.get("suppress_tokens", [])
        yield from ((token,) for token in suppressed if 0 <= token < self.vocab_size)  # transformers skips the others
        for word in words:
            alone = self.encode(word, label, add_special_tokens=False)
            if not isinstance(word, str) or word[0].strip():
                yield tuple(alone)
            if isinstance(word, str):
                for form in [word, " " + word] if word[0].strip() else [word]:
                    yield tuple(self.encode_inside(form, "A bad word"))

    def score_requests(
        self, pairs: abc.Iterable[tuple[Prompt, Prompt]], top_logprobs: int = 0, adapter: str | None = None
    ) -> list[tuple[Request, list[int]]]:
        """A request per distinct context, each with the indices of the pairs that it answers."""
        self.check_adapter(adapter)
        groups: dict[tuple[tuple[int, ...], int], list[tuple[int, list[int]]]] = {}
        for index, pair in enumerate(as_list(pairs, "pairs")):
            context, continuation = self._encode_pair(pair, f"pair {index + 1}")
            variant = 0 if self._shares_contexts else len(continuation)
            groups.setdefault((tuple(context), variant), []).append((index, continuation))
        requests = []
        for (token_ids, _), members in groups.items():
            task = ScoreTask([continuation for _, continuation in members], top_logprobs)
            requests.append((Request(TokenPrompt(list(token_ids)), task, adapter), [index for index, _ in members]))
        return requests

    def _encode_pair(self, pair: Any, label: str) -> tuple[list[int], list[int]]:
        if isinstance(pair, str) or not isinstance(pair, abc.Sequence) or len(pair) != 2:
            raise InputError(f"Give (context, continuation) pairs; {label} is not one.")
        context = self.encode(pair[0], f"The context of {label}")
        if any(isinstance(each, TextWithImages | TokensWithImages) for each in pair):
            raise InputError(f"Scoring is not implemented for a chat with images, as in {label}.")
        continuation = self.encode_inside(pair[1], f"The continuation of {label}")
        if isinstance(pair[0], str) and isinstance(pair[1], str):
            # Prefer the tokens that it has in this context, unless one of them would span both texts.
            joined = self.encode(pair[0] + pair[1], f"The text of {label}")
            if joined[: len(context)] == context and len(joined) > len(context):
                continuation = joined[len(context) :]
        total = len(context) + len(continuation)
        if total - 1 > self.max_length:  # the last token is scored, but never read
            raise InputError(f"The text of {label} has {total} tokens, but {self._limit}.")
        return context, continuation


def as_list(values: Any, name: str) -> list[Any]:
    if not isinstance(values, abc.Iterable) or isinstance(values, abc.Mapping):
        raise InputError(f"{name} must be a list; got {type(values).__name__}.")
    return list(values)


def _eos_ids(source: Source) -> frozenset[int]:
    for holder in (source.generation_config, source.config, source.tokenizer):
        ids = getattr(holder, "eos_token_id", None)
        if ids is not None:
            return frozenset([ids] if isinstance(ids, int) else ids)
    return frozenset()


def _special_tokens(tokenizer: Any) -> dict[int, str]:
    added = getattr(tokenizer, "added_tokens_decoder", {})
    return {token_id: token.content for token_id, token in added.items() if token.special}
