"""The course of one HTTP request: parse it, submit it, send what comes, and cancel it if the client leaves."""

import asyncio

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from optimum_gen.server.admission import Admission, Claim
from optimum_gen.server.caller import Caller
from optimum_gen.server.choices import ChoiceOutput, Collector
from optimum_gen.server.errors import ApiError, client_left
from optimum_gen.server.event_stream import EventStream, write_body
from optimum_gen.server.metrics import Metrics
from optimum_gen.server.parser_pool import ParserPool
from optimum_gen.server.request_record import RequestRecord, record_of
from optimum_gen.server.responder import Responder, Route
from optimum_gen.server.settings import NUMBERS_PER_ENTRY, UPLOAD_SECONDS
from optimum_gen.server.submission import Submission


class Endpoint:
    """One route that takes a body. It is plain ASGI, since it must notice a client that leaves, streaming or not."""

    def __init__(
        self, route: Route, admission: Admission, parsers: ParserPool, metrics: Metrics, max_body_size: int
    ) -> None:
        self._route = route
        self._admission = admission
        self._parsers = parsers
        self._metrics = metrics
        self._max_body_size = max_body_size

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._metrics.open_requests.track_inprogress(), self._admission.admit(scope["key_name"]) as claim:
            record = record_of(scope)
            responder, collector = await self._parse(Request(scope, receive), claim)
            entries = max(len(responder.choices), responder.max_numbers // NUMBERS_PER_ENTRY)
            self._admission.resize(claim, entries, claim.body_size)
            if not responder.choices:
                return await self._answer_whole(responder, [], claim, send)
            # Nothing is awaited from here until the submission is watched, so no drain or failure can come between.
            submission = self._submit(collector, record)
            watcher = asyncio.create_task(_abandon_when_left(submission, receive))
            try:
                with self._admission.watching(submission):
                    if responder.choices[0].streams:
                        await self._stream(responder, submission, claim, record, send)
                    else:
                        outputs = [each async for batch in submission.outputs() for each in batch]
                        await self._answer_whole(responder, outputs, claim, send)
            finally:
                watcher.cancel()
                submission.abandon()

    def _submit(self, collector: Collector, record: RequestRecord) -> Submission:
        self._admission.require_ready()
        engine_loop = self._admission.engine_loop.result()
        submission = Submission(engine_loop, collector, self._metrics, record)
        submission.set_request_ids(engine_loop.submit(collector.requests, submission.receive))
        engine_loop.post(submission.accept)
        return submission

    async def _parse(self, request: Request, claim: Claim) -> tuple[Responder, Collector]:
        caller = Caller.of(request.scope)
        try:
            body = await asyncio.wait_for(self._upload(request, claim), UPLOAD_SECONDS)
        except asyncio.TimeoutError as error:
            raise ApiError(f"The body did not arrive within {UPLOAD_SECONDS} s.", status=408) from error
        except ClientDisconnect as error:
            raise client_left() from error
        # Compiling a grammar can take seconds. It stops when nobody could get the answer any more.
        parsing = asyncio.create_task(self._parsers.parse(self._route, body, caller))
        leaving = asyncio.create_task(_until_left(request.receive))
        closing = asyncio.create_task(self._admission.closed.wait())
        try:
            done, _ = await asyncio.wait([parsing, leaving, closing], return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in (parsing, leaving, closing):
                task.cancel()
        if parsing in done:
            return parsing.result()
        self._admission.require_ready()
        self._metrics.abandoned.inc()
        raise client_left()

    async def _upload(self, request: Request, claim: Claim) -> bytes:
        self._require_small(int(request.headers.get("content-length", 0)))
        body = bytearray()
        async for piece in request.stream():  # a chunked body states no length
            body += piece
            self._require_small(len(body))
            self._admission.resize(claim, entries=1, body_size=len(body))
        return bytes(body)

    def _require_small(self, size: int) -> None:
        if size > self._max_body_size:
            message = f"The body is larger than the limit of {self._max_body_size} bytes."
            raise ApiError(message, status=413, code="body_too_large")

    async def _answer_whole(self, responder: Responder, outputs: list[ChoiceOutput], claim: Claim, send: Send) -> None:
        outputs.sort(key=lambda each: each.choice)
        answer = await self._parsers.write(responder.answer, outputs, claim.key_name)
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(answer))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await write_body(answer, send)
        await send({"type": "http.response.body"})

    async def _stream(
        self, responder: Responder, submission: Submission, claim: Claim, record: RequestRecord, send: Send
    ) -> None:
        stream = EventStream(send, responder.ping)
        try:
            async with stream:
                async for outputs in submission.outputs():
                    await stream.write(await self._parsers.write(responder.events, outputs, claim.key_name))
            last = responder.last_events()
        except ApiError as error:
            if not stream.has_started:
                raise
            record.note_error(error)
            last = responder.error_event(error)
        await send({"type": "http.response.body", "body": last})


async def _abandon_when_left(submission: Submission, receive: Receive) -> None:
    await _until_left(receive)
    submission.abandon()


async def _until_left(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
