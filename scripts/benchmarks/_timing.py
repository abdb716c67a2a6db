"""What the speed sections share."""

import random
import time
from collections.abc import Callable, Mapping
from typing import Any

TUNED: dict[str, Any] = {"device": "cpu", "dtype": "bfloat16", "use_hpu_graphs": True}
Run = Callable[[], object]


def random_prompts(rows: int, length: int, seed: int = 0) -> list[list[int]]:
    rng = random.Random(seed)
    return [[rng.randrange(100, 40_000) for _ in range(length)] for _ in range(rows)]


def seconds(run: Run) -> float:
    started = time.perf_counter()
    run()
    return time.perf_counter() - started


def best_seconds(runs: Mapping[str, Run], rounds: int) -> dict[str, float]:
    """Each run's best time. They take turns, so that a slow spell of the machine hits them alike."""
    times = [{name: seconds(run) for name, run in runs.items()} for _ in range(rounds)]
    return {name: min(each[name] for each in times) for name in runs}


def weight_bytes(model: Any) -> float:
    """The bytes of a loaded model's packed weights that one token reads: no embedding, and only its own experts."""
    config = model.config.get_text_config()
    embedding = model.get_input_embeddings()
    total = 0.0
    for path, module in model.named_modules():
        size = 0 if module is embedding else sum(each.nbytes for each in module.parameters(recurse=False))
        if ".experts." in path:
            experts = model.get_submodule(path.partition(".experts.")[0]).experts
            size *= config.num_experts_per_tok / len(experts)
        total += size
    return total
