"""Memory for a graph's intermediates. What a step no longer needs is given out again, so it stays in the cache."""

import contextlib
import math
import mmap
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

LINE, HUGE_PAGE = 64, 2 << 20


class Buffers:
    def __init__(self, allocate: Callable[[int], memoryview] | None = None) -> None:
        self._allocate = allocate or _aligned
        self._free: dict[int, list[memoryview]] = defaultdict(list)
        self._all: dict[int, memoryview] = {}  # by address

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if not size:
            return torch.empty(shape, dtype=dtype)
        free = self._free[size]
        memory = free.pop() if free else self._allocate(size)
        lease = memory[:]  # which lives as long as the tensor and its views
        weakref.finalize(lease, free.append, memory).atexit = False
        tensor = torch.frombuffer(lease, dtype=dtype)
        self._all[tensor.data_ptr()] = memory
        return tensor.view(shape)

    def holds(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage().data_ptr() in self._all


class Region:
    """Hands out a piece of memory from its start on, in whole cache lines."""

    def __init__(self, memory: memoryview) -> None:
        self._memory, self._used = memory, 0

    def take(self, size: int) -> memoryview:
        if self._used + size > len(self._memory):
            raise MemoryError(f"{size} bytes do not fit")
        start, self._used = self._used, self._used + -(-size // LINE) * LINE
        return self._memory[start : start + size]


def huge_pages(size: int) -> memoryview:
    """New memory, which is read much faster than that in pages of 4 KiB. It counts only once it is touched."""
    try:
        memory = mmap.mmap(-1, -(-size // HUGE_PAGE) * HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"{size} bytes: {error}") from error
    with contextlib.suppress(AttributeError, OSError):  # the system has no huge pages
        memory.madvise(mmap.MADV_HUGEPAGE, HUGE_PAGE, len(memory) - HUGE_PAGE)  # tiny models stay tiny
    return memoryview(memory)


def _aligned(size: int) -> memoryview:
    memory = memoryview(bytearray(size + 2 * LINE))
    start = -torch.frombuffer(memory, dtype=torch.uint8).data_ptr() % LINE
    return memory[start : start + size]
