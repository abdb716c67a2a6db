"""What one prompt asks for."""

import difflib
import functools
import math
import numbers
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal, TypeVar

from optimum_gen.errors import InputError, require_integer

MAX_TOP_LOGPROBS = 20
MAX_LENGTH_PENALTY = 20  # it is an exponent
LEAST = {"max_new_tokens": 1, "min_new_tokens": 0, "top_k": 0, "seed": 0, "no_repeat_ngram_size": 0}
MAX_RETURN_SEQUENCES = 100_000
# What to do in place of a keyword of vLLM, OpenAI or transformers.
ELSEWHERE = {
    "Use max_new_tokens.": ("max_tokens", "max_completion_tokens", "max_gen_toks", "tokens_to_generate"),
    "Use max_new_tokens, which does not count the prompt.": ("max_length",),
    "Use min_new_tokens.": ("min_tokens", "min_length"),
    "Use end_strings.": ("stop", "stop_strings", "stop_sequences", "until"),
    "Use end_strings, which may name special tokens.": ("stop_token_ids", "eos_token_id"),
    "Use include_end_string.": ("include_stop_str_in_output",),
    "Use num_return_sequences.": ("n", "best_of"),
    "Use num_beams.": ("use_beam_search", "beam_width"),
    "Use bad_words.": ("bad_words_ids", "suppress_tokens"),
    "Use logprobs and top_logprobs.": ("output_scores", "output_logits"),
    "Use Generator.score.": ("prompt_logprobs",),
    "Use Generator.stream.": ("stream", "streamer"),
    "Give it to the Generator.": ("prompt_lookup_num_tokens",),
    "Drop it: it is not needed.": ("pad_token_id", "use_cache", "return_dict_in_generate", "attention_mask"),
}

Class = TypeVar("Class", bound=type[Any])


def _explaining_keywords(cls: Class) -> Class:
    """A dataclass would only raise a TypeError."""
    init, known = cls.__init__, [field.name for field in fields(cls)]

    @functools.wraps(init)
    def checked(self: Any, **keywords: Any) -> None:
        for name in sorted(keywords.keys() - known):
            advice = [advice for advice, names in ELSEWHERE.items() if name in names]
            advice += [f"Did you mean {near!r}?" for near in difflib.get_close_matches(name, known, n=1, cutoff=0.8)]
            raise InputError(" ".join([f"SamplingParams has no setting {name!r}.", *advice[:1]]))
        init(self, **keywords)

    cls.__init__ = checked
    return cls


@_explaining_keywords
@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """Greedy unless `do_sample`. A field left as None takes the checkpoint's generation config, as in transformers."""

    max_new_tokens: int | None = None
    min_new_tokens: int | None = None
    do_sample: bool = False
    temperature: float | None = None
    top_k: int | None = None  # 0 turns it off
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    end_strings: Sequence[str] = ()
    include_end_string: bool = False
    ignore_eos: bool = False
    logprobs: bool = False
    top_logprobs: int = 0
    num_return_sequences: int = 1
    num_beams: int = 1
    length_penalty: float | None = None
    early_stopping: bool | Literal["never"] | None = None
    no_repeat_ngram_size: int | None = None
    bad_words: Sequence[str | Sequence[int]] | None = None  # texts, or runs of token ids
    eos_alias: bool = True  # whether the end string <|endoftext|> also means the tokenizer's EOS
    hold_end_strings: bool = False  # until min_new_tokens are made
    is_chat: bool = False  # a turn also ends at the tokenizer's EOS
    known_tokens_only: bool = False  # bans the ids that the model has beyond its tokenizer's

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, int) and abs(value) > sys.float_info.max:  # Python may even refuse to print it
                raise InputError(f"{name} is out of range: it has over 300 digits.")
            if isinstance(value, str) and isinstance(getattr(SamplingParams, name), bool):  # "false" would be true
                raise InputError(f"{name} must be True or False; got {value!r:.60}.")
        for name, least in LEAST.items():
            if getattr(self, name) is not None:
                require_integer(name, getattr(self, name), least)
        require_integer("top_logprobs", self.top_logprobs, 0, MAX_TOP_LOGPROBS)
        if self.max_new_tokens is not None and (self.min_new_tokens or 0) > self.max_new_tokens:
            raise InputError(f"min_new_tokens ({self.min_new_tokens}) exceeds max_new_tokens ({self.max_new_tokens}).")
        if self.temperature == 0 and self.do_sample:
            raise InputError("temperature must be above 0 when sampling. For the likeliest tokens, drop do_sample.")
        _require_number("temperature", self.temperature, zero_allowed=True)
        _require_number("top_p", self.top_p, most=1)
        _require_number("min_p", self.min_p, most=1, zero_allowed=True)
        _require_number("repetition_penalty", self.repetition_penalty)
        object.__setattr__(self, "end_strings", _checked_end_strings(self.end_strings))
        if isinstance(self.bad_words, str):
            object.__setattr__(self, "bad_words", (self.bad_words,))
        elif isinstance(self.bad_words, Iterator):  # it would be used up by the first prompt
            object.__setattr__(self, "bad_words", tuple(self.bad_words))
        self._check_search()

    def _check_search(self) -> None:
        require_integer("num_beams", self.num_beams, 1)
        require_integer("num_return_sequences", self.num_return_sequences, 1, MAX_RETURN_SEQUENCES)
        if self.early_stopping not in (None, True, False, "never"):
            raise InputError(f"early_stopping must be true, false or never; got {self.early_stopping!r}.")
        penalty = self.length_penalty
        if penalty is not None and not (isinstance(penalty, int | float) and abs(penalty) <= MAX_LENGTH_PENALTY):
            raise InputError(f"length_penalty must lie between ±{MAX_LENGTH_PENALTY}; got {penalty!r}.")
        if self.num_beams > 1 and (self.do_sample or self.top_logprobs):
            raise InputError("Beam search takes neither do_sample nor top_logprobs. Drop that, or num_beams.")
        if self.num_return_sequences > self.num_beams and not self.do_sample:
            raise InputError(
                f"num_return_sequences={self.num_return_sequences} needs do_sample, or at least as many num_beams."
            )


def _require_number(name: str, value: float | None, most: float = math.inf, zero_allowed: bool = False) -> None:
    if value is None:
        return
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)
    if not is_number or value < 0 or value > most or (value == 0 and not zero_allowed):
        bounds = ("of at least 0" if zero_allowed else "above 0") + (f" and at most {most}" if most < math.inf else "")
        raise InputError(f"{name} must be a number {bounds}; got {value!r}.")


def _checked_end_strings(given: object) -> tuple[str, ...]:
    if given is None:
        return ()
    strings = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if not all(isinstance(string, str) and string for string in strings):
        raise InputError(f"end_strings must be strings that are not empty; got {given!r}.")
    return strings
