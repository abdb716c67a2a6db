"""The lines of OpenAI's batch files. What a body means is left to the server's classes."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from optimum_gen.errors import InputError


class ApiCall(NamedTuple):
    method: Any
    url: Any
    body: str  # JSON

    def result_id(self, custom_id: object) -> str:
        """It follows from the whole request, so resuming notices one that was edited."""
        return "batch_req_" + hashlib.sha256(json.dumps([custom_id, *self]).encode()).hexdigest()[:32]


def is_api_call(fields: Mapping[str, Any]) -> bool:
    """One key may be missing, so that a faulty first request does not hide the format."""
    has_prompt = "prompt" in fields or "messages" in fields
    return not has_prompt and len(fields.keys() & {"custom_id", *ApiCall._fields}) >= 3


class CallReader:
    """Only a fault of `custom_id` stops the job, since no result could say which request it answers."""

    def __init__(self) -> None:
        self._lines: dict[str, int] = {}

    def read(self, line: int, fields: Mapping[str, Any]) -> tuple[str, ApiCall]:
        custom_id = fields.get("custom_id")
        if not isinstance(custom_id, str) or not custom_id:
            raise InputError(f"in OpenAI's batch format it needs a custom_id that is text; got {custom_id!r:.40}")
        if custom_id in self._lines:
            raise InputError(f"its custom_id {custom_id!r:.80} is that of line {self._lines[custom_id]} too")
        self._lines[custom_id] = line
        return custom_id, ApiCall(fields.get("method"), fields.get("url"), json.dumps(fields.get("body")))
