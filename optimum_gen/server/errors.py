"""What a client is told when it gets no answer. Every route uses OpenAI's error shape."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from starlette.responses import JSONResponse

from optimum_gen.errors import InputError
from optimum_gen.text.tools import ChatError

ENGINE_STOPPED = "The engine has stopped, and the server is shutting down. Its log has the cause."


class ApiError(Exception):
    """`param` is the key of the request that is at fault."""

    def __init__(self, message: str, param: str | None = None, *, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.message, self.param, self.status, self.code = message, param, status, code

    @property
    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = {401: "authentication_error", 429: "rate_limit_error"}.get(self.status, kind)
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> JSONResponse:
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}
        return JSONResponse(self.body, self.status, headers.get(self.status))


def generation_failed(error: BaseException) -> ApiError:
    """The engine refused one request, or found no right answer to it."""
    return ApiError(str(error), status=400 if isinstance(error, InputError) else 500, code="generation_failed")


def engine_failed() -> ApiError:
    return ApiError(ENGINE_STOPPED, status=500, code="engine_failed")


def unsupported(name: str, key: str) -> ApiError:
    return ApiError(f"{name} is not supported. Leave it out.", key, code="unsupported_parameter")


@contextmanager
def blaming(param: str | None) -> Iterator[None]:
    """Report what the prompt reader refuses as a fault of this key."""
    try:
        yield
    except InputError as error:
        key, message = error.key if isinstance(error, ChatError) else param, str(error)
        raise ApiError(message if key is None or key in message else f"{key}: {message}", key) from error
