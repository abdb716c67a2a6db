"""The HTTP side's view of the engine: who is let in, and who gets which update. It lives on the event loop."""

from __future__ import annotations

import asyncio
import logging
import queue
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from optimum_gen.errors import InputError
from optimum_gen.server.errors import ApiError
from optimum_gen.server.metrics import Metrics
from optimum_gen.server.settings import SMALL_BODY
from optimum_gen.server.tasks import Choice, Update

logger = logging.getLogger(__name__)

State = Literal["starting", "ready", "stopping", "failed"]

UNAVAILABLE = {
    "starting": "The server is still loading or warming up. /health says when it is ready.",
    "stopping": "The server is shutting down.",
    "failed": "The engine has stopped, and the server is shutting down. Its log has the cause.",
}


class Ticket:
    """One request's choices. Updates pile up here, so the engine never waits for a client that reads slowly."""

    def __init__(self, choices: list[Choice]) -> None:
        self.choices, self.unfinished = choices, len(choices)
        self.error: ApiError | None = None
        self.accepted = False  # by the session
        self._updates: list[Update] = []
        self._news = asyncio.Event()

    def accept(self) -> None:
        self.accepted = True
        self._news.set()

    def add(self, update: Update) -> None:
        self._updates.append(update)
        self.unfinished -= update.finish_reason is not None
        self._news.set()

    def fail(self, error: ApiError) -> None:
        self.error = error
        self._news.set()

    async def require_accepted(self) -> None:
        """A refusal needs a status of its own, so nothing may be sent before this."""
        await self._news.wait()
        if self.error and not self.accepted:
            raise self.error

    async def updates(self) -> AsyncIterator[list[Update]]:
        """Each time, all that has come since the last."""
        while self.unfinished or self._updates:
            if self._updates:
                updates, self._updates = self._updates, []
                yield updates
            elif self.error:
                raise self.error
            else:
                self._news.clear()
                await self._news.wait()


@dataclass
class Claim:
    """What one request holds, from its headers until the client has its answer."""

    places: int = 0
    body_size: int = 0


class Dispatcher:
    def __init__(self, room: int, body_room: int, metrics: Metrics) -> None:
        """Requests are turned away once `room` places are taken, and large ones beyond `body_room` bytes of bodies."""
        self.state: State = "starting"
        self.closed = asyncio.Event()  # set once no new request can be submitted
        # For the worker: a ticket when it comes, and again if it is dropped. None tells it to finish and return.
        self.orders = queue.SimpleQueue[Ticket | None]()
        self.wake: Callable[[], None] = lambda: None  # ends the worker's step, if that only waits for replicas
        self.room, self._body_room, self._metrics = room, body_room, metrics
        self._claimed = Claim()  # by all requests together
        self._tickets: set[Ticket] = set()  # those with unfinished choices

    @contextmanager
    def admit(self) -> Iterator[Claim]:
        self.require_ready()
        claim = Claim()
        try:
            self.resize(claim, places=1)
            yield claim
        finally:
            self._claimed.places -= claim.places
            self._claimed.body_size -= claim.body_size

    def resize(self, claim: Claim, places: int, body_size: int = 0) -> None:
        """A request that finds any place free gets all that it needs, or a large one might never be served."""
        others = Claim(self._claimed.places - claim.places, self._claimed.body_size - claim.body_size)
        if places > claim.places and others.places >= self.room:
            raise ApiError("The queue is full. Try again shortly.", status=429, code="queue_full")
        if body_size > max(SMALL_BODY, self._body_room - others.body_size):
            raise ApiError("The queue holds too many large requests. Try again shortly.", status=429, code="queue_full")
        claim.places, claim.body_size = places, body_size
        self._claimed = Claim(others.places + places, others.body_size + body_size)

    def submit(self, choices: list[Choice]) -> Ticket:
        self.require_ready()
        self._tickets.add(ticket := Ticket(choices))
        self.orders.put(ticket)
        self.wake()
        return ticket

    def cancel(self, ticket: Ticket) -> None:
        """Free the request's slots. Nothing happens if it has finished."""
        if ticket in self._tickets:
            self._drop(ticket, ApiError("The client has left.", status=499))
            self.orders.put(ticket)
            self.wake()
            self._metrics.abandoned.inc()

    def deliver(self, updates: list[tuple[Ticket, Update]]) -> None:
        for ticket, update in updates:
            if ticket in self._tickets:
                ticket.add(update)
                if not ticket.unfinished:
                    self._tickets.remove(ticket)

    def report_failure(self, ticket: Ticket, failure: BaseException) -> None:
        logger.error("A request failed: %s", failure)
        status = 400 if isinstance(failure, InputError) else 500
        self._drop(ticket, ApiError(str(failure), status=status, code="generation_failed"))

    def open(self) -> None:
        if self.state == "starting":
            self.state = "ready"

    def drain(self) -> None:
        """Refuse new requests, and let the worker return once it has finished the others."""
        self.state = "stopping"
        self.closed.set()
        self.orders.put(None)

    def fail(self) -> None:
        self.state = "failed"
        self.closed.set()
        for ticket in list(self._tickets):
            self._drop(ticket, ApiError(UNAVAILABLE["failed"], status=500, code="engine_failed"))

    def require_ready(self) -> None:
        if self.state != "ready":
            raise ApiError(UNAVAILABLE[self.state], status=503, code=self.state)

    def _drop(self, ticket: Ticket, error: ApiError) -> None:
        self._tickets.discard(ticket)
        ticket.fail(error)
