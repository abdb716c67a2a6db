"""What a protocol gives the server: a `Route`, which parses each request's body into a `Responder`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pydantic_core import to_json

from optimum_gen.server.choices import Choice, ChoiceOutput
from optimum_gen.server.errors import ApiError

if TYPE_CHECKING:
    from optimum_gen.server.request_parser import RequestParser

Json = dict[str, Any]


class Responder(ABC):
    """One parsed and checked request: the choices that it asks for, and how their outputs are written."""

    choices: list[Choice]
    max_numbers: int  # the most log-probabilities or token ids that the answer can hold
    constrained_by: str | None = None  # the key that asks for a grammar, which may be slow to compile

    @abstractmethod
    def answer(self, outputs: list[ChoiceOutput]) -> bytes:
        """The whole response, from one output for each choice."""

    def events(self, outputs: list[ChoiceOutput]) -> bytes:
        """The next part of a stream."""
        raise NotImplementedError

    def last_events(self) -> bytes:
        """The end of a stream whose choices have all finished."""
        raise NotImplementedError

    def ping(self) -> bytes:
        """What breaks a stream's silence. It may be needed before the first call of `events`."""
        return b": ping\n\n"

    def error_event(self, error: ApiError) -> bytes:
        """The end of a stream that has failed."""
        return event(error.body)


@dataclass(frozen=True)
class Route:
    """A path that takes a JSON body, and all that differs with its protocol."""

    method: str
    path: str
    parse: Callable[[RequestParser, bytes], Responder]
    error_body: Callable[[ApiError], Json] | None = None  # None is OpenAI's shape
    key_header: str | None = None  # a header that may hold the bare API key, besides `Authorization`


def event(payload: Json) -> bytes:
    """A server-sent event without a name."""
    return b"data: " + to_json(payload) + b"\n\n"


def named_event(payload: Json) -> bytes:
    """A server-sent event that is named after its payload's `type`."""
    return b"event: %s\ndata: %s\n\n" % (payload["type"].encode(), to_json(payload, inf_nan_mode="null"))
