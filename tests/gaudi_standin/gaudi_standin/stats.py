"""The counters. Importing this module loads neither torch nor the device."""

import contextlib
import json
import os
import sys
import traceback
from pathlib import Path

from gaudi_standin import environment

NAMES = (
    "graphs",
    "replays",
    "syncs",
    "idle_syncs",
    "compilations",
    "cpu_fallbacks",
    "ops",
    "mark_steps",
    "uploads",
    "replay_bytes_copied",
    "collectives",
    "view_writes",
    "graph_view_writes",
    "graph_bytes",
    "bytes_heavy",
    "bytes_all",
    "flops",
    "collective_bytes",
)
counts = dict.fromkeys(NAMES, 0)
_TRACED = os.environ.get("GAUDI_STANDIN_TRACE", "").split(",")


def snapshot():
    """The counters since the process began."""
    return dict(counts)


@contextlib.contextmanager
def counting():
    """Yields a dict that holds, once the block ends, what the block added to each counter."""
    before, added = snapshot(), {}
    try:
        yield added
    finally:
        added.update({name: counts[name] - before[name] for name in NAMES})


def count(name, cause):
    counts[name] += 1
    if name in _TRACED:
        print(f"[stand-in] {name}: {cause}, at {_caller()}", file=sys.stderr)


def _caller():
    for frame in reversed(traceback.extract_stack()):
        if not {"gaudi_standin", "torch"}.intersection(Path(frame.filename).parts):
            return f"{frame.filename}:{frame.lineno}"
    return "an unknown place"


def write_file():
    name = os.environ.get("GAUDI_STANDIN_STATS")
    if not name:
        return
    path = Path(f"{name}.{environment.rank()}" if environment.rank() > 0 else name)
    # A launcher loads the bridge too and exits last: its zeros must not replace rank 0's counts.
    if any(counts.values()) or not path.exists():
        path.write_text(json.dumps(counts, indent=2) + "\n")
