"""Who sent a request, and how urgent its headers say that it is."""

import re
from dataclasses import dataclass, field

from starlette.datastructures import Headers
from starlette.types import Scope

from optimum_gen.fair_queue import Ticket
from optimum_gen.params import MAX_PRIORITY, MIN_PRIORITY
from optimum_gen.server.errors import ApiError

PRIORITY_HEADER = "X-Vllm-Priority"


@dataclass(frozen=True)
class Caller:
    """The sender of one request that `AuthMiddleware` has let through."""

    key_name: str  # empty on a server without keys
    sent_key: bytes = field(repr=False)  # even such a server finds a stored response only with the key that made it
    priority: int | None  # the header's, which wins over the body's

    @classmethod
    def of(cls, scope: Scope) -> "Caller":
        return cls(scope["key_name"], bearer_key(scope), _priority(Headers(scope=scope).get(PRIORITY_HEADER)))

    def ticket(self, body_priority: int) -> Ticket:
        return Ticket(self.key_name, body_priority if self.priority is None else self.priority)


def bearer_key(scope: Scope) -> bytes:
    """The API key in a request's `Authorization` header. It is empty if there is none."""
    scheme, _, key = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
    return key.strip() if scheme.lower() == b"bearer" else b""


def _priority(header: str | None) -> int | None:
    if header is None:
        return None
    if not re.fullmatch(r"[+-]?[0-9]{1,19}", header) or not MIN_PRIORITY <= int(header) <= MAX_PRIORITY:
        raise ApiError(f"The header {PRIORITY_HEADER} must be a whole number that fits in 64 bits.", PRIORITY_HEADER)
    return int(header)
