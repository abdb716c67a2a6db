"""Times one generate call. Only tokens that were really produced count."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean

from optimum_gen.generator import Generator
from optimum_gen.request import Output, Request, completions_of
from optimum_gen.results import Completion


@dataclass(frozen=True)
class Timing:
    """In seconds. The two token latencies are means over the rows."""

    completions: list[Completion]
    first_token: float
    rest_token: float
    total: float
    earliest_token: float  # when the first token of any row came

    @property
    def tokens(self) -> int:
        return sum(len(completion.token_ids) for completion in self.completions)


def timed_call(
    generator: Generator,
    tokenize: Callable[[], list[Request]],
    on_step: Callable[[list[tuple[int, Output]]], None],
    clock: Callable[[], float] = time.perf_counter,
) -> Timing:
    started = clock()
    requests = tokenize()
    first_at: dict[int, float] = {}
    last_at: dict[int, float] = {}
    last: dict[int, Output] = {}
    for outputs in generator.steps(requests):
        now = clock()
        for index, output in outputs:
            first_at.setdefault(index, now)
            last_at[index] = now
            last[index] = output
        on_step(outputs)
    completions = completions_of(requests, [last[index] for index in range(len(requests))])
    later_tokens = sum(len(output.unwrap()[0].token_ids) - 1 for output in last.values())
    later_seconds = sum(last_at[index] - first_at[index] for index in last)
    rest_token = later_seconds / later_tokens if later_tokens else 0.0
    first_token, earliest_token = fmean(first_at.values()) - started, min(first_at.values()) - started
    return Timing(completions, first_token, rest_token, clock() - started, earliest_token)
