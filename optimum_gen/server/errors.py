"""What a client is told when it gets no answer. Every route uses OpenAI's error shape."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from starlette.responses import JSONResponse

from optimum_gen.errors import InputError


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


@contextmanager
def blaming(param: str | None) -> Iterator[None]:
    """Report what the prompt reader refuses as a fault of this key."""
    try:
        yield
    except InputError as error:
        raise ApiError(str(error), param) from error
