"""The errors that a client is told of. They have OpenAI's shape, unless a `Route` gives its own."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from optimum_gen.errors import InputError
from optimum_gen.server.request_record import record_of
from optimum_gen.text.tools import ChatError

ENGINE_STOPPED = "The engine has stopped, and the server is shutting down. Its log has the cause."
CLIENT_LEFT = 499  # nginx's status for that
# A message gives a client's text only in quotes, after "got", or in what it passes on behind a colon or a bracket.
CLIENT_TEXT = re.compile(r"""(?<![a-z])b?'|["{(\n]|(?<!\w)\[|[;,] got\b|: """)
MAX_REASON_LENGTH = 200


class KeyNames(dict[str, str]):
    """How a protocol spells the keys of a `ChatRequest`, for its errors. A key that is not listed keeps its name."""

    def __missing__(self, key: str) -> str:
        return key


class ApiError(Exception):
    """A refusal or a failure, with its HTTP status. `param` is the key of the request that is at fault.

    The client gets `message`, and the log gets `reason`, which must not repeat any value that the client sent.
    """

    def __init__(
        self,
        message: str,
        param: str | None = None,
        *,
        status: int = 400,
        code: str | None = None,
        reason: str | None = None,
    ) -> None:
        super().__init__(message)
        self.message = message
        self.reason = without_client_text(message) if reason is None else reason
        self.param = param
        self.status = status
        self.code = code

    @property
    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = {401: "authentication_error", 429: "rate_limit_error"}.get(self.status, kind)
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

    def response(self, error_body: Callable[[ApiError], dict[str, Any]] | None = None) -> JSONResponse:
        body = error_body(self) if error_body else self.body
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}
        return _ErrorResponse(self, body, headers.get(self.status))


class _ErrorResponse(JSONResponse):
    """Notes its error for the log as it is sent."""

    def __init__(self, error: ApiError, body: dict[str, Any], headers: dict[str, str] | None) -> None:
        super().__init__(body, error.status, headers)
        self._error = error

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record_of(scope).note_error(self._error)
        await super().__call__(scope, receive, send)


def without_client_text(message: str) -> str:
    """A message as far as it is certainly our own words."""
    kept = CLIENT_TEXT.split(message, maxsplit=1)[0][:MAX_REASON_LENGTH]
    return message if kept == message else f"{kept.rstrip()} ..."


def client_left() -> ApiError:
    return ApiError("The client has left.", status=CLIENT_LEFT)


def generation_failed(error: BaseException) -> ApiError:
    """The error for a request that the engine refused, or found no right answer to."""
    return ApiError(str(error), status=400 if isinstance(error, InputError) else 500, code="generation_failed")


def engine_failed() -> ApiError:
    return ApiError(ENGINE_STOPPED, status=500, code="engine_failed")


def unexpected_failure() -> ApiError:
    return ApiError("The server failed on this request. Its log has the cause.", status=500)


def unsupported(name: str, key: str) -> ApiError:
    return ApiError(f"{name} is not supported. Leave it out.", key, code="unsupported_parameter")


@contextmanager
def blaming(param: str | None, names: KeyNames | None = None) -> Iterator[None]:
    """Report an `InputError` in this block as a fault of the key `param`, unless it names a key itself."""
    try:
        yield
    except ChatError as error:
        key, problem = error.args
        key = key if names is None else names[key]
        raise ApiError(f"{key} {problem}", key) from error
    except InputError as error:
        message = str(error)
        if param is not None and param not in message:
            message = f"{param}: {message}"
        raise ApiError(message, param, reason=without_client_text(str(error))) from error
