"""Seconds from starting `optimum-gen generate` with its defaults to its first text, with the model downloaded.

Cold is with an empty kernel cache; warm is the next start.
"""

import os
import subprocess
import sys
import tempfile
import time
from subprocess import DEVNULL, PIPE


def measure(model: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as cache:
        return {f"{state} kernel cache, seconds": _first_text(model, cache) for state in ("cold", "warm")}


def _first_text(model: str, cache: str) -> float:
    command = [sys.executable, "-m", "optimum_gen", "generate", model]
    environment, started = os.environ | {"OPTIMUM_GEN_CACHE": cache}, time.perf_counter()
    with subprocess.Popen(command, env=environment, stdin=DEVNULL, stdout=PIPE, stderr=DEVNULL) as process:
        assert process.stdout is not None
        process.stdout.read(1)
        elapsed = time.perf_counter() - started
        process.stdout.read()
    if process.returncode:
        raise RuntimeError(f"the command exited with status {process.returncode}")
    return elapsed
