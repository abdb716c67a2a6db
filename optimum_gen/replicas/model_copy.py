"""The model inside a replica. The driver calls `open`, `load` and `warm_up` in turn, and again after each restart."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from optimum_gen.engine.collector import spare_what_is_loaded
from optimum_gen.engine.sequence import Sequence
from optimum_gen.engine.session import Session, Stats
from optimum_gen.engine.state import RequestState
from optimum_gen.engine.warm_up import Workload
from optimum_gen.generator import Generator
from optimum_gen.loading.startup import Startup
from optimum_gen.options import Options
from optimum_gen.replicas import host, ranks
from optimum_gen.replicas.messages import Submit
from optimum_gen.replicas.resuming import Repeated, Resumed

if TYPE_CHECKING:
    from torch import Tensor

T = TypeVar("T")


class Opened(NamedTuple):
    """What only a process with the device can know."""

    options: Options
    dtype: str
    max_length: int
    limit: str  # its cause, as a refusal gives it


def open_copy(start: ranks.Start, options: Options, seat: host.Seat, index: int, die: ranks.Die) -> ModelCopy:
    host.take_seat(seat, index)
    if options.recipe_cache is not None:
        options = dataclasses.replace(options, recipe_cache=os.path.join(options.recipe_cache, f"replica-{index}"))
    if seat.ranks > 1:
        ranks.start_others(seat.ranks, start, options, die)
    return ModelCopy(start(options))


class ModelCopy:
    def __init__(self, startup: Startup) -> None:
        self._startup = startup
        self._session: Session | None = None
        self._leading = contextlib.ExitStack()

    @property
    def session(self) -> Session:
        assert self._session is not None
        return self._session

    def open(self) -> Opened:
        startup = self._startup
        return Opened(
            startup.options, str(startup.device.dtype), startup.processor.max_length, startup.processor._limit
        )

    def load(self) -> None:
        self._startup.group.share(None)
        self._session = Generator.from_startup(self._startup).session
        self._leading.enter_context(self._session.leading())
        self._startup.processor.grammars.prepare()
        spare_what_is_loaded()

    def warm_up(self, workload: Workload) -> None:
        self.session.warm_up(workload)
        spare_what_is_loaded()

    def inspect(self, function: Callable[[Startup], T]) -> T:
        return function(self._startup)

    def logits(self, tokens: list[int]) -> Tensor:
        return self.session.logits(tokens)

    def start(self, order: Submit) -> RequestState:
        processor = self._startup.processor
        request = order.recipe(processor.vocabulary)
        if isinstance(request, Sequence):
            request = sequence = self._continuing(request, order.known) if order.known else request
            sequence.grammar = processor.grammars.compile(sequence.params)
        self.session.submit(request)
        return request

    def cancel(self, request: RequestState) -> None:
        self.session.cancel(request)

    def step(self) -> list[RequestState]:
        return self.session.step()

    def stats(self) -> Stats:
        return self._session.stats() if self._session else Stats(0, 0, 0)

    def _continuing(self, fresh: Sequence, known: list[int]) -> Sequence:
        source, vocabulary = self._startup.source, self._startup.processor.vocabulary
        if source.family is None:
            repeated = Repeated(fresh.prompt, fresh.params, vocabulary, fresh.streams)
            repeated.known = known
            return repeated
        lengths = source.architecture.trained_length, source.architecture.reread_length
        return Resumed(fresh.prompt, fresh.params, fresh.streams, known, lengths, vocabulary)
