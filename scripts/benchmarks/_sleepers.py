"""Replicas that only sleep, and import no torch. As a program, this is `optimum-gen` with such replicas."""

import dataclasses
import itertools
import sys
import time
from typing import Any, cast

from optimum_gen.config import RunConfig
from optimum_gen.engine.interface import Engine, Stats
from optimum_gen.engine.session import Session
from optimum_gen.options import Options
from optimum_gen.parallel.group import Group
from optimum_gen.replicas import deployment, private
from optimum_gen.replicas.model_copy import Opened
from optimum_gen.request import Output, Request
from optimum_gen.results import Completion

LENGTH, PAGE_SIZE, PAGES = 1024, 128, 1024
STREAM_STEP_SECONDS = 0.02


class Sleeper:
    """A copy of the model that is its own engine. Each step takes `seconds`, and adds `tokens` to each row."""

    model = decoder = past_key_values = None

    def __init__(self, _loader: Any, options: Options, *_: Any) -> None:
        self.session: Session | None = None
        self._options = options
        self._held: dict[int, tuple[Request, list[int]]] = {}  # by id, each with its tokens
        self._due = 0.0
        self.pace(STREAM_STEP_SECONDS, 1)

    def pace(self, seconds: float, tokens: int) -> None:
        self._seconds, self._tokens = seconds, tokens

    def open(self) -> Opened:
        options = dataclasses.replace(self._options, page_size=PAGE_SIZE, max_length=LENGTH)
        return Opened(RunConfig(options=options, max_length=LENGTH), "none")

    def load(self) -> None:
        self.session = Session(cast(Engine, self), Group())

    def with_grammar(self, request: Request) -> Request:
        return request

    def submit(self, request_id: int, request: Request) -> None:
        self._due = self._due if self._held else time.monotonic()
        self._held[request_id] = request, []

    def cancel(self, request_id: int) -> None:
        del self._held[request_id]

    def wake(self) -> None:
        """Its sleep stands for a device's work, which nothing cuts short."""

    def step(self) -> list[Output]:
        self._due += self._seconds  # so that its own work does not slow it
        time.sleep(max(self._due - time.monotonic(), 0))
        return [self._extend(request_id) for request_id in list(itertools.islice(self._held, self._options.batch_size))]

    def stats(self) -> Stats:
        rows = self._options.batch_size
        return Stats(max(len(self._held) - rows, 0), min(len(self._held), rows), rows, pages=PAGES)

    def _extend(self, request_id: int) -> Output:
        request, tokens = self._held[request_id]
        new = request.prompt.token_ids[-1:] * self._tokens
        tokens += new
        output = Output(request_id, " word" * len(new), new)
        if len(tokens) < request.task.max_new_tokens:
            return output
        del self._held[request_id]
        completion = Completion(" word" * len(tokens), tokens, request.prompt.token_ids, "length")
        return output._replace(finish_reason="length", result=[completion])


def take_the_models_place() -> None:
    """A sleeper needs no core of its own, so the private Ray is told of as many as there are replicas."""
    vars(deployment).update(open_copy=Sleeper)
    vars(private).update(cores_for=lambda asked: asked.replicas)


if __name__ == "__main__":
    from benchmarks import _sleepers
    from optimum_gen.cli.main import main

    _sleepers.take_the_models_place()
    sys.exit(main(sys.argv[1:]))
