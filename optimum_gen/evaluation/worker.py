"""Runs the harness's requests, as token ids, on every rank. Rank 0's requests are the ones that count."""

import contextlib
import functools
from collections.abc import Iterator, Sequence

from optimum_gen.errors import GenerationError, InputError
from optimum_gen.generator import Generator
from optimum_gen.jobs.running import Task, complete
from optimum_gen.loading.startup import Startup
from optimum_gen.results import Completion, Score

Pair = tuple[list[int], list[int]]

BATCHES_AT_ONCE = 16  # of contexts; between two calls the progress bar moves and the harness's cache is written


class Worker:
    """Loads the weights at the first request, so that a wrong task or dataset is refused before that."""

    def __init__(self, startup: Startup) -> None:
        self.startup, self.group = startup, startup.group
        self.leads = False  # the other ranks are in `follow`, and run no harness of their own
        self.is_busy = False  # in a call that the other ranks are in too

    @functools.cached_property
    def generator(self) -> Generator:
        return Generator.from_startup(self.startup)

    def score(self, pairs: Sequence[Pair]) -> Iterator[tuple[int, Score]]:
        """Each pair's index and score."""
        with self._together("score"):
            yield from self._score(pairs)

    def generate(self, tasks: Sequence[Task[int]]) -> Iterator[tuple[int, Completion]]:
        # Longest first: a cache that grew later would drop the graphs built so far.
        ordered = sorted(tasks, key=lambda task: -len(task.tokens) - (task.params.max_new_tokens or 0))
        with self._together("generate"):
            yield from self._generate(ordered)

    def follow(self) -> None:
        """On a rank that does not run the harness: join rank 0's calls until it leaves `leading`."""
        while kind := self.group.share(""):
            for _ in self._score([]) if kind == "score" else self._generate([]):
                pass
            self.generator.save_measurements()

    @contextlib.contextmanager
    def leading(self) -> Iterator[None]:
        self.leads = True
        try:
            yield
        except (InputError, BrokenPipeError):
            if not self.is_busy:
                self.group.share("")
            raise
        self.group.share("")

    @contextlib.contextmanager
    def _together(self, kind: str) -> Iterator[None]:
        self.is_busy = True
        if self.group.share(kind) != kind:
            raise InputError("The ranks are running different evaluations. Give each the same tasks and settings.")
        yield
        # The harness never says that it is done, so FP8 measurements are written after each kind of request.
        self.generator.save_measurements()
        self.is_busy = False

    def _generate(self, tasks: Sequence[Task[int]]) -> Iterator[tuple[int, Completion]]:
        """A score that left a request out would be wrong, so a failure stops every rank."""
        for index, result in complete(self.generator, tasks):
            if isinstance(result, GenerationError):
                raise result
            yield index, result

    def _score(self, pairs: Sequence[Pair]) -> Iterator[tuple[int, Score]]:
        generator = self.generator
        calls = _calls(pairs, BATCHES_AT_ONCE * generator.options.batch_size)
        while call := self.group.share({index: pairs[index] for index in next(calls, [])}):
            yield from zip(call, generator.score(call.values()), strict=True)


def _calls(pairs: Sequence[Pair], contexts: int) -> Iterator[list[int]]:
    """Pairs with one context stay together. Longest first, so that rows are alike and the cache never grows."""
    groups: dict[tuple[int, ...], list[int]] = {}
    for index, (context, _) in enumerate(pairs):
        groups.setdefault(tuple(context), []).append(index)
    ordered = sorted(groups.values(), key=lambda group: -max(sum(map(len, pairs[index])) for index in group))
    for start in range(0, len(ordered), contexts):
        yield [index for group in ordered[start : start + contexts] for index in group]
