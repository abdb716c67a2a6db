"""Sends the body of a response, and keeps a stream of events from falling silent."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable

from starlette.types import Send

from optimum_gen.server import settings

PIECE = 1 << 20  # bytes that a client must read before the next are written
HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]


class EventStream:
    """A streamed response. Within its `async with` block it sends a ping whenever it has been silent for a while.

    The status goes out with the first write or ping. Until then, an error can still have a status of its own.
    """

    def __init__(self, send: Send, ping: Callable[[], bytes]) -> None:
        self.has_started = False
        self._send = send
        self._ping = ping
        self._writing = asyncio.Lock()  # a ping must not land between the pieces of an event
        self._written_at = time.monotonic()

    async def __aenter__(self) -> EventStream:
        self._pinger = asyncio.create_task(self._keep_alive())
        return self

    async def __aexit__(self, *exception: object) -> None:
        async with self._writing:
            self._pinger.cancel()

    async def write(self, events: bytes) -> None:
        async with self._writing:
            if not self.has_started:
                self.has_started = True
                await self._send({"type": "http.response.start", "status": 200, "headers": HEADERS})
            if events:
                await write_body(events, self._send)
                self._written_at = time.monotonic()

    async def _keep_alive(self) -> None:
        while True:
            wait = self._written_at + settings.PING_SECONDS - time.monotonic()
            if wait > 0:
                await asyncio.sleep(wait)
            else:
                await self.write(self._ping())


async def write_body(data: bytes, send: Send) -> None:
    """Send in pieces. `send` waits for the client, so a request keeps its claim for as long as it holds memory."""
    for start in range(0, len(data), PIECE):
        await send({"type": "http.response.body", "body": data[start : start + PIECE], "more_body": True})
