"""Times one generate call. Only tokens that were really produced count."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean

from optimum_gen.engine.sequence import Sequence
from optimum_gen.engine.state import RequestState
from optimum_gen.generator import Generator
from optimum_gen.results import Completion


@dataclass(frozen=True)
class Timing:
    """In seconds. The two token latencies are means over the rows."""

    completions: list[Completion]
    first_token: float
    rest_token: float
    total: float

    @property
    def tokens(self) -> int:
        return sum(len(completion.token_ids) for completion in self.completions)


def timed_call(
    generator: Generator,
    tokenize: Callable[[], list[Sequence]],
    on_step: Callable[[list[Sequence]], None],
    clock: Callable[[], float] = time.perf_counter,
) -> Timing:
    started = clock()
    sequences = tokenize()
    first: dict[RequestState, float] = {}
    last: dict[RequestState, float] = {}
    for news in generator.run(sequences):
        now = clock()
        for sequence in news:
            first.setdefault(sequence, now)
            last[sequence] = now
        on_step(sequences)
    completions = [completion for sequence in sequences for completion in sequence.completions()]
    later_tokens = sum(len(sequence.token_ids) - 1 for sequence in sequences)
    later_seconds = sum(last[sequence] - first[sequence] for sequence in sequences)
    rest_token = later_seconds / later_tokens if later_tokens else 0.0
    return Timing(completions, fmean(first.values()) - started, rest_token, clock() - started)
