"""Finds and ends every process below this one."""

import contextlib
import ctypes
import os
import signal
import sys
import tempfile
from collections.abc import Iterator

import psutil

_PR_SET_CHILD_SUBREAPER = 36
STOP_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT)


def is_running(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@contextlib.contextmanager
def guarded_folder() -> Iterator[str]:
    """Runs the block in a child. Whichever of the two lives longer ends all descendants and removes the folder."""
    adopt_orphans()
    with tempfile.TemporaryDirectory(prefix="optimum-gen-", ignore_cleanup_errors=True) as path:
        try:
            if not (child := os.fork()):
                adopt_orphans()
                yield path
                return
            for number in STOP_SIGNALS:
                signal.signal(number, lambda number, _: os.kill(child, number))
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        finally:
            for number in STOP_SIGNALS:
                signal.signal(number, signal.SIG_IGN)
            kill_descendants()
    os._exit(status if status >= 0 else 128 - status)


def adopt_orphans() -> None:
    """A process whose parent dies then stays among our descendants, where `kill_descendants` finds it."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def kill_descendants() -> None:
    for _ in range(3):  # One of them may fork while we go through the list.
        descendants = psutil.Process().children(recursive=True)
        for process in descendants:
            with contextlib.suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(descendants, timeout=0.5)
