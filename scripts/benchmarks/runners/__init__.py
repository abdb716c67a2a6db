"""The programs that the `speed` section times, one module each. `worker.py` runs one in a process of its own.

A module's `export(source, size, folder)` writes a model in the runner's format, at a weight size. Its
`Runner(folder, **settings)` loads that. `prepare(rows, length)` makes room for a batch, outside the timing, and
`generate(prompts, new_tokens)` returns each prompt's greedy tokens.

Some run in the peers' environment, which does not have this product, so they import nothing of it.
"""

import os
from pathlib import Path

THREADS = len(os.sched_getaffinity(0))
IS_HELD_TO_AVX2 = os.environ.get("OPTIMUM_GEN_CPU_ISA") == "avx2"

Rows = list[list[int]]  # token ids, equally many in each row


def has_bfloat16_products() -> bool:
    return not IS_HELD_TO_AVX2 and "avx512_bf16" in Path("/proc/cpuinfo").read_text()


def group_size(hidden_size: int) -> int:
    """How many weights of a peer share a scale. Ours have groups of 32, which are more exact and slower."""
    return 64 if hidden_size % 128 else 128
