"""Ends a replica that hangs, so that Ray restarts it and its requests go to another.

The watchdog is a process beside the replica, because a frozen process cannot watch itself, and from the driver a
compiler that holds the interpreter looks just like a freeze. A replica that gets no further is taken for hung only if
its processes are idle too, or after a much longer time.
"""

from __future__ import annotations

import contextlib
import os
import select
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import psutil

TICK_SECONDS = 1.0
BUSY_TIMEOUTS = 30  # a step that keeps a core busy gets this many timeouts: it may compile, or spin on a dead card
STAGE_TIMEOUTS = 120  # loading may sleep this many, while another replica downloads the weights
LEAST_CPU_SHARE = 0.05  # of one core. Ray's own threads take less in an idle replica
LEAST_BYTES_READ = 1 << 20  # from disk, in one timeout
LAST_WORDS_SECONDS = 3.0

# What the replica sends at each tick.
ADVANCED, IN_STEP, IN_STAGE = b"+", b"s", b"l"


class Pulse:
    """The replica's side. The engine's thread only sets fields, so a step pays next to nothing."""

    def __init__(self) -> None:
        self._state, self._changes = ADVANCED, 0

    @contextlib.contextmanager
    def working(self, is_stage: bool = False) -> Iterator[None]:
        """Around work that must end. Outside it, the replica waits for orders and may do so for ever."""
        self._state, self._changes = IN_STAGE if is_stage else IN_STEP, self._changes + 1
        try:
            yield
        finally:
            self._state = ADVANCED

    def start_watchdog(self, timeout: float, on_hang: Callable[[str], object]) -> None:
        """`on_hang` gets the cause, if this process still runs, shortly before it is killed."""
        watchdog = subprocess.Popen(
            [sys.executable, "-m", __name__, str(os.getpid()), str(timeout)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        )
        threading.Thread(target=self._beat, args=(watchdog, on_hang), name="pulse", daemon=True).start()

    def _beat(self, watchdog: subprocess.Popen[bytes], on_hang: Callable[[str], object]) -> None:
        assert watchdog.stdin is not None and watchdog.stdout is not None
        verdict = select.poll()
        verdict.register(watchdog.stdout, select.POLLIN)
        seen = self._changes
        while not verdict.poll(TICK_SECONDS * 1000):
            state, changes = self._state, self._changes
            with contextlib.suppress(BrokenPipeError):
                watchdog.stdin.write(state if changes == seen else ADVANCED)
            seen = changes
        on_hang(watchdog.stdout.readline().decode().strip() or "Its watchdog has ended.")


class Usage(NamedTuple):
    """What a replica's processes have used so far."""

    cpu_seconds: float
    bytes_read: int
    is_stopped: bool = False  # one of them is, so the others can at most spin while they wait for it


class Judge:
    """Counts time in ticks and not by the clock, so that a host that was paused as a whole has no hung replicas."""

    def __init__(self, timeout: float, measure: Callable[[], Usage]) -> None:
        self._timeout, self._measure = timeout, measure
        self._stuck = self._idle = self._silent = 0.0  # seconds without progress, without work, without a pulse
        self._before: Usage | None = None  # when it was last seen to work
        self._is_in_stage = False

    def tick(self, beats: bytes) -> str | None:
        """Takes what the replica has sent since the last tick. Returns why it counts as hung, if it does."""
        self._silent = 0.0 if beats else self._silent + TICK_SECONDS
        if beats:
            self._is_in_stage = beats.endswith(IN_STAGE)
        if ADVANCED in beats:
            self._stuck, self._idle, self._before = 0.0, 0.0, None
            return None
        self._stuck += TICK_SECONDS
        self._idle += TICK_SECONDS
        now = self._measure()
        if self._before is None or self._has_worked(self._before, now):
            self._before, self._idle = now, 0.0

        may_sleep = self._is_in_stage and self._silent < self._timeout and not now.is_stopped
        if self._idle >= self._timeout * (STAGE_TIMEOUTS if may_sleep else 1):
            return f"It hung: it got no further and did no work for {self._idle:.0f} s (see --hang_timeout)."
        if not self._is_in_stage and self._stuck >= self._timeout * BUSY_TIMEOUTS:
            return f"It hung: one step has taken {self._stuck:.0f} s (see --hang_timeout)."
        return None

    def _has_worked(self, before: Usage, now: Usage) -> bool:
        computed = now.cpu_seconds - before.cpu_seconds >= LEAST_CPU_SHARE * max(self._idle, self._timeout)
        return not now.is_stopped and (computed or now.bytes_read - before.bytes_read >= LEAST_BYTES_READ)


def _processes_of(replica: psutil.Process) -> list[psutil.Process]:
    """The replica, its other ranks, and any compilers that they have started."""
    return [replica, *(child for child in replica.children(recursive=True) if child.pid != os.getpid())]


def _usage_of(replica: psutil.Process) -> Usage:
    cpu_seconds, bytes_read, is_stopped = 0.0, 0, False
    for process in _processes_of(replica):
        with contextlib.suppress(psutil.Error):
            times = process.cpu_times()
            cpu_seconds += times.user + times.system + times.children_user + times.children_system
            is_stopped |= process.status() == psutil.STATUS_STOPPED
            if hasattr(process, "io_counters"):  # not on macOS
                bytes_read += process.io_counters().read_bytes
    return Usage(cpu_seconds, bytes_read, is_stopped)


def _watch(replica: psutil.Process, timeout: float) -> None:
    """Standard input carries the pulse, and standard output the verdict."""
    judge = Judge(timeout, lambda: _usage_of(replica))
    cause = None
    while cause is None:
        time.sleep(TICK_SECONDS)
        if os.getppid() != replica.pid:
            return
        has_beats = bool(select.select([0], [], [], 0)[0])
        cause = judge.tick(os.read(0, 4096) if has_beats else b"")
    processes = _processes_of(replica)  # now, while the other ranks are still its children
    with contextlib.suppress(BrokenPipeError):
        os.write(1, f"{cause}\n".encode())
    time.sleep(LAST_WORDS_SECONDS)
    for process in reversed(processes):
        with contextlib.suppress(psutil.Error):
            process.kill()


if __name__ == "__main__":
    with contextlib.suppress(psutil.NoSuchProcess):
        _watch(psutil.Process(int(sys.argv[1])), float(sys.argv[2]))
