"""The one way to an engine. It serializes callers, routes outputs, and keeps all ranks in step."""

from __future__ import annotations

import contextlib
import functools
import itertools
import random
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from optimum_gen.engine.interface import Engine, Stats, TokenLogits
from optimum_gen.errors import GenerationError, InputError
from optimum_gen.parallel.group import Group
from optimum_gen.request import Output, Request, Sink, as_one_call

if TYPE_CHECKING:
    from torch import Tensor

    from optimum_gen.engine.warm_up import Workload
    from optimum_gen.loading.updating.weights import Weights

Order = tuple[Any, ...]  # the name of a call that rank 0 has made, and its arguments
ASLEEP = "The generator is asleep, and has no KV cache. Call wake() first."
HANDOVER_SECONDS = 0.001


class Session:
    """An engine that threads may share. Whichever thread steps it, each output goes to its own request's sink.

    On several ranks, either all make the same calls, or rank 0 makes them while `leading` and the rest `follow`.
    """

    def __init__(
        self,
        engine: Engine,
        group: Group,
        save_measurements: Callable[[], None] = lambda: None,
        weights: Weights | str = "This engine's weights cannot be updated.",
    ) -> None:
        """`weights` are the engine's, or else what an update is refused with."""
        self.engine = engine
        self.group = group
        self._save_measurements = save_measurements
        self._weights = weights
        self.is_asleep = False
        self._lock = threading.RLock()
        self._waiting_to_pause: set[int] = set()  # threads
        self._ids = itertools.count()
        self._sinks: dict[int, Sink] = {}  # of the unfinished requests
        self._seeds = random.Random(group.share(secrets.randbits(128)))
        self._next_seed = self._seeds.getrandbits(63)
        self._is_busy = False
        self._to_cancel: list[int] = []
        self._orders: list[Order] | None = None  # while leading: those that the other ranks have yet to get
        if engine.decoder is not None:
            engine.model.forward = _locked(self._lock, engine.model.forward)

    def stats(self) -> Stats:
        """Plain counts, which any thread may read at any time."""
        return self.engine.stats()

    def new_id(self) -> int:
        """An id for a request that will be submitted later. It never waits for a step."""
        return next(self._ids)

    def submit(self, request: Request, sink: Sink, request_id: int | None = None) -> int:
        """Queue a request, and return its id. If the engine refuses it, `sink` gets that output at once."""
        if request_id is None:
            request_id = self.new_id()
        with self._using_engine():
            try:
                self._require_ready()
                self.engine.submit(request_id, request.with_seed(self._next_seed) if request.needs_seed else request)
            except InputError as refusal:
                sink(Output(request_id, error=refusal))
                return request_id
            # The other ranks never hear of a refusal, so only an accepted request may use up a seed.
            if request.needs_seed:
                self._next_seed = self._seeds.getrandbits(63)
            self._sinks[request_id] = sink
            self._order("submit", request_id, request)
        return request_id

    def cancel(self, *request_ids: int) -> None:
        """Stop work on requests, and free what they hold. Nothing happens to one that has finished."""
        with self._using_engine():
            self._to_cancel += request_ids

    def step(self) -> None:
        """Run the model at most once, and hand each output to its sink."""
        self._give_way()
        with self._together("step"):
            for output in self.engine.step():
                sink = self._sinks.pop(output.id) if output.is_last else self._sinks[output.id]
                sink(output)

    def run(
        self, requests: Iterable[Request], ahead: int | None = None
    ) -> Generator[list[tuple[int, Output]], None, None]:
        """Step until `requests` are done. Yields each step's outputs, each behind its request's index in `requests`.

        With `ahead`, only so many requests are unfinished at a time. Leaving early cancels the rest.
        """
        waiting = enumerate(as_one_call(requests))
        unfinished: set[int] = set()  # ids
        arrived: deque[tuple[int, Output]] = deque()

        def receive(index: int, output: Output) -> None:
            arrived.append((index, output))

        try:
            while True:
                self._give_way()
                with self._lock:
                    for index, request in itertools.islice(waiting, ahead and ahead - len(unfinished)):
                        unfinished.add(self.submit(request, functools.partial(receive, index)))
                    if not unfinished:
                        return
                    if not arrived:  # else there is a refusal to report, or another caller's steps have served these
                        self.step()
                outputs = [arrived.popleft() for _ in range(len(arrived))]
                unfinished.difference_update(output.id for _, output in outputs if output.is_last)
                yield outputs
        finally:
            self.cancel(*unfinished)

    def warm_up(self, workload: Workload, progress: bool = False) -> None:
        with self._lock:
            self._require_ready()
            stats = self.stats()
            if stats.waiting or stats.running:
                raise InputError("warm_up cannot run while a stream is open.")
            with self._together("warm_up", workload):
                self.engine.warm_up(workload, progress)

    def prompt_logits(self, token_ids: list[int]) -> Tensor:
        """The logits at every position of one sequence, on the host."""
        with self._together("prompt_logits", token_ids):
            return self.engine.prompt_logits(token_ids)

    def last_logits(self) -> dict[int, TokenLogits]:
        """By id, for each request that got a token in the last step."""
        with self._lock:
            return self.engine.last_logits()

    def drop_graphs(self, cause: str) -> None:
        with self._together("drop_graphs", cause):
            self.engine.drop_graphs(cause)

    def save_measurements(self) -> None:
        with self._together("save_measurements"):
            self._save_measurements()

    def update_weights(self, named_tensors: Any) -> None:
        """Check the update, finish the unfinished requests on the old weights, and write it. All ranks call it."""
        if isinstance(self._weights, str):
            raise InputError(self._weights)
        with self._between_steps("update_weights"):
            with self.refusing_together():
                update = self._weights.check(named_tensors, reads_to_end=self.group.size > 1)
            if len(set(self.group.gather(update.digest()))) > 1:
                raise InputError("The ranks gave update_weights different names. Give every rank the same tensors.")
            self._finish_requests()
            with self._using_engine():
                self.engine.forget_results()
                self._weights.write(update)

    def sleep(self) -> None:
        """Finish the unfinished requests, and free the KV cache. All ranks call it."""
        with self._between_steps("sleep"):
            if not self.is_asleep:
                self._finish_requests()
                with self._using_engine():
                    self.engine.free_cache()
                self.is_asleep = True

    def wake(self) -> None:
        """Take the KV cache's memory back. All ranks call it."""
        with self._between_steps("wake"), self._using_engine():
            if self.is_asleep:
                self.engine.restore_cache()
                self.is_asleep = False

    @contextlib.contextmanager
    def uninterrupted(self) -> Iterator[None]:
        """A block whose requests all meet the same weights, since no other thread uses the engine meanwhile."""
        with self._lock:
            yield

    @contextlib.contextmanager
    def refusing_together(self) -> Iterator[None]:
        """A block in which every rank checks the same input. If any of them refuses it, all do.

        Their verdicts can differ, since a grammar's limit is on time.
        """
        group = self.group if self._orders is None else Group()  # a leader checks alone
        try:
            yield
        except InputError as refusal:
            group.gather(refusal)
            raise
        for other in group.gather(None):
            if other is not None:
                raise other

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
        own_ids: dict[int, int] = {}  # of the unfinished requests, by rank 0's ids

        def forget_when_done(leader_id: int, output: Output) -> None:
            if output.is_last:
                own_ids.pop(leader_id, None)

        while True:
            for name, *arguments in self.group.share(list[Order]()):
                if name == "leave":
                    return
                if name == "submit":
                    leader_id, request = arguments
                    own_ids[leader_id] = self.submit(request, functools.partial(forget_when_done, leader_id))
                elif name == "cancel":
                    self.cancel(own_ids.pop(arguments[0]))
                else:
                    getattr(self, name)(*arguments)

    def _require_ready(self) -> None:
        if self.is_asleep:
            raise InputError(ASLEEP)
        if not isinstance(self._weights, str) and self._weights.refusal is not None:
            raise InputError(self._weights.refusal)

    @contextlib.contextmanager
    def _between_steps(self, call: str) -> Iterator[None]:
        """Holds the lock for a whole call that changes the engine, so that no request comes in meanwhile."""
        thread = threading.get_ident()
        self._waiting_to_pause.add(thread)
        try:
            with self._lock:
                self._waiting_to_pause.discard(thread)
                if self._is_busy:
                    raise InputError(f"{call} cannot be called from within a step.")
                yield
        finally:
            self._waiting_to_pause.discard(thread)

    def _give_way(self) -> None:
        """Let a thread that waits to update have the lock. One that steps without a break could keep it for ever."""
        if self._waiting_to_pause:
            time.sleep(HANDOVER_SECONDS)

    def _finish_requests(self) -> None:
        """Step every request to its end here, since an open stream may be this thread's. Sinks keep the outputs."""
        while self._sinks:
            self.step()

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
        """The block of a call that may wait for the other ranks."""
        with self._using_engine():
            self._send(*order)
            try:
                yield
            except BaseException:
                self._orders = None  # they may be inside a collective, where no order can reach them
                raise

    @contextlib.contextmanager
    def _using_engine(self) -> Iterator[None]:
        """Holds the lock. A sink or the garbage collector may cancel in mid-step, so that waits for the block's end."""
        with self._lock:
            was_busy, self._is_busy = self._is_busy, True
            try:
                yield
            finally:
                try:
                    if not was_busy:
                        self._cancel_now()
                finally:
                    self._is_busy = was_busy

    def _cancel_now(self) -> None:
        while self._to_cancel:
            request_id = self._to_cancel.pop()
            if self._sinks.pop(request_id, None) is not None:
                self._order("cancel", request_id)
                self.engine.cancel(request_id)


def _locked(lock: threading.RLock, function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any, **keywords: Any) -> Any:
        with lock:
            return function(*arguments, **keywords)

    return call
