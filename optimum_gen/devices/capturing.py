"""Keeps a graph from being freed while another is captured, which breaks that capture on Gaudi and on CUDA alike."""

import gc
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_in_use = threading.Lock()  # held while a graph is captured, replayed or freed
_dropped: list[object] = []  # graphs that wait for the lock, to be freed


@contextmanager
def undisturbed() -> Iterator[None]:
    """For a call that may capture. The collector is off too, since the garbage may hold graphs that other code made."""
    try:
        with _in_use:
            collects = gc.isenabled()
            gc.disable()
            try:
                yield
            except BaseException as error:
                traceback.clear_frames(error.__traceback__)  # they hold the unfinished graph while the error lives
                raise
            finally:
                if collects:
                    gc.enable()
    finally:
        _free_dropped()


def drop(held: list[Any]) -> None:
    """Empty `held`, the only reference to a graph. The graph is freed now, or when the running capture ends."""
    if held:
        _dropped.append(held.pop())
    _free_dropped()


def _free_dropped() -> None:
    """Whoever holds the lock now does this after releasing it."""
    while _dropped and _in_use.acquire(blocking=False):
        try:
            _dropped.clear()
        finally:
            _in_use.release()
