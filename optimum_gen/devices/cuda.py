"""NVIDIA GPUs. They run the step under CUDA graphs, the nearest relative of HPU graphs."""

import weakref
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from optimum_gen.devices.base import Device, Function, Memory
from optimum_gen.errors import InputError
from optimum_gen.options import Options


class CudaDevice(Device):
    name = "cuda"
    collective_backend = "nccl"

    @classmethod
    def require_hardware(cls) -> None:
        if not torch.cuda.is_available():
            raise InputError("Device cuda was asked for, but torch finds no GPU. Use --device cpu.")

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.captures = options.wants_graphs
        self._graphs = weakref.WeakSet[torch.cuda.CUDAGraph]()

    def capture(self, function: Function) -> Function:
        return cast(Function, _Graph(function, self._graphs))

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def memory(self) -> Memory:
        return Memory(torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated(), torch.cuda.mem_get_info()[1])

    def describe(self) -> dict[str, str]:
        mode = "CUDA graphs" if self.captures else "eager"
        return {"device": torch.cuda.get_device_name(), "CUDA": str(torch.version.cuda), "mode": mode}

    def profiler_activities(self) -> list[torch.profiler.ProfilerActivity]:
        return [*super().profiler_activities(), torch.profiler.ProfilerActivity.CUDA]


class _Graph:
    def __init__(self, function: Callable[..., Any], others: weakref.WeakSet[torch.cuda.CUDAGraph]) -> None:
        self.function, self._others = function, others
        self.graph: torch.cuda.CUDAGraph | None = None
        self.outputs: Any = None

    def __call__(self, *inputs: Tensor) -> Any:
        if self.graph is not None:
            self.graph.replay()
            return self.outputs
        # A CUDA capture runs nothing, so the plain call both does this step and sets up cuBLAS for the capture.
        results = self.function(*inputs)
        graph = torch.cuda.CUDAGraph()
        # One step runs at a time, and its result is used before the next, so all can share their memory.
        with torch.cuda.graph(graph, pool=next((other.pool() for other in self._others), None)):
            self.outputs = self.function(*inputs)
        self.graph = graph
        self._others.add(graph)
        return results
