"""What the speed sections share."""

import random
import time
from collections.abc import Callable, Mapping
from typing import Any

TUNED: dict[str, Any] = {"device": "cpu", "dtype": "bfloat16", "use_hpu_graphs": True}
PLAIN: dict[str, Any] = TUNED | {"prompt_lookup_num_tokens": 0}  # without speculation
Run = Callable[[], object]


def random_prompts(rows: int, length: int, seed: int = 0, vocab_size: int = 40_000) -> list[list[int]]:
    rng = random.Random(seed)
    return [[rng.randrange(100, vocab_size) for _ in range(length)] for _ in range(rows)]


def seconds(run: Run) -> float:
    started = time.perf_counter()
    run()
    return time.perf_counter() - started


def best_seconds(runs: Mapping[str, Run], rounds: int) -> dict[str, float]:
    """Each run's best time. They take turns, so that a slow spell of the machine hits them alike."""
    times = [{name: seconds(run) for name, run in runs.items()} for _ in range(rounds)]
    return {name: min(each[name] for each in times) for name in runs}
