"""This processor's limits: the bandwidth of its memory, and its peak rate of products. AMX is not measured."""

import ctypes
import itertools
import os
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from optimum_gen.devices.cpu import instruction_sets

CORES = sorted(os.sched_getaffinity(0))
BYTES_PER_CORE = 512 << 20  # far more than a core's share of any cache
STREAMS, PREFETCH_BYTES = (1, 2, 4, 8), (0, 1024)
LINE = 64
KINDS = ("float32", "bfloat16", "int8")
PRODUCT_ROUNDS, PRODUCT_TRIES = 10_000_000, 20


class Limits:
    """The loops of _limits.cpp, built with the instructions that our kernels may use."""

    def __init__(self) -> None:
        flags = [*instruction_sets.compiler_flags(instruction_sets.chosen()), "-ffp-contract=fast"]
        with tempfile.TemporaryDirectory() as folder:
            source, library = Path(__file__).with_suffix(".cpp"), Path(folder, "limits.so")
            subprocess.run(["g++", "-O2", "-shared", "-fPIC", *flags, source, "-o", library], check=True)
            self._library = ctypes.CDLL(str(library))
        self._library.read_memory.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_size_t)
        # numpy asks for huge pages. Pages that were never written would all be the same one.
        self._buffers = {core: np.ones(BYTES_PER_CORE + LINE, dtype=np.uint8) for core in CORES}

    def bandwidth(self) -> float:
        """Bytes a second that all cores read together, by the fastest way to read."""
        ways = itertools.product(STREAMS, PREFETCH_BYTES)
        return len(CORES) * BYTES_PER_CORE / min(_seconds_on_all_cores(partial(self._read, *way)) for way in ways)

    def peaks(self) -> dict[str, float]:
        """Operations a second on all cores, for each type that has its own instruction. A product and its sum are 2."""
        loops = {kind: loop for kind in KINDS if (loop := getattr(self._library, f"multiply_{kind}", None))}
        peaks = dict.fromkeys(loops, 0.0)
        for _, (kind, loop) in itertools.product(range(PRODUCT_TRIES), loops.items()):
            loop.argtypes, loop.restype = (ctypes.c_long,), ctypes.c_double
            operations = 2 * loop(1) * PRODUCT_ROUNDS * len(CORES)
            peaks[kind] = max(peaks[kind], operations / _seconds_on_all_cores(partial(_multiply, loop)))
        return peaks

    def _read(self, streams: int, ahead: int, core: int) -> None:
        address = self._buffers[core].ctypes.data
        self._library.read_memory(address + -address % LINE, BYTES_PER_CORE, streams, ahead)


def _multiply(loop: Callable[[int], float], core: int) -> None:
    loop(PRODUCT_ROUNDS)


def _seconds_on_all_cores(work: Callable[[int], None]) -> float:
    """From the first thread's start to the last one's end, once each is on its own core."""
    on_their_cores = threading.Barrier(len(CORES))

    def pinned(core: int) -> tuple[float, float]:
        os.sched_setaffinity(0, {core})
        on_their_cores.wait()
        started = time.perf_counter()
        work(core)
        return started, time.perf_counter()

    with ThreadPoolExecutor(len(CORES)) as pool:
        starts, ends = zip(*pool.map(pinned, CORES), strict=True)
    return max(ends) - min(starts)
