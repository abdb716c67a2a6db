"""An HTTP connection with the limits that uvicorn lacks.

Its keep-alive timer starts only after a response, and stops at any byte. Its `limit_concurrency` closes nothing, so
idle connections would lock everyone else out.
"""

from __future__ import annotations

import asyncio
import contextlib
import socket
from typing import cast

from starlette.types import Scope
from uvicorn.protocols.http.h11_impl import H11Protocol

from optimum_gen.server.access_log import log_unreadable
from optimum_gen.server.errors import ApiError
from optimum_gen.server.request_record import RequestRecord, record_of


class Connection(H11Protocol):
    """Waits no longer than the keep-alive time for a client to send its headers, or to read what was written."""

    most: int  # connections at once. One more displaces the one that has been waited for longest
    _deadline: asyncio.TimerHandle

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._deadline = self.loop.call_later(self.timeout_keep_alive, self._expire)
        if len(self.connections) > self.most:
            waiting = (each for each in cast(set[Connection], self.connections) if each._waits_for_client())
            min(waiting, key=lambda each: each._deadline.when()).drop()

    def send_400_response(self, msg: str) -> None:
        """uvicorn refuses this by itself, so the application either never sees it or takes the client for gone."""
        error = ApiError("The request is not valid HTTP, or its headers are too large.", code="invalid_http")
        if self.cycle is None or self.cycle.response_complete:
            log_unreadable(RequestRecord(status=error.status, error=error))
        else:
            record = record_of(cast(Scope, self.cycle.scope))
            record.status = record.status or error.status
            record.note_error(error)
        super().send_400_response(msg)

    def on_response_complete(self) -> None:
        self.cycle.body = bytearray()  # what was sent of a refused upload
        self._wait_anew()
        if not self.cycle.keep_alive:
            self._stop_reading()
        super().on_response_complete()

    def shutdown(self) -> None:
        is_idle = self.cycle is None or self.cycle.response_complete
        if is_idle and not self.transport.is_closing():
            self._stop_reading()
        super().shutdown()

    def pause_writing(self) -> None:
        self._wait_anew()
        super().pause_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        self._deadline.cancel()
        super().connection_lost(exc)

    def drop(self) -> None:
        self.connections.discard(self)
        self.transport.abort()  # `close` would wait until the client has read everything

    def _stop_reading(self) -> None:
        """Let a TLS connection close without the client's close_notify, which one that is idle in a pool never sends.

        What the socket has been handed is still sent. What TLS holds back for a slow reader would not be.
        """
        if self.scheme == "https" and not self.transport.get_write_buffer_size():
            with contextlib.suppress(OSError):  # the client has gone already
                self.transport.get_extra_info("socket").shutdown(socket.SHUT_RD)

    def _waits_for_client(self) -> bool:
        return self.cycle is None or self.cycle.response_complete or self.flow.write_paused

    def _wait_anew(self) -> None:
        self._deadline.cancel()
        self._deadline = self.loop.call_later(self.timeout_keep_alive, self._expire)

    def _expire(self) -> None:
        if self._waits_for_client():
            self.drop()
