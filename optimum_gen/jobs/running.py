"""Runs any number of prompts through the engine, a few batches of them at a time."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from optimum_gen.engine.sequence import Sequence
from optimum_gen.errors import GenerationError
from optimum_gen.generator import Generator
from optimum_gen.params import SamplingParams
from optimum_gen.results import Completion

T = TypeVar("T")

BATCHES_HELD = 4


@dataclass(frozen=True)
class Task(Generic[T]):
    """A prompt that is ready to run. `key` comes back with its completion."""

    key: T
    tokens: list[int]
    params: SamplingParams


@dataclass
class Outline:
    """What warm-up must know of a job. It grows with the number of different lengths, not of prompts."""

    batch_size: int
    lengths: Counter[tuple[int, int]] = field(default_factory=Counter)
    samplers: set[int] = field(default_factory=set)
    beam_candidates: set[int] = field(default_factory=set)
    beams: int = 1

    def add(self, sequence: Sequence, vocab_size: int) -> None:
        from optimum_gen.engine.warm_up import Workload  # it imports torch

        own = Workload.of([sequence], vocab_size)
        for length in own.lengths:  # beyond one batch, more of a length reach no new shape
            self.lengths[length] = min(self.lengths[length] + 1, self.batch_size + 1)
        self.samplers.update(own.samplers)
        self.beam_candidates.update(own.beam_candidates)
        self.beams = max(self.beams, own.beams)

    def warm_up(self, generator: Generator, progress: bool) -> None:
        """This also sizes the cache for the longest prompt, whose arrival would otherwise drop every graph."""
        from optimum_gen.engine.warm_up import Workload

        lengths = list(self.lengths.elements())
        generator.engine.warm_up(Workload(lengths, self.samplers, self.beam_candidates, self.beams), progress)


def complete(generator: Generator, tasks: Iterable[Task[T]]) -> Iterator[tuple[T, Completion | GenerationError]]:
    """Completions as they finish, or why a task has none. Every rank calls it, and only rank 0's `tasks` are read."""
    engine, batch_size = generator.engine, generator.options.batch_size
    source, has_more = iter(tasks if generator.group.rank == 0 else ()), True
    active: dict[Sequence, T] = {}
    try:
        while active or has_more:
            # One more than the slots, since the engine frees a finished row at once only while a prompt waits.
            if has_more and len(active) <= batch_size:
                room = BATCHES_HELD * batch_size - len(active)
                taken = generator.group.share(list(itertools.islice(source, room)))
                has_more = len(taken) == room
                for task in taken:
                    sequence = generator.reader.sequence(task.tokens, task.params)
                    active[sequence] = task.key
                    engine.submit(sequence)
            engine.step()
            for sequence in [sequence for sequence in active if sequence.finished]:
                failure = sequence.failure
                yield active.pop(sequence), failure if isinstance(failure, GenerationError) else sequence.completion()
    finally:
        for sequence in active:
            engine.cancel(sequence)
