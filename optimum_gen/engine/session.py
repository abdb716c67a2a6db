"""The one way to the engine. It owns the lock, and sees to it that all ranks make the same calls."""

from __future__ import annotations

import contextlib
import itertools
import random
import secrets
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from optimum_gen.engine.sequence import Sequence, Vocabulary
from optimum_gen.engine.state import RequestState
from optimum_gen.errors import GenerationError, InputError
from optimum_gen.parallel.group import Group

if TYPE_CHECKING:
    from torch import Tensor

    from optimum_gen.engine.warm_up import Workload
    from optimum_gen.model.decoder import Decoder


class Stats(NamedTuple):
    waiting: int
    running: int
    rows: int  # how many texts can be decoded together
    graphs_built: int = 0
    decode_steps: int = 0
    drafted: int = 0  # tokens
    accepted: int = 0
    pages: int = 0  # in the pool
    pages_held: int = 0  # the others are free, or hold a prefix that may be evicted
    preempted: int = 0  # requests that had to give up their pages, ever

    @property
    def acceptance_rate(self) -> float:
        return self.accepted / max(self.drafted, 1)


class Engine(Protocol):
    """A family's engine, or the plain one of a model without a family."""

    model: Any

    @property
    def decoder(self) -> Decoder | None: ...
    @property
    def past_key_values(self) -> list[list[Tensor]] | None: ...
    def submit(self, request: RequestState) -> None: ...
    def cancel(self, request: RequestState) -> None: ...
    def step(self) -> list[RequestState]: ...
    def warm_up(self, workload: Workload, progress: bool = False) -> None: ...
    def drop_graphs(self, cause: str) -> None: ...
    def last_logits(self) -> dict[Sequence, Tensor]: ...
    def stats(self) -> Stats: ...


class Session:
    """On several ranks, either all make the same calls, or rank 0 makes them while `leading` and the rest `follow`."""

    def __init__(self, engine: Engine, group: Group, vocabulary: Vocabulary, save: Callable[[], None]) -> None:
        self.engine, self.group, self._vocabulary, self._save = engine, group, vocabulary, save
        self.lock = threading.RLock()
        self._seeds = random.Random(group.share(secrets.randbits(128)))
        self._is_busy = False
        self._to_cancel: list[RequestState] = []
        self._orders: list[tuple[Any, ...]] | None = None  # while leading: those that the other ranks have yet to get
        if engine.decoder is not None:
            engine.model.forward = _locked(self.lock, engine.model.forward)

    def stats(self) -> Stats:
        """Plain counts, which any thread may read at any time."""
        return self.engine.stats()

    def submit(self, request: RequestState) -> None:
        with self._using_engine():
            self.engine.submit(request)  # first, so that the other ranks never hear of one that it refuses
            self._order("submit", id(request), request.recipe())
            if isinstance(request, Sequence) and request.params.do_sample and request.params.seed is None:
                request.params = request.params.updated(seed=self._seeds.getrandbits(63))

    def cancel(self, request: RequestState) -> None:
        """Stop work on a request, and free what it holds. Nothing happens if it has finished."""
        with self._using_engine():
            self._to_cancel.append(request)

    def step(self) -> list[RequestState]:
        """Run the model at most once. Returns the requests that have news: tokens on the host, or their end."""
        with self._together("step"):
            return self.engine.step()

    def run(
        self, requests: Iterable[RequestState], ahead: int | None = None
    ) -> Generator[list[RequestState], None, None]:
        """Step until `requests` are done, yielding each step's news. Leaving early cancels the rest.

        With `ahead`, only so many are taken from `requests` at a time.
        """
        source, unfinished = iter(requests), OrderedDict[RequestState, None]()
        try:
            while True:
                with self.lock:
                    for request in itertools.islice(source, ahead and ahead - len(unfinished)):
                        self.submit(request)
                        unfinished[request] = None
                if not unfinished:
                    return
                yield (news := self.step())
                for request in news:
                    if request.finished:
                        unfinished.pop(request, None)
                while unfinished and next(iter(unfinished)).finished:  # by another caller's steps
                    unfinished.popitem(last=False)
        finally:
            with self._using_engine():
                self._to_cancel += unfinished

    def warm_up(self, workload: Workload, progress: bool = False) -> None:
        with self.lock:
            if any(self.stats()[:2]):
                raise InputError("warm_up cannot run while a stream is open.")
            with self._together("warm_up", workload):
                self.engine.warm_up(workload, progress)

    def logits(self, tokens: list[int]) -> Tensor:
        """At every position of one text, on the host. Steps keep only the likeliest tokens, so it takes a pass."""
        import torch

        with self._together("logits", tokens), torch.no_grad():
            model = self.engine.model
            return model(torch.tensor([tokens]).to(model.device)).logits.cpu()[0].float()

    def last_logits(self) -> dict[Sequence, Tensor]:
        """On the host, for each sequence that got a token in the last step."""
        with self.lock:
            return self.engine.last_logits()

    def drop_graphs(self, cause: str) -> None:
        with self._together("drop_graphs", cause):
            self.engine.drop_graphs(cause)

    def save_measurements(self) -> None:
        with self._together("save_measurements"):
            self._save()

    @contextlib.contextmanager
    def leading(self) -> Iterator[None]:
        """For rank 0. The others leave `follow` when this block ends, even with a refusal or a failed request."""
        self._orders = []
        try:
            yield
        except (InputError, GenerationError, BrokenPipeError):
            self._send("leave")
            raise
        else:
            self._send("leave")
        finally:
            self._orders = None

    def follow(self) -> None:
        """For the other ranks: do what rank 0 does, until it stops `leading`."""
        requests = weakref.WeakValueDictionary[int, RequestState]()  # the engine keeps those that are unfinished
        while True:
            for name, *arguments in self.group.share(list[tuple[Any, ...]]()):
                if name == "leave":
                    return
                if name == "submit":
                    self.submit(request := arguments[1](self._vocabulary))
                    requests[arguments[0]] = request
                elif name == "cancel":
                    self.cancel(requests[arguments[0]])
                else:
                    getattr(self, name)(*arguments)

    def _order(self, *order: Any) -> None:
        if self._orders is not None and self.group.size > 1:
            self._orders.append(order)

    def _send(self, *order: Any) -> None:
        self._order(*order)
        if self._orders:
            orders, self._orders = self._orders, []
            self.group.share(orders)

    @contextlib.contextmanager
    def _together(self, *order: Any) -> Iterator[None]:
        """For a call that may wait for the other ranks."""
        with self._using_engine():
            self._send(*order)
            try:
                yield
            except BaseException:
                self._orders = None  # they may be inside a collective, where no order can reach them
                raise

    @contextlib.contextmanager
    def _using_engine(self) -> Iterator[None]:
        """The garbage collector may close a stream in the middle of a step, so cancelling waits for the step's end."""
        with self.lock:
            was_busy, self._is_busy = self._is_busy, True
            try:
                yield
            finally:
                try:
                    while self._to_cancel and not was_busy:
                        if not (request := self._to_cancel.pop()).finished:
                            self._order("cancel", id(request))
                            self.engine.cancel(request)
                finally:
                    self._is_busy = was_busy


def _locked(lock: threading.RLock, function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any, **keywords: Any) -> Any:
        with lock:
            return function(*arguments, **keywords)

    return call
