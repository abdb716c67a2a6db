"""The --profiling flags, on torch's profiler."""

import argparse
import contextlib
import os
import socket
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from optimum_gen.generator import Generator

TRACE_FOLDER = Path("hpu_profile/generate")
Hook = Callable[[], None]


@contextlib.contextmanager
def profiler(args: argparse.Namespace, generator: Generator) -> Iterator[tuple[Hook, Hook]]:
    """Yields what to call after each step, and after each whole call."""
    if not args.profiling_steps:
        yield _nothing, _nothing
        return
    import torch  # after the device, since Gaudi's bridge replaces the profiler

    with torch.profiler.profile(
        activities=generator.device.profiler_activities(),
        schedule=torch.profiler.schedule(
            wait=0, warmup=args.profiling_warmup_steps, active=args.profiling_steps, repeat=1
        ),
        on_trace_ready=_write_trace,
        record_shapes=args.profiling_record_shapes,
    ) as profile:
        yield (_nothing, profile.step) if args.profile_whole_sequences else (profile.step, _nothing)


def _write_trace(profile: Any) -> None:
    """Under a name that TensorBoard finds. torch's own handler passes an argument that Gaudi's profiler refuses."""
    TRACE_FOLDER.mkdir(parents=True, exist_ok=True)
    name = f"{socket.gethostname()}_{os.getpid()}.{time.time_ns()}.pt.trace.json"
    profile.export_chrome_trace(str(TRACE_FOLDER / name))


def _nothing() -> None:
    pass
