"""The bytes and FLOPs of a step on the Gaudi stand-in, as multiples of the least possible. Counts, not timings.

The product's own loader, scheduler and layers run under HPU graphs at real models' sizes, on tensors without values.
docs/internals/gaudi-stand-in.md has the rules of charging.
"""

import dataclasses
import importlib.util
import os
import sys
import time
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from benchmarks._real_sizes import MODELS

STAND_IN = Path(__file__).resolve().parents[2] / "tests/gaudi_standin"
# A pool for any count of rows must fit, and none of the memory is touched.
ENVIRONMENT = {"PT_HPU_LAZY_MODE": "1", "GAUDI_STANDIN_WEIGHTLESS": "1", "GAUDI_STANDIN_MEMORY": str(2**42)}


def measure(
    model: str, cases: Sequence[str] = (), sizes_of: str | None = None, by_op: bool = False, **changes: Any
) -> dict[str, float]:
    """`sizes_of` and `changes` (rows, context, shared) replace those of each case."""
    os.environ.update(ENVIRONMENT)
    if importlib.util.find_spec("gaudi_standin") is None:
        sys.path.insert(0, str(STAND_IN))
    from benchmarks import _byte_cases

    if sizes_of is not None:
        _require_among(MODELS, sizes_of, "--sizes_of")
        changes["model"] = MODELS[sizes_of]
    for name in cases:
        _require_among(_byte_cases.CASES, name, "--cases")
    figures: dict[str, float] = {}
    for name in cases or _byte_cases.CASES:
        count, traffic = _byte_cases.CASES[name]
        traffic = dataclasses.replace(traffic, **changes)
        if traffic.rows < 1 or not 0 <= traffic.shared <= traffic.context - 32:
            sys.exit(f"{name} needs a row, and a context that is at least 32 tokens longer than what is shared.")
        started = time.process_time()
        result = count(traffic)
        figures |= {f"{name}: {figure}": value for figure, value in result.figures.items()}
        print(f"{name} took {time.process_time() - started:.1f} s of CPU.", file=sys.stderr)
        if by_op:
            print(_byte_cases.by_op(result.amounts), file=sys.stderr)
    return figures


def _require_among(names: Collection[str], name: str, flag: str) -> None:
    if name not in names:
        sys.exit(f"{flag} takes {', '.join(names)}; got {name!r}.")
