"""What is learned about one HTTP request while it is served, for its line in the log."""

from __future__ import annotations

import re
import time
import uuid
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from starlette.types import Scope

if TYPE_CHECKING:
    from optimum_gen.server.errors import ApiError

ID_HEADER = b"x-request-id"
USABLE_ID = re.compile(rb"[\w.:/@+=-]{1,128}")


@dataclass
class RequestRecord:
    """The event loop makes it. The engine's thread adds the token counts and their times."""

    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    arrived: float = field(default_factory=time.monotonic)
    status: int | None = None  # as it was sent, which a stream does before it can fail
    error: ApiError | None = None
    choices: int = 0  # stays 0 unless it reaches the engine
    prompt_tokens: int = 0
    generated_tokens: int = 0
    queue_seconds: float | None = None  # from its arrival until any of its choices first ran
    first_token_seconds: float | None = None

    def note_error(self, error: ApiError) -> None:
        """The first one is the cause of any that follow."""
        self.error = self.error or error


def record_of(scope: Scope) -> RequestRecord:
    """The request's record. It has the client's own id, if that is safe to repeat in a header and a log."""
    if "record" not in scope:
        given = dict(scope["headers"]).get(ID_HEADER, b"")
        scope["record"] = RequestRecord(given.decode()) if USABLE_ID.fullmatch(given) else RequestRecord()
    record: RequestRecord = scope["record"]
    return record
