"""The scheduler's mutable record of one request. Each kind of task has a subclass."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, NamedTuple

from optimum_gen.cache.pages import PageAllocator, PageTable
from optimum_gen.engine.batch import Results, Work
from optimum_gen.engine.shapes import Span
from optimum_gen.request import Output, Request

if TYPE_CHECKING:
    from optimum_gen.engine.sequence import Sequence


class RopeLimits(NamedTuple):
    """The lengths at which a model's RoPE starts to depend on how long the sequence is. Most models have none."""

    trained_length: int | None = None  # beyond this, a key depends on the length that it was computed at
    reread_length: int | None = None  # a sequence that grows past this is prefilled again


class RequestState(ABC):
    """What a request holds in the engine, and how far it has got."""

    def __init__(self, request_id: int, request: Request) -> None:
        self.id = request_id
        self.prompt = request.prompt.token_ids
        self.images = request.prompt.images
        self.max_length = request.max_length
        self.adapter = request.adapter
        self.salt = request.cache_scope
        self.ticket = request.ticket
        self.num_beams = 1  # how many rows it needs
        self.table = PageTable()
        self.sampler_rows: list[int] = []  # empty unless it is running
        self.cached_tokens = 0  # of its prompt, found in the prefix cache
        self.finished = False
        self.error: BaseException | None = None
        self._has_started = False
        self._admitted_at: float | None = None  # for the first time. It decides nothing, so ranks may differ in it

    @property
    def length(self) -> int:
        """How much of the KV cache it needs by now."""
        return self.max_length - 1

    @property
    def slot_length(self) -> int:
        """The length to make its slot for by now, in a cache with a slot for each sequence."""
        return self.max_length

    @property
    def earliest_start(self) -> int:
        """No later row of it starts before this position."""
        return self.table.length

    @abstractmethod
    def cacheable_tokens(self) -> list[int]:
        """The known tokens whose logits it does not need, and which may therefore come from the prefix cache."""

    @abstractmethod
    def prefill_span(self) -> Span | None:
        """The known tokens that the model must run on next. None once it is decoding."""

    @abstractmethod
    def work(self, span: Span) -> Work:
        """The row that prefills this much of them."""

    @abstractmethod
    def accept(self, results: Results, pages: PageAllocator) -> bool:
        """Take its share of a step's results. Returns whether it has an output to give."""

    @abstractmethod
    def output(self) -> Output:
        """What it has produced since the last call."""

    def note_admitted(self) -> None:
        if self._admitted_at is None:
            self._admitted_at = time.monotonic()

    def timed_output(self) -> Output:
        """`output`, with the time since the request left the queue."""
        if self._admitted_at is None:
            return self.output()
        return self.output()._replace(running_seconds=time.monotonic() - self._admitted_at)

    def sequences(self) -> list[Sequence]:
        """Its rows in a decode step."""
        return []

    def sampled_after(self, work: Work) -> Sequence | None:
        """The sequence that gets its next token from this row, if any does."""
        return None

    def goes_on_from(self, work: Work) -> bool:
        """False if its next row starts at an earlier position, so that a recurrent state should stay there."""
        return True

    def tables(self) -> list[PageTable]:
        return [self.table]

    def note_cached(self, count: int) -> None:
        if not self._has_started:  # what it finds of its own after preemption does not count
            self.cached_tokens = count
            self._has_started = True

    def leave(self) -> None:
        """It has lost its pages and its rows. Unless it has finished, it was preempted and is prefilled again."""
        self.sampler_rows = []

    def fail(self, error: BaseException) -> None:
        self.error = error
        self.finished = True
