"""What one prompt asks for."""

import copy
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, TypeVar

from optimum_gen.errors import InputError
from optimum_gen.keywords import values
from optimum_gen.keywords.declaring import ON_OR_OFF, check_values, declared, option
from optimum_gen.keywords.foreign import refuse_unknown

MAX_TOP_LOGPROBS, MAX_SALT = 20, 1024
MIN_PRIORITY, MAX_PRIORITY = -(2**63), 2**63 - 1
DEFAULT_NEW_TOKENS = 100  # for a text that is no chat, if the checkpoint sets no budget either
SAMPLING, BEAMS, END_STRINGS = "--do_sample", "--num_beams", "--end_strings"
CONSTRAINTS = ("json_schema", "regex", "choices", "grammar")
MASKS = ("allowed_token_ids", "thinking_token_budget")  # like constraints, they act through a mask of tokens
PENALTIES = ("presence_penalty", "frequency_penalty", "logit_bias")
ONE_VALUE = {"nargs": None, "action": "store", "metavar": "JSON"}
FILE_OR_TEXT = ONE_VALUE | {"type": values.file_or_text, "metavar": "FILE_OR_TEXT"}


Class = TypeVar("Class", bound=type[Any])
_sampling = functools.partial(option, needs=(SAMPLING,))
_beams = functools.partial(option, needs=(BEAMS,))
_penalty = functools.partial(option, 0.0, least=-2, most=2, served=True)
_constraint = functools.partial(option, None, group="structured output")
_READERS: dict[str, Callable[[Any], Any]] = {
    "logit_bias": values.biases,
    "stop_token_ids": functools.partial(values.token_ids, "stop_token_ids"),
    "allowed_token_ids": functools.partial(values.token_ids, "allowed_token_ids"),
    "json_schema": values.schema,
    "regex": functools.partial(values.text, "regex"),
    "choices": functools.partial(values.texts, "choices", most=values.MAX_CHOICES),
    "grammar": functools.partial(values.text, "grammar"),
    "reasoning_start": functools.partial(values.text, "reasoning_start", most=values.MAX_NAME),
    "reasoning_end": functools.partial(values.text, "reasoning_end", most=values.MAX_NAME),
    "adapter": functools.partial(values.text, "adapter", most=values.MAX_NAME),
    "keep_tokens": functools.partial(values.texts, "keep_tokens", most=values.MAX_ENTRIES),
}


def _explaining_keywords(cls: Class) -> Class:
    """A dataclass would only raise a TypeError."""
    init = cls.__init__

    @functools.wraps(init)
    def checked(self: Any, **keywords: Any) -> None:
        refuse_unknown(keywords, declared(self.__class__), "SamplingParams has no setting")
        init(self, **keywords)

    cls.__init__ = checked
    return cls


@_explaining_keywords
@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """Greedy unless `do_sample`. A field left as None takes the checkpoint's generation config, as in transformers."""

    max_new_tokens: int | None = option(
        None, "the most tokens to generate (default: the checkpoint's, else 100, or for a chat all that fit)", least=1
    )
    min_new_tokens: int | None = option(None, "forbid EOS until this many tokens are generated", least=0, fallback=0)
    do_sample: bool = option(False, "sample, in place of taking the likeliest token")
    temperature: float | None = _sampling(None, "divide the logits by this when sampling", least=0, fallback=1.0)
    top_k: int | None = _sampling(None, "sample from the N likeliest tokens, or from all for 0", least=0, fallback=50)
    top_p: float | None = _sampling(
        None, "sample from the likeliest tokens that hold this much probability", above=0, most=1, fallback=1.0
    )
    min_p: float | None = _sampling(
        None, "drop tokens below this share of the top token's probability", least=0, most=1, fallback=0.0, served=True
    )
    repetition_penalty: float | None = option(
        None, "a value above 1 discourages repeated tokens", above=0, fallback=1.0, served=True
    )
    seed: int | None = option(None, "the first prompt's seed; each next one adds 1", least=0, flag={"default": 27})
    end_strings: Sequence[str] = option((), "stop at any of these strings, and leave it out of the text")
    include_end_string: bool = option(False, "keep the end string in the text", needs=(END_STRINGS,))
    ignore_eos: bool = option(False, "go on past EOS (default: in timed runs only)", served=True, flag=ON_OR_OFF)
    logprobs: bool = option(False)
    top_logprobs: int = option(0, least=0, most=MAX_TOP_LOGPROBS)
    num_return_sequences: int = option(1, "outputs per prompt, with sampling or beams", least=1, most=100_000)
    num_beams: int | None = option(None, "run beam search with this many beams", least=1, fallback=1)
    length_penalty: float | None = _beams(
        None, "beam search's exponent of length; above 0 favours long texts", least=-20, most=20, fallback=1.0
    )
    early_stopping: bool | Literal["never"] | None = _beams(
        None,
        "when beam search stops, as in transformers",
        choices=(True, False, "never"),
        fallback=False,
        flag={"nargs": "?"},
    )
    no_repeat_ngram_size: int | None = option(None, "never repeat an n-gram of this many tokens", least=0, fallback=0)
    bad_words: Sequence[str | Sequence[int]] | None = option(
        None, "never generate these words"
    )  # texts, or runs of ids
    eos_alias: bool = option(True)  # whether the end string <|endoftext|> also means the tokenizer's EOS
    hold_end_strings: bool = option(False)  # until min_new_tokens are made
    is_chat: bool = option(False)  # a turn also ends at the tokenizer's EOS
    known_tokens_only: bool = option(False)  # bans the ids that the model has beyond its tokenizer's
    cache_salt: str | None = option(None, served=True)  # only requests with the same one share a prefix
    priority: int = option(0, least=MIN_PRIORITY, most=MAX_PRIORITY)  # lower goes first, and may preempt
    presence_penalty: float = _penalty("subtract this from the logit of each token that was already generated")
    frequency_penalty: float = _penalty("subtract this from a token's logit for each time that it was generated")
    logit_bias: Mapping[int, float] | None = option(None, 'added to logits, as in {"13": -100}', flag=ONE_VALUE)
    stop_token_ids: Sequence[int] | None = option(())  # no flag, for which vLLM's --stop would be short
    allowed_token_ids: Sequence[int] | None = option(None)  # no other token is generated, not even EOS
    json_schema: Mapping[str, Any] | str | None = _constraint("write JSON that fits this schema", flag=FILE_OR_TEXT)
    regex: str | None = _constraint("write a text that matches this regular expression")
    choices: Sequence[str] | None = _constraint("write exactly one of these texts")
    grammar: str | None = _constraint("write a text of this Lark or GBNF grammar", flag=FILE_OR_TEXT)
    reasoning_end: str | None = _constraint(
        "the marker that ends reasoning; constraints and end strings apply after it"
    )
    reasoning_start: str | None = _constraint("the marker that starts reasoning; a text that begins otherwise has none")
    thinking_token_budget: int | None = option(None, "close the reasoning by force after this many tokens", least=0)
    adapter: str | None = option(None)
    skip_special_tokens: bool = option(True)
    keep_tokens: Sequence[str] = option(())  # special tokens that stay in the text even so

    # Not a setting: the reader notes here that nobody chose the budget, so the text will probably end well before it.
    is_open_ended: ClassVar[bool] = False
    # Nor is this: the tokens of `reasoning_end`, which the reader notes where there is a `thinking_token_budget`.
    closing_tokens: ClassVar[tuple[int, ...]] = ()
    # Nor this: the markers that a chat's model writes around its answer, in which no end string may match.
    framing: ClassVar[tuple[str, ...]] = ()

    def __post_init__(self) -> None:
        self._check(_READERS)

    def updated(self, **changes: Any) -> "SamplingParams":
        """As `dataclasses.replace`, but the schemas and lists that stay are shared, and are not read again."""
        twin = copy.copy(self)
        vars(twin).update(changes)
        twin._check([name for name in changes if name in _READERS])
        return twin

    def _check(self, unread: Iterable[str]) -> None:
        check_values(self)
        if self.max_new_tokens is not None and (self.min_new_tokens or 0) > self.max_new_tokens:
            raise InputError(f"min_new_tokens ({self.min_new_tokens}) exceeds max_new_tokens ({self.max_new_tokens}).")
        if self.temperature == 0 and self.do_sample:
            raise InputError("temperature must be above 0 when sampling. For the likeliest tokens, drop do_sample.")
        if not isinstance(self.cache_salt, str | None) or len(self.cache_salt or "") > MAX_SALT:
            raise InputError(f"cache_salt must be a text of at most {MAX_SALT} characters.")
        ends = () if self.end_strings is None else self.end_strings
        ends = tuple(ends) if isinstance(ends, Iterable) and not isinstance(ends, str) else (ends,)
        if not all(isinstance(end, str) and end for end in ends):
            raise InputError(f"end_strings must be strings that are not empty; got {self.end_strings!r}.")
        object.__setattr__(self, "end_strings", ends)
        if isinstance(self.bad_words, str):
            object.__setattr__(self, "bad_words", (self.bad_words,))
        elif isinstance(self.bad_words, Iterator):  # it would be used up by the first prompt
            object.__setattr__(self, "bad_words", tuple(self.bad_words))
        self._read_values(unread)
        if self.beams > 1 and (self.do_sample or self.top_logprobs):
            raise InputError("Beam search takes neither do_sample nor top_logprobs. Drop that, or set num_beams to 1.")
        if self.num_return_sequences > self.beams and not self.do_sample:
            raise InputError(
                f"num_return_sequences={self.num_return_sequences} needs do_sample, or at least as many num_beams."
            )

    @property
    def beams(self) -> int:
        """`num_beams` as a number, also while it is unset."""
        return self.num_beams or 1

    @property
    def constraint(self) -> str | None:
        """The name of the field that constrains the text."""
        return next((name for name in CONSTRAINTS if getattr(self, name) is not None), None)

    def _read_values(self, names: Iterable[str]) -> None:
        for name in names:
            value, default = getattr(self, name), declared(SamplingParams)[name].default
            object.__setattr__(self, name, default if value is None or value is default else _READERS[name](value))
        if self.choices == ():
            raise InputError("choices must hold at least one text.")
        if self.allowed_token_ids == ():
            raise InputError("allowed_token_ids must hold at least one token id.")
        if self.reasoning_start and not self.reasoning_end:
            raise InputError("reasoning_start needs reasoning_end.")
        constraints = [name for name in CONSTRAINTS if getattr(self, name) is not None]
        if len(constraints) > 1:
            raise InputError(f"A text takes one constraint; got {' and '.join(constraints)}.")
        if constraints and self.ignore_eos:
            raise InputError(f"{constraints[0]} ends its text with EOS, so it cannot go with ignore_eos.")
        unfit = constraints + [name for name in PENALTIES if getattr(self, name)]
        unfit += [name for name in MASKS if getattr(self, name) is not None]
        if self.beams > 1 and unfit:
            raise InputError(f"Beam search does not take {unfit[0]}. Drop that, or set num_beams to 1.")


FALLBACKS = {name: each.fallback for name, each in declared(SamplingParams).items() if each.fallback is not None}
SAMPLING_ONLY = tuple(name for name, each in declared(SamplingParams).items() if SAMPLING in each.needs)
