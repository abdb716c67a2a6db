"""What the speed sections share."""

import random
import time
from collections.abc import Callable, Mapping
from typing import Any

TUNED: dict[str, Any] = {"device": "cpu", "dtype": "bfloat16", "use_hpu_graphs": True}
Run = Callable[[], object]


def random_prompts(rows: int, length: int) -> list[list[int]]:
    rng = random.Random(0)
    return [[rng.randrange(100, 40_000) for _ in range(length)] for _ in range(rows)]


def seconds(run: Run) -> float:
    started = time.perf_counter()
    run()
    return time.perf_counter() - started


def best_seconds(runs: Mapping[str, Run], rounds: int) -> dict[str, float]:
    """Each run's best time. They take turns, so that a slow spell of the machine hits them alike."""
    times = [{name: seconds(run) for name, run in runs.items()} for _ in range(rounds)]
    return {name: min(each[name] for each in times) for name in runs}
