"""Bounds the compiling of a grammar in time and memory, and stops it when its caller leaves.

A call into llguidance cannot be interrupted, and a matcher cannot pass between processes. So each grammar is first
compiled on trial in a small worker process, which can be killed. Only one that passes is compiled again in ours.
The limit is on CPU time, so a busy machine refuses nothing that an idle one accepts.
"""

import asyncio
import atexit
import contextlib
import contextvars
import functools
import hashlib
import json
import os
import select
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Executor, Future, wait
from pathlib import Path
from typing import Any, TypeVar

from optimum_gen.errors import InputError
from optimum_gen.fair_queue import FairQueue, Ticket

T = TypeVar("T")

QUICK_SECONDS = 0.25  # a grammar that needs more starts again in the slow lane, so that quick ones never wait for it
MAX_SECONDS = 5.0
RETRIAL_FACTOR = 4  # how much more time a grammar gets that another process has accepted
MAX_REMEMBERED = 100_000  # trials that passed
QUICK_AT_ONCE, SLOW_AT_ONCE = 4, 2
MEMORY_BYTES = 2**30
STACK_BYTES = 2**28  # llguidance follows references by recursion. This is only address space, until it is used
POLL_SECONDS = 0.05

TENANT = contextvars.ContextVar("tenant", default="")  # the API key for which a grammar is compiled
_caller_left = contextvars.ContextVar[threading.Event | None]("caller_left", default=None)
_stack_setting = threading.Lock()


async def run_abandonable(executor: Executor | None, function: Callable[..., T], *arguments: Any) -> T:
    """Runs `function` on a thread. If the task is cancelled, a grammar that it is compiling is given up."""
    context, left = contextvars.copy_context(), threading.Event()
    context.run(_caller_left.set, left)
    try:
        return await asyncio.get_running_loop().run_in_executor(executor, lambda: context.run(function, *arguments))
    finally:
        left.set()


class Worker:
    """One process of `trial_worker.py`. It ends by itself when ours does."""

    def __init__(self) -> None:
        settings = {"path": list(map(str, sys.path)), "memory_bytes": MEMORY_BYTES, "stack_bytes": STACK_BYTES}
        program = Path(__file__).with_name("trial_worker.py")
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", str(program), json.dumps(settings)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C is meant for us
        )
        self._is_ready = self._is_busy = False

    @property
    def is_idle(self) -> bool:
        return not self._is_busy and self._process.poll() is None

    def compile(self, request: dict[str, Any]) -> bool:
        """Returns whether the time was enough. Raises InputError for a wrong grammar, or one that is too large."""
        self._is_busy = True
        if not self._is_ready and self._read() is None:
            raise RuntimeError(f"The process that checks grammars did not start: status {self._process.wait()}.")
        self._is_ready = True
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):  # its status says why
            self._process.stdin.write(json.dumps(request).encode() + b"\n")
            self._process.stdin.flush()
        error = self._read()
        self._is_busy = False
        if error:
            raise InputError(error)
        if error is None and self._process.wait() != -signal.SIGPROF:
            raise InputError(f"compiling it takes more than {MEMORY_BYTES >> 20:,} MiB of memory. Simplify it.")
        return error is not None

    def close(self) -> None:
        self._process.kill()
        with contextlib.suppress(BrokenPipeError), self._process:  # closes the pipes, and waits
            pass

    def _read(self) -> str | None:
        """The next answer, or None if the process has ended."""
        assert self._process.stdout is not None
        poller = select.poll()
        poller.register(self._process.stdout, select.POLLIN)
        _wait_until(lambda: poller.poll(POLL_SECONDS * 1000))
        line = self._process.stdout.readline()
        return json.loads(line) if line else None


class Lane:
    """Room for a few grammars at once, at which the API keys take turns."""

    def __init__(self, room: int) -> None:
        self._room = room
        self._lock = threading.Lock()
        self._turns = FairQueue[threading.Event]()

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        granted = threading.Event()
        try:
            with self._lock:
                self._turns.add(granted, Ticket(TENANT.get()))
                self._grant()
            _wait_until(functools.partial(granted.wait, POLL_SECONDS))
            yield
        finally:
            with self._lock:
                self._turns.discard(granted)
                if granted.is_set():
                    self._room += 1
                self._grant()

    def _grant(self) -> None:
        while self._room and self._turns.waiting:
            granted = self._turns.first()
            self._turns.start(granted)
            self._room -= 1
            granted.set()


class Trials:
    """The workers of this process, and the two lanes in which grammars take turns."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._idle = deque[Worker]()
        self._passed: set[bytes] = set()  # digests
        self._lanes = (
            (Lane(QUICK_AT_ONCE), QUICK_SECONDS),
            (Lane(SLOW_AT_ONCE), MAX_SECONDS),
        )

    def relax(self) -> None:
        """For a replica. Its driver has accepted each grammar, and a second timing must not overturn that."""
        quick, (slow_lane, _) = self._lanes
        self._lanes = quick, (slow_lane, RETRIAL_FACTOR * MAX_SECONDS)

    def prepare(self) -> None:
        """Starts a worker ahead of the first grammar, without waiting for it."""
        if not self._idle:
            self._idle.append(Worker())

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    def run(self, request: dict[str, Any], build: Callable[[], T]) -> T:
        """Returns `build()` if the grammar of `request` compiles within the limits."""
        for lane, seconds in self._lanes:
            with contextlib.ExitStack() as turn:
                turn.enter_context(lane.turn())
                if self._passes(request | {"seconds": seconds}):
                    built = _start_on_deep_stack(build)
                    release = turn.pop_all().close
                    break
        else:
            raise InputError(f"compiling it takes more than {seconds:g} s of CPU time. Simplify it.")
        built.add_done_callback(lambda _: release())  # the build keeps its turn, even if the caller leaves
        _wait_until(lambda: wait([built], POLL_SECONDS).done)
        return built.result()

    def _passes(self, request: dict[str, Any]) -> bool:
        """A pass is remembered, or a job might accept a grammar in its plan and refuse it when its turn comes."""
        digest = hashlib.sha256(json.dumps(request).encode()).digest()
        if digest in self._passed:
            return True
        with self._worker() as worker:
            has_passed = worker.compile(request)
        if has_passed and len(self._passed) < MAX_REMEMBERED:
            self._passed.add(digest)
        return has_passed

    @contextlib.contextmanager
    def _worker(self) -> Iterator[Worker]:
        worker = self._take_idle() or Worker()
        try:
            yield worker
        finally:
            if worker.is_idle:
                self._idle.append(worker)
            else:
                worker.close()

    def _take_idle(self) -> Worker | None:
        with contextlib.suppress(IndexError):
            while not (worker := self._idle.pop()).is_idle:
                worker.close()
            return worker
        return None


def require_caller() -> None:
    """Raises CancelledError if the task that `run_abandonable` serves on this thread has been cancelled."""
    left = _caller_left.get()
    if left is not None and left.is_set():
        raise CancelledError


def _wait_until(attempt: Callable[[], object]) -> None:
    """Each attempt blocks for a moment. Between them, the caller may leave."""
    require_caller()
    while not attempt():
        require_caller()


def _start_on_deep_stack(build: Callable[[], T]) -> Future[T]:
    """On a daemon thread, which never holds up the exit. Its stack has room for whatever has passed the trial."""
    outcome = Future[T]()

    def work() -> None:
        try:
            outcome.set_result(build())
        except BaseException as error:
            outcome.set_exception(error)

    with _stack_setting:
        usual = threading.stack_size(2 * STACK_BYTES)
        try:
            threading.Thread(target=work, name="grammar", daemon=True).start()
        finally:
            threading.stack_size(usual)
    return outcome


TRIALS = Trials()
atexit.register(TRIALS.close)
os.register_at_fork(after_in_child=TRIALS.reset)  # a forked child must not talk to its parent's workers
