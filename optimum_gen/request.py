"""The engine's messages: a `Request` goes down, and `Output`s come up. Both are plain data, and both pickle."""

import itertools
from collections import abc
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from optimum_gen.errors import GenerationError, InputError
from optimum_gen.fair_queue import Ticket
from optimum_gen.params import SamplingParams
from optimum_gen.results import Completion, FinishReason

_call_numbers = itertools.count()


@dataclass(frozen=True, kw_only=True)
class PromptImage:
    """An image in a prompt. It travels as its file, which is far smaller than the encoder's input."""

    file: bytes = field(repr=False, compare=False)
    digest: bytes  # of the file
    positions: tuple[int, ...] = ()  # of its tokens in the prompt
    rows: int
    columns: int
    piece_tokens: int  # how many of its tokens the encoder gives at once
    encoder_size: int  # what those are padded to, where each shape costs a graph
    is_two_way: bool = False  # its tokens attend to each other, so no chunk may end among them


class ImageLoad(NamedTuple):
    """As much of a job's images as decides its graphs."""

    encoder_sizes: list[int]
    is_two_way: bool


@dataclass(frozen=True)
class TokenPrompt:
    """A prompt that has been tokenized and checked."""

    token_ids: list[int]
    images: tuple[PromptImage, ...] = ()


@dataclass(frozen=True)
class Generate:
    """The task of continuing a prompt. Every field of `params` that has a default is filled in."""

    params: SamplingParams
    # Tokens that another engine has already generated for this request. Generation goes on behind them.
    resume_tokens: tuple[int, ...] = ()
    # The constraint of `params`, compiled. It cannot be pickled, so a replica compiles its own.
    grammar: Any = field(default=None, compare=False, repr=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return Generate, (self.params, self.resume_tokens)

    @property
    def max_new_tokens(self) -> int:
        assert self.params.max_new_tokens is not None
        return self.params.max_new_tokens


@dataclass(frozen=True)
class ScoreTask:
    """The task of finding how likely each of several continuations of a prompt is."""

    continuations: list[list[int]]
    top_logprobs: int = 0

    @property
    def max_new_tokens(self) -> int:
        return max(map(len, self.continuations))


@dataclass(frozen=True)
class PoolTask:
    """The task of pooling a prompt's last states into an embedding, or into a classifier's scores."""

    token_types: list[int] | None = None  # for each token of a pair, which of the two texts it is in
    first_pooled: int = 0  # the tokens before this one are read, but left out of the pooling
    dimensions: int | None = None  # how many leading numbers of an embedding are kept

    @property
    def max_new_tokens(self) -> int:
        return 0


@dataclass(frozen=True)
class Request:
    """One prompt, and what to do with it."""

    prompt: TokenPrompt
    task: Generate | ScoreTask | PoolTask
    adapter: str | None = None  # the name of a LoRA adapter
    cache_salt: str | None = None  # only requests with the same salt share a prefix
    streams: bool = False  # each token is read from the device as soon as it is sampled, and comes with its text
    ticket: Ticket = field(default_factory=Ticket)  # it decides when the request runs, and never its answer

    @classmethod
    def to_generate(
        cls,
        token_ids: list[int],
        params: SamplingParams,
        streams: bool = False,
        grammar: Any = None,
        images: tuple[PromptImage, ...] = (),
    ) -> "Request":
        task = Generate(params, grammar=grammar)
        ticket = Ticket(priority=params.priority)
        return cls(TokenPrompt(token_ids, images), task, params.adapter, params.cache_salt, streams, ticket)

    @property
    def params(self) -> SamplingParams:
        """The settings of a request that generates."""
        assert isinstance(self.task, Generate)
        return self.task.params

    @property
    def max_length(self) -> int:
        """The most tokens that one of its sequences can reach, prompt included."""
        return len(self.prompt.token_ids) + self.task.max_new_tokens

    @property
    def cache_scope(self) -> str:
        """Nothing that was computed for a request is reused outside its scope: its API key and its salt."""
        return repr((self.ticket.tenant, self.cache_salt or ""))

    @property
    def needs_seed(self) -> bool:
        return isinstance(self.task, Generate) and self.params.do_sample and self.params.seed is None

    def with_seed(self, seed: int) -> "Request":
        assert isinstance(self.task, Generate)
        return replace(self, task=replace(self.task, params=self.params.updated(seed=seed)))


class Output(NamedTuple):
    """What a request has produced since its previous output. Its last output has `result` or `error`.

    The texts and token lists of a request's outputs join to those of its (best) completion.
    """

    id: int
    text: str = ""
    token_ids: abc.Sequence[int] = ()
    logprobs: abc.Sequence[float] = ()
    top_logprobs: abc.Sequence[dict[int, float]] = ()
    cached_tokens: int = 0  # of the prompt, found in the prefix cache
    finish_reason: FinishReason | None = None
    stop_string: str | None = None  # the end string that finished it
    # A `Completion` for each returned beam, a `Score` for each continuation, or one pooled list of numbers.
    result: list[Any] | None = None
    error: BaseException | None = None
    reasoning_tokens: int = 0  # among all of its tokens so far, and not only the new ones
    running_seconds: float = 0.0  # since it first left the queue. A duration, since a replica has another clock

    @property
    def is_last(self) -> bool:
        return self.result is not None or self.error is not None

    @property
    def is_refusal(self) -> bool:
        """Whether the engine turned the request down before any work."""
        return isinstance(self.error, InputError) and not isinstance(self.error, GenerationError)

    def whole(self) -> "Output":
        """A last output as if it had been the only one: with all the text and tokens of its best completion."""
        if self.result is None or self.finish_reason is None:
            return self
        best: Completion = self.result[0]
        return self._replace(
            text=best.text, token_ids=best.token_ids, logprobs=best.logprobs or (), top_logprobs=best.top_logprobs or ()
        )

    def unwrap(self) -> list[Any]:
        """The result of a last output. If it has an error instead, that is raised."""
        if self.error is not None:
            raise self.error
        assert self.result is not None
        return self.result


Sink = abc.Callable[[Output], object]  # it is called on the thread that steps the engine, and must not block


def as_one_call(requests: abc.Iterable[Request]) -> abc.Iterator[Request]:
    """The requests, marked to take their turns as one. A replica's requests keep the marks of their driver."""
    call = next(_call_numbers)
    for request in requests:
        is_marked = request.ticket.call is not None
        yield request if is_marked else replace(request, ticket=request.ticket._replace(call=call))


def completions_of(requests: abc.Sequence[Request], last_outputs: abc.Sequence[Output]) -> list[Completion]:
    """The completions of these requests, in order. A `GenerationError` is raised with those that succeeded."""
    try:
        return [completion for output in last_outputs for completion in output.unwrap()]
    except GenerationError as error:
        for request, output in zip(requests, last_outputs, strict=True):
            expected = request.params.num_return_sequences if request.params.beams > 1 else 1
            error.completions += output.result or [None] * expected
        raise


def prefix_key(token_ids: list[int], images: abc.Sequence[PromptImage]) -> list[int]:
    """The start of a sequence as prefixes are compared: each token of an image is that image's whole digest."""
    if not images:
        return token_ids
    key = list(token_ids)
    for image in images:
        number = -1 - int.from_bytes(image.digest, "big")  # no token id is negative
        for position in image.positions:
            if position < len(key):
                key[position] = number
    return key


def outgrows(limit: int, prompt_length: int, new_tokens: int) -> bool:
    """Whether the model runs on a sequence both within `limit` and beyond it. It never runs on the last token."""
    return prompt_length <= limit < prompt_length + new_tokens - 1
