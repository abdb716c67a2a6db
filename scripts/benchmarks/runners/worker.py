"""A runner's process: `export MODULE FOLDER SOURCE SIZE`, or `serve MODULE FOLDER SETTINGS`.

To serve is to read calls from standard input, and write each one's result and seconds, as lines of JSON.
"""

import importlib
import json
import os
import sys
import time
from pathlib import Path
from typing import Any


def export(module: Any, folder: Path, source: str, size: str) -> None:
    module.export(Path(source), size, folder)


def serve(module: Any, folder: Path, settings: str) -> None:
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # libraries print too
    runner = module.Runner(folder, **json.loads(settings))
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        started = time.perf_counter()
        value = getattr(runner, method)(*arguments)
        seconds = time.perf_counter() - started
        print(json.dumps([value, seconds]), file=replies, flush=True)


def main(action: str, module_name: str, folder: str, *arguments: str) -> None:
    module = importlib.import_module(f"benchmarks.runners.{module_name}")
    if action == "export":
        export(module, Path(folder), *arguments)
    else:
        serve(module, Path(folder), *arguments)


if __name__ == "__main__":
    main(*sys.argv[1:])
