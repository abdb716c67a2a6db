"""The course of one generating request: read it, queue it, send what comes, and free its slots if the client leaves."""

import asyncio
import time

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from optimum_gen.server.dispatcher import Claim, Dispatcher, Ticket
from optimum_gen.server.errors import ApiError
from optimum_gen.server.intake import Exchange, Reading, TextThreads
from optimum_gen.server.metrics import Metrics
from optimum_gen.server.openai import event
from optimum_gen.server.settings import NUMBERS_A_PLACE, UPLOAD_SECONDS
from optimum_gen.server.tasks import Choice, Update

PIECE = 1 << 20  # bytes that a client must read before the next are written
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]


class Answering:
    """A plain ASGI endpoint, since it must listen for the client's leaving whether or not it streams."""

    def __init__(
        self, reading: Reading, dispatcher: Dispatcher, threads: TextThreads, metrics: Metrics, max_body_size: int
    ) -> None:
        self._reading, self._dispatcher, self._threads = reading, dispatcher, threads
        self._metrics, self._max_body_size = metrics, max_body_size

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._metrics.open_requests.track_inprogress(), self._dispatcher.admit() as claim:
            exchange, choices = await self._read(Request(scope, receive), claim)
            places = max(len(exchange.tasks), exchange.numbers // NUMBERS_A_PLACE)
            self._dispatcher.resize(claim, places, claim.body_size)
            if not choices:
                return await self._answer_whole(exchange, [], send)
            ticket = self._dispatcher.submit(choices)
            watcher = asyncio.create_task(self._cancel_when_left(ticket, receive))
            try:
                if exchange.tasks[0].streams:
                    await self._stream(exchange, ticket, send)
                else:
                    results = [update async for updates in ticket.updates() for update in updates]
                    await self._answer_whole(exchange, results, send)
            finally:
                watcher.cancel()
                self._dispatcher.cancel(ticket)

    async def _read(self, request: Request, claim: Claim) -> tuple[Exchange, list[Choice]]:
        arrived = time.monotonic()
        try:
            body = await asyncio.wait_for(self._upload(request, claim), UPLOAD_SECONDS)
        except asyncio.TimeoutError as error:
            raise ApiError(f"The body did not arrive within {UPLOAD_SECONDS} s.", status=408) from error
        except ClientDisconnect as error:
            raise ApiError("The client has left.", status=499) from error
        # Compiling a grammar can take seconds. It stops when nobody could get the answer any more.
        reading = asyncio.create_task(self._threads.read(self._reading, body, arrived))
        leaving = asyncio.create_task(_until_left(request.receive))
        closing = asyncio.create_task(self._dispatcher.closed.wait())
        try:
            done, _ = await asyncio.wait([reading, leaving, closing], return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in (reading, leaving, closing):
                task.cancel()
        if reading in done:
            return reading.result()
        self._dispatcher.require_ready()
        self._metrics.abandoned.inc()
        raise ApiError("The client has left.", status=499)

    async def _upload(self, request: Request, claim: Claim) -> bytes:
        self._require_small(int(request.headers.get("content-length", 0)))
        body = bytearray()
        async for piece in request.stream():  # a chunked body states no length
            body += piece
            self._require_small(len(body))
            self._dispatcher.resize(claim, places=1, body_size=len(body))
        return bytes(body)

    def _require_small(self, size: int) -> None:
        if size > self._max_body_size:
            message = f"The body is larger than the limit of {self._max_body_size} bytes."
            raise ApiError(message, status=413, code="body_too_large")

    async def _cancel_when_left(self, ticket: Ticket, receive: Receive) -> None:
        await _until_left(receive)
        self._dispatcher.cancel(ticket)

    async def _answer_whole(self, exchange: Exchange, results: list[Update], send: Send) -> None:
        results.sort(key=lambda update: update.choice)
        answer = await self._threads.write(exchange.answer, results)
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(answer))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await _write(answer, send)
        await send({"type": "http.response.body"})

    async def _stream(self, exchange: Exchange, ticket: Ticket, send: Send) -> None:
        await ticket.require_accepted()
        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        try:
            async for updates in ticket.updates():
                await _write(await self._threads.write(exchange.events, updates), send)
            last = exchange.last_events()
        except ApiError as error:
            last = event(error.body)
        await send({"type": "http.response.body", "body": last})


async def _until_left(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _write(data: bytes, send: Send) -> None:
    """`send` waits while earlier data is unread, so a request keeps its places for as long as it holds memory."""
    for start in range(0, len(data), PIECE):
        await send({"type": "http.response.body", "body": data[start : start + PIECE], "more_body": True})
