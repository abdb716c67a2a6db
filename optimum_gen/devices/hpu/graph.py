"""An HPU graph that is never freed during a capture.

The bridge has one capture flag, which freeing any graph clears without a word. Replays would then run part of a step.
"""

import gc
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from habana_frameworks.torch import hpu
from torch import Tensor

_in_use = threading.Lock()  # held while a graph is captured, replayed or freed
_dropped: list[object] = []  # graphs that wait for the lock, to be freed


class Graph:
    """`function`, captured at the first call. The tensor cache is off, or the graph would keep every layer's output.

    So only what `function` returns outlives it. State must exist before the capture and be written in place, where
    `copy_` needs the same shape and dtype on both sides.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, owner = function, weakref.proxy(self)

        def step(*inputs: Tensor) -> Any:  # the bridge wants a plain function, with a name
            return owner._function(*inputs)

        # The finalizer holds the bridge's graph too, so neither the collector nor another thread frees it directly.
        self._held = [hpu.wrap_in_hpu_graph_func(step, disable_tensor_cache=True)]
        weakref.finalize(self, _drop, self._held)

    def __call__(self, *inputs: Tensor) -> Any:
        with undisturbed():
            return self._held[0](*inputs)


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


def _drop(held: list[Any]) -> None:
    _dropped.append(held.pop())
    _free_dropped()


def _free_dropped() -> None:
    """Whoever holds the lock now does this after releasing it."""
    while _dropped and _in_use.acquire(blocking=False):
        try:
            _dropped.clear()
        finally:
            _in_use.release()
