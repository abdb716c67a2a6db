"""Admission control: the server's state, and which requests are let in. It lives on the event loop."""

import asyncio
from collections import Counter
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

    key_name: str
    entries: int = 0  # of the queue: one for each choice, or more for a large answer
    body_size: int = 0


class SharedRoom:
    """An amount of which half is set aside for the API keys in equal shares. Any key may use the other half."""

    def __init__(self, size: int, num_keys: int) -> None:
        self.share = max(size // (2 * num_keys), 1)
        self._common = max(size - num_keys * self.share, 0)
        self._held = Counter[str]()
        self._common_held = 0

    def free_for(self, key_name: str, returned: int) -> int:
        """How much a key could take, if it first gave back `returned`. Negative if it holds too much even then."""
        held = self._held[key_name]
        held_by_others = self._common_held - self._beyond_share(held)
        return self.share + max(self._common - held_by_others, 0) - (held - returned)

    def add(self, key_name: str, amount: int) -> None:
        before = self._held[key_name]
        self._held[key_name] += amount
        self._common_held += self._beyond_share(before + amount) - self._beyond_share(before)

    def _beyond_share(self, held: int) -> int:
        return max(held - self.share, 0)


class Admission:
    """Counts what the open requests hold, and turns away those for which there is no room."""

    def __init__(self, room: int, body_room: int, num_keys: int = 1) -> None:
        """`room` is the most entries of the queue, and `body_room` the most bytes of all open requests' bodies."""
        self.state: State = "starting"
        self.closed = asyncio.Event()  # set once no new request can be submitted
        self.engine_loop = Future[EngineLoop]()  # there once the model is loaded
        self.room = room
        self._entries = SharedRoom(room, num_keys)
        self._bodies = SharedRoom(body_room, num_keys)
        self._open_requests = Counter[str]()  # by key
        self._submissions: set[Submission] = set()

    @contextmanager
    def admit(self, key_name: str) -> Iterator[Claim]:
        self.require_ready()
        claim = Claim(key_name)
        self._open_requests[key_name] += 1
        try:
            self.resize(claim, entries=1)
            yield claim
        finally:
            self._open_requests[key_name] -= 1
            self._set(claim, entries=0, body_size=0)

    def resize(self, claim: Claim, entries: int, body_size: int = 0) -> None:
        """Change a claim. If any entry is free it gets all that it needs, or a large one might never be served."""
        if entries > claim.entries and not self._has_entry(claim, entries):
            raise ApiError("The queue is full. Try again shortly.", status=429, code="queue_full")
        if body_size > max(SMALL_BODY, claim.body_size, self._bodies.free_for(claim.key_name, claim.body_size)):
            raise ApiError("The queue holds too many large requests. Try again shortly.", status=429, code="queue_full")
        self._set(claim, entries, body_size)

    def _has_entry(self, claim: Claim, entries: int) -> bool:
        if self._entries.free_for(claim.key_name, claim.entries) > 0:
            return True
        # Where a few large requests have filled the queue, small ones still get in.
        return entries == 1 and self._open_requests[claim.key_name] <= self._entries.share // 2

    def _set(self, claim: Claim, entries: int, body_size: int) -> None:
        self._entries.add(claim.key_name, entries - claim.entries)
        self._bodies.add(claim.key_name, body_size - claim.body_size)
        claim.entries, claim.body_size = entries, body_size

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
