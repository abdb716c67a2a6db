"""Each feature's speed on the tuned CPU path, on a small and a large input, as a ratio to its limit or to a peer.

The modules in `feature_groups` say what each group runs, and what it is set against. Unless they say otherwise, the
weights are bfloat16, nothing is speculated, and the two sides take turns and the better of two runs counts.
"""

import gc
import sys
import time
from collections.abc import Sequence

from .feature_groups import architectures, decoding, interfaces
from .feature_groups.common import Bench

GROUPS = decoding.GROUPS | architectures.GROUPS | interfaces.GROUPS
RATE = "tokens/s"


def measure(model: str, groups: Sequence[str] = (*GROUPS,)) -> dict[str, float]:
    if unknown := set(groups) - set(GROUPS):
        raise SystemExit(f"No group is called {unknown.pop()}. There are: {' '.join(GROUPS)}")
    bench = Bench(model)
    figures: dict[str, float] = {}
    for name in groups:
        started = time.monotonic()
        for row in GROUPS[name](bench):
            figures[f"{row.label}: {RATE}"] = row.rate
            figures[f"{row.label}: over {row.reference}"] = row.ratio
            print(f"{row.label}: {row.rate:.1f} {RATE}, {row.ratio:.2f} of {row.reference}", file=sys.stderr)
        print(f"{name} took {time.monotonic() - started:.0f} s", file=sys.stderr, flush=True)
        gc.collect()  # the group's models
    return figures


def table(figures: dict[str, float]) -> str:
    """In Markdown."""
    lines = ["| Feature | Tokens/s | Ratio | To |", "|---|---|---|---|"]
    for key, ratio in figures.items():
        label, is_ratio, reference = key.partition(": over ")
        if is_ratio:
            lines.append(f"| {label} | {figures[f'{label}: {RATE}']:,.0f} | {ratio:.2f} | {reference} |")
    return "\n".join(lines)
