"""A step as a CUDA graph."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from optimum_gen.devices.capturing import drop, undisturbed

_captured: "weakref.WeakSet[Graph]" = weakref.WeakSet()  # of every device in this process


class Graph:
    """`function`, captured on `stream` at the first call and replayed from then on.

    The graphs of one stream share their memory, since one step runs at a time and its result is used before the next.
    """

    def __init__(self, function: Callable[..., Any], stream: torch.cuda.Stream) -> None:
        self._function, self._stream = function, stream
        self._outputs: Any = None
        # The finalizer holds torch's graph too, so neither the collector nor another thread frees it directly.
        self._held: list[torch.cuda.CUDAGraph] = []
        weakref.finalize(self, drop, self._held)

    def __call__(self, *inputs: Tensor) -> Any:
        if self._held:
            self._held[0].replay()
            return self._outputs
        # A capture runs nothing, so this call does the step. It also compiles and sets up what a capture may not.
        results = self._function(*inputs)
        with undisturbed():
            self._capture(inputs)
        return results

    def free(self) -> None:
        """The next call captures again."""
        _captured.discard(self)
        self._outputs = None
        drop(self._held)

    def _capture(self, inputs: tuple[Tensor, ...]) -> None:
        pool = next((other._held[0].pool() for other in list(_captured) if other._stream is self._stream), None)
        graph = torch.cuda.CUDAGraph()
        # In the default mode, a CUDA call from any other thread of the program would end the capture.
        with torch.cuda.graph(graph, pool=pool, stream=self._stream, capture_error_mode="thread_local"):
            self._outputs = self._function(*inputs)
        self._held.append(graph)
        _captured.add(self)


def free_all_graphs() -> None:
    """NCCL waits forever to close a group while a graph that holds its calls is alive."""
    if graphs := list(_captured):
        torch.cuda.synchronize()  # one may still be running
    for graph in graphs:
        graph.free()
