"""The log's one line for each request, and the count of responses by route and status.

The line holds no prompt and no key: nothing of a query string, and of a body only the names of its parameters.
"""

import asyncio
import logging
import re
import time
import traceback
from collections.abc import Collection
from http import HTTPStatus

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from optimum_gen.server.errors import CLIENT_LEFT, ApiError, unexpected_failure, without_client_text
from optimum_gen.server.log_format import FIELDS, as_text
from optimum_gen.server.metrics import Metrics
from optimum_gen.server.request_record import ID_HEADER, RequestRecord, record_of

logger = logging.getLogger(__name__)

POLLED_PATHS = ("/health", "/metrics")  # counted, but too frequent to log unless they are refused
METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "CONNECT", "TRACE")
ROUTE_WORD = re.compile(r"[a-z_.-]{0,24}|v\d{1,2}[a-z]{0,5}")  # such as completions or v1beta
MAX_PATH_SEGMENTS = 8
PARAMETER = re.compile(r"[\w.\[\]-]{1,80}", re.ASCII)
HIDDEN = "*"


class AccessLogMiddleware:
    """Gives each response its request's id, and logs and counts it. `paths` are those that the server has."""

    def __init__(self, app: ASGIApp, paths: Collection[str], metrics: Metrics, keys: Collection[str] = ()) -> None:
        self._app = app
        self._paths = paths
        self._metrics = metrics
        self._keys = keys

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record = record_of(scope)

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                record.status = record.status or message["status"]
                message = {**message, "headers": [*message.get("headers", ()), (ID_HEADER, record.id.encode())]}
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        except Exception as error:  # the web server would log its message, which may quote the request
            logger.error("Request %s failed.\n%s", self._without_keys(record.id), _traceback(error))
            record.note_error(unexpected_failure())  # a stream that has begun gets no error response
        except asyncio.CancelledError:
            record.note_error(ApiError("The server stopped before the answer was sent.", status=500))
            raise
        finally:
            self._finish(scope, record)

    def _finish(self, scope: Scope, record: RequestRecord) -> None:
        path = scope["path"]
        record.status = record.status or HTTPStatus.INTERNAL_SERVER_ERROR.value
        self._metrics.responses.labels(path if path in self._paths else "other", record.status).inc()
        if path in POLLED_PATHS and record.error is None:
            return
        fields = {
            "id": self._without_keys(record.id),
            "method": scope["method"] if scope["method"] in METHODS else HIDDEN,
            "path": path if path in self._paths else self._unknown_path(path),
            "client": scope.get("key_name") or None,
            **_outcome(record),
        }
        for name in ("param", "reason"):
            if isinstance(text := fields.get(name), str):
                fields[name] = self._without_keys(text)
        _write(fields)

    def _unknown_path(self, path: str) -> str:
        """The parts of a path that could belong to some API. Any other might be a prompt or a key."""
        segments = self._without_keys(path).split("/")
        shown = [segment if ROUTE_WORD.fullmatch(segment) else HIDDEN for segment in segments[:MAX_PATH_SEGMENTS]]
        return "/".join(shown if len(segments) <= MAX_PATH_SEGMENTS else [*shown, HIDDEN])

    def _without_keys(self, text: str) -> str:
        """A misconfigured client may send its key anywhere."""
        for key in self._keys:
            text = text.replace(key, HIDDEN)
        return text


def log_unreadable(record: RequestRecord) -> None:
    """The line of a request that was refused before its method and path were known."""
    _write({"id": record.id, "method": HIDDEN, "path": HIDDEN, **_outcome(record)})


def _write(fields: dict[str, object]) -> None:
    known = {name: value for name, value in fields.items() if value is not None}
    logger.info("%s", as_text(known), extra={FIELDS: known})


def _outcome(record: RequestRecord) -> dict[str, object]:
    error = record.error
    fields: dict[str, object] = {"status": record.status, "outcome": _verdict(record)}
    if error is not None:
        param = error.param if error.param is None or PARAMETER.fullmatch(error.param) else HIDDEN
        fields |= {"code": error.code, "param": param, "reason": error.reason}
    if record.choices:
        fields |= {
            "choices": record.choices,
            "prompt_tokens": record.prompt_tokens,
            "generated_tokens": record.generated_tokens,
        }
    times = {
        "queue_seconds": record.queue_seconds,
        "first_token_seconds": record.first_token_seconds,
        "seconds": time.monotonic() - record.arrived,
    }
    return fields | {name: round(seconds, 3) for name, seconds in times.items() if seconds is not None}


def _verdict(record: RequestRecord) -> str:
    """How it ended, which the status of a stream does not say."""
    status = record.error.status if record.error else record.status or 0
    if status == CLIENT_LEFT:
        return "abandoned"
    if status == HTTPStatus.INTERNAL_SERVER_ERROR or (record.error and record.status == HTTPStatus.OK):
        return "failed"
    return "refused" if status >= HTTPStatus.BAD_REQUEST else "ok"


def _traceback(error: BaseException) -> str:
    """Where an error was raised, and its type. Only as much of its message follows as cannot be the client's text."""
    frames = "".join(traceback.format_tb(error.__traceback__))
    return f"{frames}{type(error).__name__}: {without_client_text(str(error))}"
