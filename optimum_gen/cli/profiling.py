"""The --profiling flags, on torch's profiler."""

import argparse
import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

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
        on_trace_ready=torch.profiler.tensorboard_trace_handler(str(TRACE_FOLDER)),
        record_shapes=args.profiling_record_shapes,
    ) as profile:
        yield (_nothing, profile.step) if args.profile_whole_sequences else (profile.step, _nothing)


def _nothing() -> None:
    pass
