"""A server as a process of its own, on loopback."""

import contextlib
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from http import HTTPStatus
from http.client import HTTPConnection
from pathlib import Path

HOST, KEY = "127.0.0.1", "benchmark"
PATIENCE = 900  # seconds


def our_command(model: str, **shapes: int) -> list[str]:
    flags = ["--device=cpu", "--bf16", "--use_hpu_graphs", *(f"--{name}={value}" for name, value in shapes.items())]
    return [sys.executable, "-m", "optimum_gen", "serve", model, *flags]


@contextlib.contextmanager
def running_server(command: list[str]) -> Iterator[tuple[int, int]]:
    """Yields its port and process id, once /health says that it is ready."""
    command = [*command, "--host", HOST, "--port", "0", "--api-key", KEY]
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            deadline = time.monotonic() + PATIENCE
            while (port := _ready_port(Path(log.name).read_bytes())) is None:
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError("The server did not start.")
                time.sleep(0.05)
            yield port, process.pid
        except Exception:
            print("The server's log ends:", Path(log.name).read_text(errors="replace")[-4000:], file=sys.stderr)
            raise
        finally:
            process.kill()


def _ready_port(log: bytes) -> int | None:
    found = re.search(rb"listening on http://[\d.]+:(\d+)\D", log, re.IGNORECASE)
    if found is None:
        return None
    with contextlib.closing(HTTPConnection(HOST, int(found[1]), timeout=PATIENCE)) as connection:
        connection.request("GET", "/health")
        return connection.port if connection.getresponse().status == HTTPStatus.OK else None
