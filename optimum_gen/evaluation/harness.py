"""Runs the harness, and its requests on every rank. Rank 0's requests are the ones that count."""

import contextlib
import functools
import itertools
import logging
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jinja2
import yaml  # type: ignore[import-untyped, unused-ignore]

from optimum_gen.errors import InputError, first_line
from optimum_gen.generator import Generator, T
from optimum_gen.params import SamplingParams
from optimum_gen.request import Request
from optimum_gen.results import Completion, Score
from optimum_gen.startup.state import Startup

Pair = tuple[list[int], list[int]]
Generation = tuple[list[int], SamplingParams]

# What the harness raises for a task, a dataset or a setting that it cannot use.
COMPLAINTS = (ValueError, KeyError, TypeError, AssertionError, OSError, jinja2.TemplateError, yaml.YAMLError)


class HarnessWorker:
    """Loads the weights at the first request, so that a wrong task or dataset is refused before that."""

    def __init__(self, startup: Startup) -> None:
        self.startup, self.group = startup, startup.group
        self.leads: contextlib.ExitStack | None = None  # while the other ranks run no harness of their own
        self.fingerprint: dict[str, Any] | None = None  # of the model, once a cache has needed it
        self.is_busy = False  # an error now is ours, and no complaint of the harness

    @property
    def has_loaded(self) -> bool:
        return "generator" in vars(self)

    @functools.cached_property
    def generator(self) -> Generator:
        if self.leads is None:
            return Generator.from_startup(self.startup)
        self.leads.pop_all()  # from here on, the session dismisses the other ranks
        self.group.share(True)
        generator = Generator.from_startup(self.startup)
        self.leads.enter_context(generator.session.leading())
        return generator

    def score(self, own: Sequence[Pair]) -> Iterator[tuple[int, Score]]:
        """Each pair's index and score."""
        with self._answering("score", own) as pairs:
            for indices, scores in self._run(self.startup.processor.score_requests(pairs)):
                yield from zip(indices, scores, strict=True)

    def generate(self, own: Sequence[Generation]) -> Iterator[tuple[int, Completion]]:
        with self._answering("generate", own) as prompts:
            requests = (self.startup.processor.request(*prompt) for prompt in prompts)
            for index, completions in self._run(zip(requests, itertools.count())):
                yield index, completions[0]

    def _run(self, keyed: Iterable[tuple[Request, T]]) -> Iterator[tuple[T, list[Any]]]:
        """Each key with its request's result. Longest go first, so that the cache never grows and drops its graphs."""
        waiting = deque((key, [request]) for request, key in sorted(keyed, key=lambda each: -each[0].max_length))
        del keyed  # none is kept once it is handed on
        for key, [output] in self.generator.as_finished(waiting.popleft() for _ in range(len(waiting))):
            yield key, output.unwrap()  # a failure is raised, since a score that left a request out would be wrong

    @contextlib.contextmanager
    def _answering(self, kind: str, own: T) -> Iterator[T]:
        """Yields rank 0's requests."""
        self.is_busy = True
        first_kind, requests = (kind, own) if self.leads else self.group.share((kind, own))
        if first_kind != kind:
            raise InputError("The ranks are running different evaluations. Give each the same tasks and settings.")
        yield requests
        # The harness never says that it is done, so FP8 measurements are written after each kind of request.
        self.generator.save_measurements()
        self.is_busy = False


def run_harness(lm: Any, evaluate: Callable[[], None]) -> None:
    """For a command: on rank 0 alone, so that datasets are fetched, caches written and generated code run once."""
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # some metrics fork
    worker: HarnessWorker = lm.worker
    if worker.group.rank != 0:
        if worker.group.share(False):  # whether a request came, for which the weights must load
            worker.generator.session.follow()
        return
    with contextlib.ExitStack() as worker.leads:
        worker.leads.push(lambda kind, *_: kind is not KeyboardInterrupt and worker.group.share(False))
        try:
            evaluate()
        except (InputError, BrokenPipeError):
            raise
        except COMPLAINTS as error:
            if worker.is_busy or logging.getLogger("lm_eval").isEnabledFor(logging.DEBUG):
                raise
            raise InputError(
                f"lm-eval stopped with {type(error).__name__}: {first_line(error)}\n"
                "Set LMEVAL_LOG_LEVEL=DEBUG for its traceback."
            ) from error
