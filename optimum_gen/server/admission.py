"""Admission control: the server's state, and which requests are let in. It lives on the event loop."""

import asyncio
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from optimum_gen.engine.engine_loop import EngineLoop
from optimum_gen.server.errors import ENGINE_STOPPED, ApiError, engine_failed
from optimum_gen.server.settings import SMALL_BODY
from optimum_gen.server.submission import Submission

State = Literal["starting", "ready", "stopping", "failed"]

UNAVAILABLE = {
    "starting": "The server is still loading or warming up. /health says when it is ready.",
    "stopping": "The server is shutting down.",
    "failed": ENGINE_STOPPED,
}


@dataclass
class Claim:
    """What one request holds, from its headers until the client has its answer."""

    entries: int = 0  # of the queue: one for each choice, or more for a large answer
    body_size: int = 0


class Admission:
    """Counts what the open requests hold, and turns away those for which there is no room."""

    def __init__(self, room: int, body_room: int) -> None:
        """`room` is the most entries of the queue, and `body_room` the most bytes of all open requests' bodies."""
        self.state: State = "starting"
        self.closed = asyncio.Event()  # set once no new request can be submitted
        self.engine_loop = Future[EngineLoop]()  # there once the model is loaded
        self.room = room
        self._body_room = body_room
        self._claimed = Claim()  # by all requests together
        self._submissions: set[Submission] = set()

    @contextmanager
    def admit(self) -> Iterator[Claim]:
        self.require_ready()
        claim = Claim()
        try:
            self.resize(claim, entries=1)
            yield claim
        finally:
            self._claimed.entries -= claim.entries
            self._claimed.body_size -= claim.body_size

    def resize(self, claim: Claim, entries: int, body_size: int = 0) -> None:
        """Change a claim. If any entry is free it gets all that it needs, or a large one might never be served."""
        others = Claim(self._claimed.entries - claim.entries, self._claimed.body_size - claim.body_size)
        if entries > claim.entries and others.entries >= self.room:
            raise ApiError("The queue is full. Try again shortly.", status=429, code="queue_full")
        if body_size > max(SMALL_BODY, self._body_room - others.body_size):
            raise ApiError("The queue holds too many large requests. Try again shortly.", status=429, code="queue_full")
        claim.entries, claim.body_size = entries, body_size
        self._claimed = Claim(others.entries + entries, others.body_size + body_size)

    @contextmanager
    def watching(self, submission: Submission) -> Iterator[None]:
        """A block in which the submission is told if the engine fails."""
        self._submissions.add(submission)
        try:
            yield
        finally:
            self._submissions.remove(submission)

    def open(self) -> None:
        if self.state == "starting":
            self.state = "ready"

    def drain(self) -> None:
        """Refuse new requests, and let the engine loop return once it has finished the others."""
        if self.state != "failed":
            self.state = "stopping"
        self.closed.set()
        self.stop_engine()

    def fail(self) -> None:
        self.state = "failed"
        self.closed.set()
        for submission in self._submissions:
            submission.fail(engine_failed())

    def stop_engine(self) -> None:
        """Let the engine loop return when it is idle. Any thread may call this, even before the model is loaded."""
        self.engine_loop.add_done_callback(lambda loaded: loaded.result().stop())

    def require_ready(self) -> None:
        if self.state != "ready":
            raise ApiError(UNAVAILABLE[self.state], status=503, code=self.state)
