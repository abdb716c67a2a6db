"""Replicas that only sleep, and import no torch. As a program, this is `optimum-gen` with such replicas."""

import dataclasses
import itertools
import sys
import time
from typing import Any

from optimum_gen.engine.sequence import Sequence, Vocabulary
from optimum_gen.engine.session import Stats
from optimum_gen.engine.state import RequestState
from optimum_gen.options import Options
from optimum_gen.replicas import private, startup
from optimum_gen.replicas.messages import Submit
from optimum_gen.replicas.model_copy import Opened

LENGTH, PAGE_SIZE, PAGES = 1024, 128, 1024
STREAM_STEP_SECONDS = 0.02


class Sleeper:
    """Each step takes `seconds`, and adds `tokens` to each row."""

    def __init__(self, _start: Any, options: Options, *_: Any) -> None:
        self._options, self._vocabulary = options, Vocabulary(None, frozenset())
        self._held: dict[Sequence, None] = {}
        self._due = 0.0
        self.pace(STREAM_STEP_SECONDS, 1)

    def pace(self, seconds: float, tokens: int) -> None:
        self._seconds, self._tokens = seconds, tokens

    def open(self) -> Opened:
        return Opened(dataclasses.replace(self._options, page_size=PAGE_SIZE, max_length=LENGTH), "none", LENGTH, "")

    def load(self) -> None:
        """There are no weights."""

    def start(self, order: Submit) -> RequestState:
        sequence = order.recipe(self._vocabulary)
        assert isinstance(sequence, Sequence)
        self._due = self._due if self._held else time.monotonic()
        self._held[sequence] = None
        return sequence

    def cancel(self, request: Any) -> None:
        del self._held[request]

    def step(self) -> list[RequestState]:
        self._due += self._seconds  # so that its own work does not slow it
        time.sleep(max(self._due - time.monotonic(), 0))
        running = list(itertools.islice(self._held, self._options.batch_size))
        for sequence in running:
            sequence.token_ids += sequence.prompt[-1:] * self._tokens
            if len(sequence.token_ids) >= sequence.max_new_tokens:
                sequence._ends.add(" word" * len(sequence.token_ids))
                sequence.finish_reason, sequence.finished = "length", True
                del self._held[sequence]
        return list(running)

    def stats(self) -> Stats:
        rows = self._options.batch_size
        return Stats(max(len(self._held) - rows, 0), min(len(self._held), rows), rows, pages=PAGES)


def take_the_models_place() -> None:
    """A sleeper needs no core of its own, so the private Ray is told of as many as there are replicas."""
    vars(startup).update(open_copy=Sleeper)
    vars(private).update(cores_for=lambda spread: spread.replicas)


if __name__ == "__main__":
    from benchmarks import _sleepers
    from optimum_gen.cli.main import main

    _sleepers.take_the_models_place()
    sys.exit(main(sys.argv[1:]))
