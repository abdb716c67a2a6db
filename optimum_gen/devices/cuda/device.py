"""A GPU. Its fast path runs each step as a CUDA graph, on the kernels of this package."""

import weakref
from functools import cached_property
from typing import cast

import torch
from torch import Tensor, nn

from optimum_gen.devices.base import Device, Function, Memory
from optimum_gen.devices.cuda.graph import Graph, free_all_graphs
from optimum_gen.devices.cuda.int4 import Int4Linear, fits_kernel
from optimum_gen.devices.cuda.kernels import CudaKernels
from optimum_gen.devices.cuda.linear import PlainLinear, QuantizedLinear, join_projections
from optimum_gen.devices.cuda.pages import can_walk
from optimum_gen.devices.quantized import QuantizedWeight
from optimum_gen.errors import InputError
from optimum_gen.options import Options
from optimum_gen.parallel.group import BEFORE_CLOSE

# Over walked pages, prompts come in many shapes. Only the short ones, whose time goes to Python, get a graph.
LONGEST_CAPTURED, MOST_GRAPHS = 1024, 256


class CudaDevice(Device):
    """What needs the GPU waits for its first use, since a rank chooses its GPU only when it joins the others."""

    name = "cuda"
    collective_backend = "nccl"

    @classmethod
    def require_hardware(cls) -> None:
        if not torch.cuda.is_available():
            raise InputError("Device cuda was asked for, but torch finds no GPU. Use --device cpu.")

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.captures = options.wants_graphs
        if options.wants_graphs:
            self.kernels = CudaKernels(options)
        self._graphs = weakref.WeakSet[Graph]()
        BEFORE_CLOSE[self.collective_backend] = free_all_graphs

    @cached_property
    def walks_pages(self) -> bool:  # type: ignore[override]
        return isinstance(self.kernels, CudaKernels) and can_walk(self.options.page_size or self.default_page_size)

    @cached_property
    def builds_per_shape(self) -> bool:  # type: ignore[override]
        """Walked pages leave few decode shapes, and a capture takes only as long as a few steps."""
        return not self.walks_pages

    @cached_property
    def _capture_stream(self) -> torch.cuda.Stream:
        """Its own, since freeing a graph frees the cuBLAS workspace of the stream that it was captured on."""
        return torch.cuda.Stream()

    def quantized_linear(self, weight: QuantizedWeight, bias: Tensor | None) -> nn.Module:
        if isinstance(self.kernels, CudaKernels):
            return QuantizedLinear(weight, bias, self.torch_device)
        return super().quantized_linear(weight, bias)

    def tune(self, model: nn.Module) -> None:
        if not isinstance(self.kernels, CudaKernels):
            return
        for module in model.modules():
            join_projections(module)
            if hasattr(module, "experts_range"):
                self.kernels.stack_experts(module, self.dtype)
        # By path, so that each replaced layer is freed at once. Experts keep the form that their stacks are in.
        for path in [path for path, _ in model.named_modules() if ".experts." not in path]:
            layer = model.get_submodule(path)
            if type(layer) is nn.Linear:
                layer.__class__ = PlainLinear
            elif isinstance(layer, QuantizedLinear) and fits_kernel(layer.quantized(), self.dtype):
                model.set_submodule(path, Int4Linear(layer.quantized(), layer.bias))

    def should_capture(self, is_decode: bool, tokens: int = 0) -> bool:
        has_few_shapes = is_decode or self.options.page_size is None or self.builds_per_shape
        has_room = tokens <= LONGEST_CAPTURED and len(self._graphs) < MOST_GRAPHS
        return (has_few_shapes or has_room) and super().should_capture(is_decode, tokens)

    def capture(self, function: Function) -> Function:
        graph = Graph(function, self._capture_stream)
        self._graphs.add(graph)
        return cast(Function, graph)

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def trim_memory(self) -> None:
        torch.cuda.empty_cache()

    def memory(self) -> Memory:
        """The total leaves out what other processes hold."""
        free, _ = torch.cuda.mem_get_info()
        total = free + torch.cuda.memory_reserved()
        return Memory(torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated(), total)

    def describe(self) -> dict[str, str]:
        mode = "CUDA graphs" if self.captures else "eager"
        return {"device": torch.cuda.get_device_name(), "CUDA": str(torch.version.cuda), "mode": mode}

    def profiler_activities(self) -> list[torch.profiler.ProfilerActivity]:
        return [*super().profiler_activities(), torch.profiler.ProfilerActivity.CUDA]
