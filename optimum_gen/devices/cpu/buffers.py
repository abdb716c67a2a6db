"""Memory for a graph's intermediates. What a step no longer needs is given out again, so it stays in the cache."""

import math
import weakref
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

LINE = 64


class Buffers:
    def __init__(self) -> None:
        self._free: dict[int, list[memoryview]] = defaultdict(list)
        self._all: dict[int, memoryview] = {}  # by address

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if not size:
            return torch.empty(shape, dtype=dtype)
        free = self._free[size]
        memory = free.pop() if free else _aligned(size)
        lease = memory[:]  # which lives as long as the tensor and its views
        weakref.finalize(lease, free.append, memory).atexit = False
        tensor = torch.frombuffer(lease, dtype=dtype)
        self._all[tensor.data_ptr()] = memory
        return tensor.view(shape)

    def holds(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage().data_ptr() in self._all


def _aligned(size: int) -> memoryview:
    memory = memoryview(bytearray(size + 2 * LINE))
    start = -torch.frombuffer(memory, dtype=torch.uint8).data_ptr() % LINE
    return memory[start : start + size]
