"""The HTTP side's view of the engine: who is let in, and who gets which update. It lives on the event loop."""

from __future__ import annotations

import asyncio
import itertools
import queue
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from typing import Literal

from optimum_gen.server.errors import ApiError
from optimum_gen.server.metrics import Metrics
from optimum_gen.server.tasks import Cancel, Order, Stop, Submit, Task, Update

State = Literal["starting", "ready", "stopping", "failed"]

UNAVAILABLE = {
    "starting": "The server is still loading or warming up. /health says when it is ready.",
    "stopping": "The server is shutting down.",
    "failed": "The engine has stopped, and the server is shutting down. Its log has the cause.",
}


class Job:
    """One request's tasks. Updates pile up here, so the engine never waits for a client that reads slowly."""

    def __init__(self, number: int, tasks: int) -> None:
        self.number, self.unfinished = number, tasks
        self._updates: list[Update] = []
        self._error: ApiError | None = None
        self._news = asyncio.Event()

    def add(self, update: Update) -> None:
        self._updates.append(update)
        self.unfinished -= update.finish_reason is not None
        self._news.set()

    def fail(self, error: ApiError) -> None:
        self._error = error
        self._news.set()

    async def updates(self) -> AsyncIterator[list[Update]]:
        """Each time, all that has come since the last."""
        while self.unfinished or self._updates:
            if self._updates:
                updates, self._updates = self._updates, []
                yield updates
            elif self._error:
                raise self._error
            else:
                self._news.clear()
                await self._news.wait()


class Dispatcher:
    def __init__(self, room: int, metrics: Metrics) -> None:
        """`room` is how many tasks may be running or waiting before requests are turned away."""
        self.state: State = "starting"
        self.orders: queue.SimpleQueue[Order] = queue.SimpleQueue()
        self._room, self._metrics = room, metrics
        self._load = 0  # unfinished tasks, and one for each request that is being read
        self._jobs: dict[int, Job] = {}  # those with unfinished tasks
        self._numbers = itertools.count()

    def require_room(self) -> None:
        self._require_ready()
        if self._load >= self._room:
            raise ApiError("The queue is full. Try again shortly.", status=429, code="queue_full")

    @contextmanager
    def holding_place(self) -> Iterator[None]:
        """Count a request as queued while it waits for a tokenizer."""
        self.require_room()
        self._load += 1
        try:
            yield
        finally:
            self._load -= 1

    def submit(self, tasks: list[Task], arrived: float) -> Job:
        self._require_ready()
        job = Job(next(self._numbers), len(tasks))
        self._jobs[job.number] = job
        self._load += len(tasks)
        self.orders.put(Submit(job.number, tasks, arrived))
        return job

    def cancel(self, job: Job) -> None:
        """Free the job's slots. Nothing happens if it has finished."""
        if job.number in self._jobs:
            self._drop(job, ApiError("The client has left.", status=499))
            self.orders.put(Cancel(job.number))
            self._metrics.abandoned.inc()

    def deliver(self, updates: list[Update]) -> None:
        for update in updates:
            if job := self._jobs.get(update.job):
                job.add(update)
                self._load -= update.finish_reason is not None
                if not job.unfinished:
                    del self._jobs[job.number]

    def open(self) -> None:
        if self.state == "starting":
            self.state = "ready"

    def drain(self) -> None:
        """Refuse new requests, and let the worker return once it has finished the others."""
        self.state = "stopping"
        self.orders.put(Stop())

    def fail(self) -> None:
        self.state = "failed"
        for job in list(self._jobs.values()):
            self._drop(job, ApiError(UNAVAILABLE["failed"], status=500, code="engine_failed"))

    def _require_ready(self) -> None:
        if self.state != "ready":
            raise ApiError(UNAVAILABLE[self.state], status=503, code=self.state)

    def _drop(self, job: Job, error: ApiError) -> None:
        del self._jobs[job.number]
        self._load -= job.unfinished
        job.fail(error)
