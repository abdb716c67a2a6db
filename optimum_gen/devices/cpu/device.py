"""The CPU. Its fast path is the tuned path: compiled kernels, and thin steps replayed from a graph."""

import logging
import platform
import resource
import sys
from typing import cast

import psutil
import torch
from torch import Tensor, nn

from optimum_gen.devices.base import Device, Function, Memory
from optimum_gen.devices.cpu import build, cpuinfo
from optimum_gen.devices.cpu.discarding import discard
from optimum_gen.devices.cpu.graph import CpuGraph
from optimum_gen.devices.cpu.late_graph import LateGraph, LateMemory
from optimum_gen.devices.cpu.native import NativeKernels
from optimum_gen.devices.cpu.tuning import pack_weights
from optimum_gen.devices.quantized import QuantizedWeight
from optimum_gen.options import Options
from optimum_gen.parallel.placement import read_placement

logger = logging.getLogger(__name__)


class CpuDevice(Device):
    name = "cpu"
    collective_backend = "gloo"
    read_interval = 1  # reading costs nothing here
    step_overhead = 6
    default_prefill_chunk = 256
    default_page_size = 32
    builds_per_shape = False
    discards = True

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._late_memory = LateMemory()
        if options.wants_graphs:
            try:
                self.kernels = NativeKernels(options, build.load_library())
            except build.BuildError as error:
                level = logging.WARNING if options.asks_for_graphs else logging.INFO
                logger.log(level, "%s Running eagerly, without the tuned CPU path.", error)
            else:
                self.dtype, self.walks_pages, self.hides_later_keys = torch.float32, True, True
                # A graph cannot replay collectives, and waiting for them outweighs what it saves.
                self.captures = read_placement().size == 1 and not torch.distributed.is_initialized()
        self.kernels.keeps_shapes_static = False

    @property
    def is_tuned(self) -> bool:
        return isinstance(self.kernels, NativeKernels)

    @property
    def cache_dtype(self) -> torch.dtype:
        return torch.bfloat16 if isinstance(self.kernels, NativeKernels) and self.kernels.rounds else self.dtype

    def quantized_linear(self, weight: QuantizedWeight, bias: Tensor | None) -> nn.Module:
        if isinstance(self.kernels, NativeKernels):
            return self.kernels.linear(weight, bias)
        return super().quantized_linear(weight, bias)

    def tune(self, model: nn.Module) -> None:
        if isinstance(self.kernels, NativeKernels):
            pack_weights(model, self.kernels)

    def should_capture(self, is_decode: bool, tokens: int = 0) -> bool:
        # Prompts have many shapes, and recording one costs more than a single run saves.
        return self.captures and is_decode

    def capture(self, function: Function) -> Function:
        assert isinstance(self.kernels, NativeKernels)
        return cast(Function, CpuGraph(function, self.kernels.launcher))

    def capture_if_repeated(self, function: Function) -> Function:
        if not self.captures or self.options.max_graphs is not None or self.options.limit_hpu_graphs:
            return function
        assert isinstance(self.kernels, NativeKernels)
        return cast(Function, LateGraph(function, self.kernels.launcher, self._late_memory))

    def discard(self, tensor: Tensor) -> None:
        discard(tensor)

    def memory(self) -> Memory:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        in_use = psutil.Process().memory_info().rss
        return Memory(in_use, max(peak, in_use), psutil.virtual_memory().total)

    def describe(self) -> dict[str, str]:
        mode = "tuned" if self.is_tuned else "eager"
        processor = cpuinfo.field("model name") or platform.machine()
        kernels = f", {self.kernels.instruction_set}" if isinstance(self.kernels, NativeKernels) else ""
        return {"device": f"{processor}, {torch.get_num_threads()} threads{kernels}", "mode": mode}
