"""A request's real tokens, on the host. Padding exists only in tensors, so it never reaches any of this."""

import copy
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from llguidance import LLMatcher

from optimum_gen.engine.buckets import Span, open_ended_length
from optimum_gen.engine.state import ON_DEVICE, RequestState, TokenResult, Work
from optimum_gen.params import PENALTIES, SamplingParams
from optimum_gen.results import Completion, FinishReason
from optimum_gen.sampling import faults
from optimum_gen.sampling.bans import BadRuns, Bans
from optimum_gen.sampling.constraint import Constraint
from optimum_gen.text.detokenizer import Detokenizer, text_before
from optimum_gen.text.stopping import EOS_ALIAS, EndStrings


@dataclass(frozen=True)
class Vocabulary:
    """What sequences need to know about tokens. Without a tokenizer there is no text."""

    tokenizer: Any
    eos_ids: frozenset[int]
    special_tokens: Mapping[int, str] = field(default_factory=dict)

    @functools.cached_property
    def size(self) -> int:
        """The tokenizer's. A model may have more ids, which have no text."""
        return max(len(self.tokenizer), 1 + max(getattr(self.tokenizer, "added_tokens_decoder", ()), default=0))

    def has_text(self, token: int) -> bool:
        return token < self.size and token not in self.special_tokens

    def showing(self, params: SamplingParams) -> "Vocabulary":
        """For a request whose text keeps special tokens, one in which those are ordinary."""
        if params.skip_special_tokens and not params.keep_tokens:
            return self
        kept, twin = set(params.keep_tokens), copy.copy(self)  # with its cached size
        hidden = {token: text for token, text in self.special_tokens.items() if text not in kept}
        object.__setattr__(twin, "special_tokens", hidden if params.skip_special_tokens else {})
        return twin

    def ends(self, params: SamplingParams) -> tuple[frozenset[int], list[str]]:
        """The tokens and the strings that end a text."""
        own_eos = getattr(self.tokenizer, "eos_token_id", None)
        own = self.eos_ids if own_eos is None else frozenset([own_eos])
        tokens = frozenset[int]() if params.ignore_eos else self.eos_ids | own if params.is_chat else self.eos_ids
        tokens = tokens.union(params.stop_token_ids or ())
        if not params.eos_alias or EOS_ALIAS not in params.end_strings:
            return tokens, list(params.end_strings)
        is_only_eos = self.tokenizer is None or self.tokenizer.eos_token == EOS_ALIAS
        return tokens | own, [end for end in params.end_strings if end != EOS_ALIAS or not is_only_eos]


class Sequence(RequestState):
    """A prompt that is being continued. Every field of `params` that has a default is filled in."""

    def __init__(self, prompt: list[int], params: SamplingParams, vocabulary: Vocabulary, streams: bool = False):
        assert params.max_new_tokens is not None
        super().__init__(len(prompt) + params.max_new_tokens, len(prompt), params.cache_salt)
        self.prompt, self.params, self.streams = prompt, params, streams
        self.max_new_tokens, self.adapter = params.max_new_tokens, params.adapter
        self.is_constrained, self.has_penalties = (
            bool(params.constraint),
            any(getattr(params, name) for name in PENALTIES),
        )
        # From the reader. Followers have none: they get rank 0's tokens, and so never hold it up by compiling.
        self.grammar: LLMatcher | None = None
        self._constraint: Constraint | None = None
        self.token_ids: list[int] = []
        self.logprobs: list[float] = []
        self.top_logprobs: list[dict[int, float]] = []
        self.num_sampled = 0  # tokens chosen on the device, including those that the host has yet to read
        self.finish_reason: FinishReason | None = None
        self.is_beam, self.wants_details = params.beams > 1, bool(params.logprobs or params.top_logprobs)
        self._known = len(prompt)  # how much of the text is read as a prompt
        self._read_in = len(prompt)  # the length of the text in which those tokens were first read
        self._together = self.max_length  # later tokens were each read in a text of their own length

        self._vocabulary, shown = vocabulary, vocabulary.showing(params)
        tokenizer, self._special_tokens = vocabulary.tokenizer, shown.special_tokens
        self._eos_ids, strings = vocabulary.ends(params)
        # The device holds back the model's own EOS.
        self._held_back = self._eos_ids - vocabulary.eos_ids if params.min_new_tokens else frozenset()
        runs = params.bad_words if isinstance(params.bad_words, BadRuns) else BadRuns()
        self._bans = Bans(prompt, runs, params.no_repeat_ngram_size or 0)
        self.watches_text = streams or bool(strings)
        self.bans_tokens = bool(runs or params.no_repeat_ngram_size or self._held_back)
        # Whether each token must be read as soon as it is picked. Like EOS, its alias can be noticed later.
        self.needs_host = streams or self._bans.depend_on_text or any(end != EOS_ALIAS for end in strings)
        self.needs_host |= self.is_constrained
        self.may_stop_early = bool(self._eos_ids or strings)
        self._ends = EndStrings(strings, params.include_end_string, self._special_tokens)
        self._detokenizer: Detokenizer | None = None
        if tokenizer is not None:
            before = text_before(prompt, params)
            self._detokenizer = Detokenizer(tokenizer, before, shown.has_text, skips=shown is vocabulary)
        self._decoded = 0

    @property
    def length(self) -> int:
        return len(self.prompt) + self.num_sampled

    @property
    def slot_length(self) -> int:
        if self.params.is_open_ended:
            return min(open_ended_length(self.length), self.max_length)
        return self.max_length

    @property
    def num_pending(self) -> int:
        """How many picked tokens the host has yet to read."""
        return self.num_sampled - len(self.token_ids)

    @property
    def is_fresh(self) -> bool:
        """Whether its next token comes from reading the text as a prompt."""
        return self.length == self._known

    def sequences(self) -> list["Sequence"]:
        """Its rows in a decode step."""
        return [self]

    def prefill_span(self) -> Span | None:
        start = self.table.length
        return Span(start, min(self._known, max(self._together, start + 1))) if start < self._known else None

    def prefix(self) -> list[int]:
        return (self.prompt + self.token_ids)[:-1]

    def work(self, span: Span) -> Work:
        first, last = (max(position - len(self.prompt), 0) for position in span[:2])
        tokens = self.prompt[span.start : span.stop] + self.token_ids[first:last]
        return Work(self, span.start, tokens, max(self._read_in, span.stop))

    def next_work(self, draft: list[int]) -> Work:
        tokens = [ON_DEVICE if self.num_pending else self.token_ids[-1], *draft]
        return Work(self, self.length - 1, tokens, self.length + len(draft))

    def read_again(self) -> None:
        self._known = self._read_in = self.length
        self._together, self.table.length = self.max_length, 0

    def leave(self, trained_length: int | None) -> None:
        super().leave(trained_length)
        if self.finished:
            self._constraint = None  # it may be large
            return
        self.num_sampled = len(self.token_ids)  # those still on the device are picked again, with the same noise
        self._known = self.length
        if trained_length is not None:
            self._together = max(trained_length, self._read_in)

    def recipe(self) -> Callable[[Vocabulary], RequestState]:
        return functools.partial(type(self), self.prompt, self.params, streams=self.streams)

    def accept(self, result: TokenResult) -> None:
        """Add the next token, and finish if it ends the text."""
        if result.token < 0:
            fault = self._constraint.fault if self._constraint else ""
            self.fail(faults.explain(result.token, self.params.constraint, fault))
            return
        self.token_ids.append(result.token)
        self._bans.note(self.token_ids)
        if self.params.logprobs:
            self.logprobs.append(result.logprob)
        if self.params.top_logprobs:
            self.top_logprobs.append(dict(result.alternatives[: self.params.top_logprobs]))
        is_eos = result.token in self._eos_ids
        is_last = is_eos or len(self.token_ids) == self.max_new_tokens
        if self.watches_text or is_last:
            self._decode(len(self.token_ids) - (is_eos and not self._shows_end(result.token)), is_last)
        if self._ends.found or is_last:
            chose_eos = is_eos and not self._bans.forces(len(self.token_ids) - 1)
            self.finish_reason = "end_string" if self._ends.found else "eos" if chose_eos else "length"
            self.finished = True

    def banned_tokens(self) -> set[int]:
        """The tokens that would complete a bad word, repeat an n-gram or end the text too soon."""
        banned = self._bans.after(self.token_ids)
        return banned | self._held_back if self.num_sampled < (self.params.min_new_tokens or 0) else banned

    def fill_mask(self, mask: memoryview) -> None:
        """Leave set only the bits of the tokens that its constraint allows next."""
        if self.grammar is None:
            return
        if self._constraint is None:
            vocabulary, ends = self._vocabulary, self._eos_ids
            # The grammar knows every EOS, and would take an end that has text for part of the answer.
            foreign = {*vocabulary.eos_ids, vocabulary.tokenizer.eos_token_id} - {*ends, None}
            self._constraint = Constraint(self.grammar, ends, [*foreign, *filter(vocabulary.has_text, ends)])
        self._constraint.fill(mask, self.token_ids)

    def fork(self) -> "Sequence":
        """An independent copy, to continue another way."""
        twin = copy.copy(self)
        twin.token_ids, twin.logprobs = list(self.token_ids), list(self.logprobs)
        twin._ends, twin._detokenizer = self._ends.fork(), copy.copy(self._detokenizer)
        return twin

    def take_text(self) -> str:
        """The text that has become final since the last call."""
        return self._ends.take(self.finished)

    def completion(self) -> Completion:
        assert self.finish_reason is not None
        return Completion(
            text=self._ends.text,
            token_ids=self.token_ids,
            prompt_token_ids=self.prompt,
            finish_reason=self.finish_reason,
            logprobs=self.logprobs if self.params.logprobs else None,
            top_logprobs=self.top_logprobs if self.params.top_logprobs else None,
            cached_tokens=self.cached_tokens,
        )

    def completions(self) -> list[Completion]:
        return [self.completion()]

    def _shows_end(self, token: int) -> bool:
        is_kept = token in self._vocabulary.special_tokens and token not in self._special_tokens
        return self.params.include_end_string and (is_kept or token in (self.params.stop_token_ids or ()))

    def _decode(self, count: int, is_last: bool) -> None:
        if self._detokenizer is None:
            return
        tokens, self._decoded = self.token_ids[self._decoded : count], count
        may_end = not self.params.hold_end_strings or len(self.token_ids) > (self.params.min_new_tokens or 0)
        self._ends.add(self._detokenizer.push(tokens), may_end=may_end)
        if tokens and tokens[-1] in self._special_tokens and not self._ends.found:
            self._ends.add(self._special_tokens[tokens[-1]], is_special=True, may_end=may_end)
        if is_last and not self._ends.found:
            self._ends.add(self._detokenizer.flush(), may_end=may_end)
