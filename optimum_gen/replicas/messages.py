"""What passes between the driver and a replica, besides the engine's own `Request` and `Output`."""

from collections.abc import Callable
from typing import Any, NamedTuple

from optimum_gen.engine.interface import Stats
from optimum_gen.request import Output, Request


class Submit(NamedTuple):
    key: int  # the request's id on the driver, which its outputs carry back
    request: Request


class Cancel(NamedTuple):
    key: int


class Call(NamedTuple):
    key: int | None  # None for a stage of starting
    function: Callable[[Any], Any]  # of the replica's `Copy`


class Answer(NamedTuple):
    key: int | None
    value: Any


class Log(NamedTuple):
    name: str
    level: int
    text: str


class LastWords(NamedTuple):
    error: BaseException


Order = Submit | Cancel | Call
News = Output | Answer | Log | LastWords | Stats
