"""A checkout of this project that generates in a process of its own, so that two of them can take turns."""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from ._timing import TUNED

ROOT = Path(__file__).resolve().parents[2]
WORKER = """
import json, sys
from optimum_gen import Generator, SamplingParams

model, options, prompts = json.loads(input())
generator = Generator.from_pretrained(model, batch_size=len(prompts), **options)
for line in sys.stdin:
    generator.generate(prompts, SamplingParams(max_new_tokens=int(line), ignore_eos=True))
    print("done", flush=True)
"""


@contextlib.contextmanager
def generating(checkout: Path, model: str, prompts: list[list[int]], most: int) -> Iterator[Callable[[int], None]]:
    """Yields a function that makes so many new tokens. Every checkout gets this Python, so only the code differs."""
    environment = os.environ | {"PYTHONPATH": str(checkout.resolve())}
    # `-c` would put the working folder first, and that may be another checkout.
    command = [sys.executable, "-c", f"import sys; sys.path = list(filter(None, sys.path)){WORKER}"]
    with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as worker:

        def generate(new_tokens: int) -> None:
            assert worker.stdout is not None
            print(new_tokens, file=worker.stdin, flush=True)
            if "done\n" not in worker.stdout:
                raise RuntimeError(f"{checkout} failed to generate.")

        print(json.dumps([model, TUNED, prompts]), file=worker.stdin)
        generate(most)  # waits for the model to load, and sizes the cache
        yield generate
