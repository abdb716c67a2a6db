"""The loop that steps a session for callers on other threads: the server, asyncio programs and a replica's driver."""

import contextlib
import functools
import queue
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

from optimum_gen.engine.session import Session
from optimum_gen.errors import DroppedError
from optimum_gen.request import Output, Request, Sink, as_one_call


class EngineLoop:
    """A session behind a queue. One thread runs it. Any thread may call the rest, and none waits for a step."""

    def __init__(
        self, session: Session, around_step: Callable[[], AbstractContextManager[object]] = contextlib.nullcontext
    ) -> None:
        """Each step runs inside a context that `around_step` makes."""
        self.session = session
        self._around_step = around_step
        self._orders = queue.SimpleQueue[Callable[[], object]]()
        self._sinks: dict[int, Sink] = {}  # of the unfinished requests
        self._is_stopping = False

    @property
    def num_open(self) -> int:
        """How many unfinished requests the session holds for this loop."""
        return len(self._sinks)

    def submit(self, requests: Sequence[Request], sink: Callable[[int, Output], object]) -> list[int]:
        """Queue requests, all before the same step, and return their ids. They take their turns as one call.

        `sink` gets each output behind its request's index, on the loop's thread. A refusal is an output too.
        """
        request_ids = [self.session.new_id() for _ in requests]

        def order() -> None:
            with self.session.uninterrupted():
                for index, (request_id, request) in enumerate(zip(request_ids, as_one_call(requests), strict=True)):
                    self._sinks[request_id] = functools.partial(sink, index)
                    self.session.submit(request, self._deliver, request_id)

        self.post(order)
        return request_ids

    def cancel(self, *request_ids: int) -> None:
        """Their sinks get no last output. Nothing happens to a request that has finished."""
        self.post(functools.partial(self._cancel, request_ids))

    def post(self, order: Callable[[], object]) -> None:
        """Run `order` between two steps, after all that was submitted or cancelled before. Its error ends `run`."""
        self._orders.put(order)
        self.session.engine.wake()

    def stop(self) -> None:
        """Make `run` return once the requests that were submitted before are done."""
        self.post(functools.partial(setattr, self, "_is_stopping", True))

    def run(self, heartbeat: float | None = None, until_idle: bool = False) -> None:
        """Obey orders and step. If a step raises, every unfinished request is dropped, and the error goes on.

        With a `heartbeat`, an idle loop takes an empty step every so many seconds, which fails if a rank has died.
        """
        try:
            while True:
                self._obey_orders()
                if not self._sinks:
                    if self._is_stopping or until_idle:
                        return
                    with contextlib.suppress(queue.Empty):
                        self._orders.get(timeout=heartbeat)()
                        continue
                self._step()
        except BaseException as error:
            self._abandon_all(error)
            raise

    def _obey_orders(self) -> None:
        while not self._orders.empty():
            self._orders.get()()

    def _step(self) -> None:
        with self._around_step():
            self.session.step()

    def _cancel(self, request_ids: tuple[int, ...]) -> None:
        self.session.cancel(*request_ids)
        for request_id in request_ids:
            self._sinks.pop(request_id, None)

    def _deliver(self, output: Output) -> None:
        sink = self._sinks.pop(output.id) if output.is_last else self._sinks[output.id]
        sink(output)

    def _abandon_all(self, error: BaseException) -> None:
        try:
            self.session.cancel(*self._sinks)
        finally:
            for request_id in list(self._sinks):
                self._deliver(Output(request_id, error=DroppedError(error)))
