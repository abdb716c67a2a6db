"""Checks what the user asks for against the model, and turns it into the engine's requests."""

from __future__ import annotations

import dataclasses
import functools
import logging
import operator
import random
from collections import abc
from decimal import Decimal
from typing import TYPE_CHECKING, Any

from optimum_gen.decoding.bans import BadRuns
from optimum_gen.decoding.beam import BeamSearch
from optimum_gen.engine.buckets import outgrows
from optimum_gen.engine.request import Scoring
from optimum_gen.engine.sequence import Sequence, Vocabulary
from optimum_gen.errors import InputError, first_line
from optimum_gen.params import SamplingParams
from optimum_gen.text import chat
from optimum_gen.text.stopping import EOS_ALIAS

if TYPE_CHECKING:
    from optimum_gen.loading.source import Source

logger = logging.getLogger(__name__)

Prompt = str | abc.Sequence[int]

DEFAULT_NEW_TOKENS = 100
# What transformers uses when neither the caller nor the checkpoint sets a value.
FALLBACKS = {
    "min_new_tokens": 0,
    "temperature": 1.0,
    "top_k": 50,
    "top_p": 1.0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "length_penalty": 1.0,
    "early_stopping": False,
    "no_repeat_ngram_size": 0,
}
SAMPLING_ONLY = ("temperature", "top_k", "top_p", "min_p")
LEADS = ("\n", "0", "=")  # texts that seldom share a token with what follows them


class PromptReader:
    """Needs no weights, so a command can refuse bad prompts before it loads any."""

    def __init__(self, source: Source, max_length: int | None) -> None:
        self.tokenizer, self.vocab_size = source.tokenizer, source.config.vocab_size
        self._defaults, self._shares_contexts = source.generation_config, not source.architecture.depends_on_length
        self._reread_length = source.architecture.reread_length
        self.max_length: int = source.architecture.context_length
        self._limit = f"the model's context holds {self.max_length} tokens"
        if max_length is not None:
            self.limit_length(max_length)
        self.vocabulary = Vocabulary(self.tokenizer, _eos_ids(source), _special_tokens(self.tokenizer))
        self._last_bad_words: tuple[object, BadRuns] = None, BadRuns()
        self._warned_of_greedy = False
        if getattr(self.tokenizer, "eos_token_id", None) not in (None, *self.vocabulary.eos_ids):
            logger.warning(
                "The generation config does not list the tokenizer's EOS, %s. It ends chats, but other texts only "
                "if it is given as an end string.",
                self.tokenizer.eos_token,
            )

    def limit_length(self, max_length: int) -> None:
        if max_length > self.max_length:
            raise InputError(f"max_length is {max_length}, but {self._limit}.")
        if max_length < self.max_length:
            self.max_length, self._limit = max_length, f"max_length is {max_length}"

    def encode(self, prompt: Prompt, label: str = "The prompt", add_special_tokens: bool = True) -> list[int]:
        """The token ids of a text, or the given ids, checked."""
        if isinstance(prompt, str):
            tokens = self._tokenize(prompt, label, add_special_tokens) if prompt else []
        else:
            tokens = _as_ids(prompt, label)
        if not tokens:
            raise InputError(f"{label} is empty.")
        if min(tokens) < 0 or max(tokens) >= self.vocab_size:
            # As a Decimal, since Python refuses to print a huge integer.
            stray = f"{Decimal(next(token for token in tokens if not 0 <= token < self.vocab_size)):.20g}"
            raise InputError(f"{label} has token id {stray}, outside the vocabulary of 0 to {self.vocab_size - 1}.")
        return tokens

    def encode_chat(self, messages: abc.Sequence[abc.Mapping[str, Any]], label: str = "The chat") -> list[int]:
        return self.encode(self.render_chat(messages, label), label, add_special_tokens=False)

    def render_chat(self, messages: abc.Sequence[abc.Mapping[str, Any]], label: str = "The chat") -> str:
        """One conversation in the model's chat template, ready for the assistant's turn."""
        if not getattr(self.tokenizer, "chat_template", None):
            raise InputError("This model's tokenizer has no chat template. Give it plain prompts.")
        template = functools.partial(self.tokenizer.apply_chat_template, tokenize=False, add_generation_prompt=True)
        try:
            return chat.render(messages, template)
        except Exception as error:  # templates raise whatever they like
            raise InputError(f"{label} does not fit the model's chat template: {first_line(error)}") from error

    def sequences(
        self, prompts: abc.Iterable[Prompt], params: SamplingParams | abc.Iterable[SamplingParams] | None
    ) -> list[Sequence]:
        """A sequence per prompt or, when sampling, per returned sequence. One string counts as one prompt."""
        prompts = [prompts] if isinstance(prompts, str) else _as_list(prompts, "prompts")
        shared = params is None or isinstance(params, SamplingParams)
        each: list[Any] = [params] * len(prompts) if shared else _as_list(params, "params")
        if len(each) != len(prompts):
            raise InputError(f"There are {len(prompts)} prompts and {len(each)} SamplingParams. Give one, or one each.")
        labels = [f"Prompt {number + 1}" for number in range(len(prompts))]
        sequences = list(map(self.sequence, prompts, each, labels))
        self.warn_if_greedy(each)
        return [copy for sequence in sequences for copy in self.copies(sequence)]

    def warn_if_greedy(self, each: abc.Iterable[SamplingParams | None]) -> None:
        """In vLLM a temperature is enough to sample. The warning is given once."""
        greedy = [params for params in each if params and not params.do_sample and params.temperature != 0]
        idle = [name for name in SAMPLING_ONLY if any(getattr(params, name) for params in greedy)]
        if idle and not self._warned_of_greedy:
            logger.warning("Decoding is greedy without do_sample=True, so this has no effect: %s", ", ".join(idle))
            self._warned_of_greedy = True

    def copies(self, sequence: Sequence) -> list[Sequence]:
        """The sequence and, for each further sample that it asks for, a copy with a seed derived from its own."""
        params = sequence.params
        count = params.num_return_sequences if params.do_sample else 1
        seeds = [random.Random(f"{params.seed} {index}").getrandbits(63) for index in range(1, count)]
        others = [params if params.seed is None else dataclasses.replace(params, seed=seed) for seed in seeds]
        return [sequence, *(Sequence(sequence.prompt, other, self.vocabulary, sequence.streams) for other in others)]

    def sequence(
        self, prompt: Prompt, params: SamplingParams | None, label: str = "The prompt", streams: bool = False
    ) -> Sequence:
        if not isinstance(params, SamplingParams | None):
            raise InputError(f"params must be SamplingParams; got {type(params).__name__}.")
        tokens = self.encode(prompt, label)
        params = self.resolve(params or SamplingParams(), room=self.max_length - len(tokens))
        if len(tokens) + (params.max_new_tokens or 0) > self.max_length:
            raise InputError(
                f"{label} has {len(tokens)} tokens and asks for {params.max_new_tokens} more, but {self._limit}. "
                "Shorten it or lower max_new_tokens."
            )
        if self.tokenizer is None and (streams or set(params.end_strings) - {EOS_ALIAS}):
            raise InputError("End strings and streaming need a tokenizer, and this model came without one.")
        if params.num_beams == 1:
            return Sequence(tokens, params, self.vocabulary, streams)
        if streams:
            raise InputError("Beam search cannot stream: its text is not known until it ends.")
        if params.num_beams > self.vocab_size // 2:
            raise InputError(f"num_beams must be at most half of the vocabulary of {self.vocab_size}.")
        if self._reread_length and outgrows(self._reread_length, len(tokens), params.max_new_tokens or 0):
            raise InputError(
                f"This model changes its positions at {self._reread_length} tokens, which beam search cannot cross. "
                "Lower max_new_tokens, or drop num_beams."
            )
        return BeamSearch(tokens, params, self.vocabulary)

    def resolve(self, params: SamplingParams, room: int) -> SamplingParams:
        """Fill in what the user left unset. An unset token budget shrinks to the `room` that is left."""
        filled: dict[str, Any] = {}
        for name, fallback in FALLBACKS.items():
            if getattr(params, name) is None:
                applies = params.do_sample or name not in SAMPLING_ONLY
                stored = getattr(self._defaults, name, None) if applies else None
                filled[name] = fallback if stored is None else stored
        budget = params.max_new_tokens
        if budget is None:
            usual = getattr(self._defaults, "max_new_tokens", None) or DEFAULT_NEW_TOKENS
            budget = filled["max_new_tokens"] = max(min(usual, room), params.min_new_tokens or 0, 1)
        if "min_new_tokens" in filled:
            filled["min_new_tokens"] = min(filled["min_new_tokens"], budget)
        filled["bad_words"] = self._bad_runs(params)
        try:
            return dataclasses.replace(params, **filled)
        except InputError as error:  # the caller's own values were checked when `params` was made
            raise InputError(f"Override this setting of the checkpoint's generation config: {error}") from error

    def _bad_runs(self, params: SamplingParams) -> BadRuns:
        """Prompts mostly share their bad words, so the last list's tokens are kept."""
        words = params.bad_words
        if words is not None:
            words = [w if isinstance(w, str) else _as_ids(w, "A bad word") for w in _as_list(words, "bad_words")]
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
            words = getattr(self._defaults, "bad_words_ids", None) or []
            # transformers lets EOS through even when it is listed here.
            words = [run for run in words if len(run) > 1 or not self.vocabulary.eos_ids.issuperset(run)]
        suppressed = getattr(self._defaults, "suppress_tokens", None) or []
        yield from ((token,) for token in suppressed if 0 <= token < self.vocab_size)  # transformers skips the others
        for word in words:
            alone = self.encode(word, label, add_special_tokens=False)
            if not isinstance(word, str) or word[0].strip():
                yield tuple(alone)
            if isinstance(word, str):
                for form in [word, " " + word] if word[0].strip() else [word]:
                    yield tuple(self.encode_inside(form, "A bad word"))

    def scorings(
        self, pairs: abc.Iterable[tuple[Prompt, Prompt]], top_logprobs: int = 0
    ) -> list[tuple[Scoring, list[int]]]:
        """A request per distinct context, each with the indices of the pairs that it answers."""
        groups: dict[tuple[tuple[int, ...], int], list[tuple[int, list[int]]]] = {}
        for index, pair in enumerate(_as_list(pairs, "pairs")):
            context, continuation = self._encode_pair(pair, f"pair {index + 1}")
            variant = 0 if self._shares_contexts else len(continuation)
            groups.setdefault((tuple(context), variant), []).append((index, continuation))
        return [
            (Scoring(list(context), [tokens for _, tokens in members], top_logprobs), [index for index, _ in members])
            for (context, _), members in groups.items()
        ]

    def _encode_pair(self, pair: Any, label: str) -> tuple[list[int], list[int]]:
        if isinstance(pair, str) or not isinstance(pair, abc.Sequence) or len(pair) != 2:
            raise InputError(f"Give (context, continuation) pairs; {label} is not one.")
        context = self.encode(pair[0], f"The context of {label}")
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

    def encode_inside(self, text: Prompt, label: str) -> list[int]:
        """The tokens of a text that follows another: without the space that some tokenizers put at a text's start."""
        alone = self.encode(text, label, add_special_tokens=False)
        for lead in LEADS if isinstance(text, str) else ():
            before, joined = self._tokenize(lead, label, False), self._tokenize(f"{lead}{text}", label, False)
            if before and joined[: len(before)] == before and len(joined) > len(before):
                return self.encode(joined[len(before) :], label)
        return alone

    def _tokenize(self, text: str, label: str, add_special_tokens: bool) -> list[int]:
        if self.tokenizer is None:
            raise InputError("This model came without a tokenizer, so its prompts must be lists of token ids.")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"{label} is not valid Unicode, at character {error.start + 1}.") from error
        tokens = list(self.tokenizer(text, add_special_tokens=add_special_tokens, verbose=False)["input_ids"])
        if add_special_tokens and tokens[:2] == [self.tokenizer.bos_token_id] * 2:
            own = self._tokenize(text, label, add_special_tokens=False)
            if tokens[1 : len(own) + 1] == own:  # the text has a BOS of its own, as a rendered chat does
                return tokens[1:]
        return tokens


def _as_list(values: Any, name: str) -> list[Any]:
    if not isinstance(values, abc.Iterable) or isinstance(values, abc.Mapping):
        raise InputError(f"{name} must be a list; got {type(values).__name__}.")
    return list(values)


def _as_ids(prompt: Any, label: str) -> list[int]:
    try:
        if not isinstance(prompt, bytes | abc.Mapping | abc.Set):
            return [operator.index(token) for token in (prompt.tolist() if hasattr(prompt, "tolist") else prompt)]
    except TypeError:
        pass
    raise InputError(f"{label} must be a string or a list of token ids; got {prompt!r:.60}.")


def _eos_ids(source: Source) -> frozenset[int]:
    for holder in (source.generation_config, source.config, source.tokenizer):
        ids = getattr(holder, "eos_token_id", None)
        if ids is not None:
            return frozenset([ids] if isinstance(ids, int) else ids)
    return frozenset()


def _special_tokens(tokenizer: Any) -> dict[int, str]:
    added = getattr(tokenizer, "added_tokens_decoder", {})
    return {token_id: token.content for token_id, token in added.items() if token.special}
