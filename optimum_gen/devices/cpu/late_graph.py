"""Graphs for prefill steps. A shape is recorded only once it has come back, and only if its graph stays small.

A small model spends a third of a prefill step in Python, which a replay saves.
"""

import weakref
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from optimum_gen.devices.cpu.buffers import Buffers, Region, huge_pages
from optimum_gen.devices.cpu.graph import HOST_READS, Call, CpuGraph, Recording, is_view, tensors_in
from optimum_gen.devices.cpu.launcher import Launcher
from optimum_gen.devices.cpu.operations import Operation

RECORDED_RUN = 2  # recording costs about what two replays save
SHARED_BYTES = 64 << 20  # for the kernels' intermediates, which all of these graphs keep in the same memory
OWN_BYTES, ALL_OWN_BYTES = 16 << 20, 64 << 20  # for the results of torch's operations: of one graph, and of all
OPERATION_BYTES = 512  # about what each kernel's entry takes, which bounds the number of graphs too


class LateMemory:
    """What the late graphs of one device share."""

    def __init__(self) -> None:
        self.recordings = weakref.WeakSet["_BoundedRecording"]()

    @cached_property
    def shared(self) -> memoryview:
        return huge_pages(SHARED_BYTES)

    @property
    def room(self) -> int:
        return min(OWN_BYTES, ALL_OWN_BYTES - sum(recording.own_bytes for recording in self.recordings))


class LateGraph:
    """Runs a step as Python until its RECORDED_RUN, and replays it from then on if that recording could be kept."""

    def __init__(self, function: Callable[..., Tensor], launcher: Launcher, memory: LateMemory) -> None:
        self._function, self._launcher, self._memory = function, launcher, memory
        self._runs = 0
        self.graph: CpuGraph | None = None

    def __call__(self, *inputs: Tensor) -> Tensor:
        if self.graph is not None:
            return self.graph(*inputs)
        self._runs += 1
        if self._runs != RECORDED_RUN:
            return self._function(*inputs)
        function, recording = self._function, _BoundedRecording(self._launcher, self._memory)
        # The result is copied out of the shared memory, where another graph would overwrite it.
        graph = CpuGraph(lambda *inputs: function(*inputs).clone(), self._launcher, lambda _: recording)
        result = graph(*inputs)
        if not recording.has_given_up:
            self.graph = graph
            self._memory.recordings.add(recording)
        return result


class _BoundedRecording(Recording):
    """Gives up on a step that is too large, or reads a tensor's values. The step itself runs on to its end."""

    def __init__(self, launcher: Launcher, memory: LateMemory) -> None:
        self._region, self._room = Region(memory.shared), memory.room
        super().__init__(launcher, Buffers(self._region.take))
        self.own_bytes, self.has_given_up = 0, False

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        if not self.has_given_up:
            try:
                return super().empty(shape, dtype)
            except MemoryError:
                self.has_given_up = True
        return torch.empty(shape, dtype=dtype)

    def add(self, operation: Operation) -> None:
        if self.has_given_up:
            self.derived = None  # nothing watches any longer whether it stays true
        else:
            super().add(operation)
            self.own_bytes += OPERATION_BYTES

    def add_call(self, call: Call, is_invariant: bool = False) -> None:
        if not self.has_given_up:
            super().add_call(call, is_invariant)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.has_given_up |= self.own_bytes > self._room or bool(HOST_READS.intersection(op.tags))
        if self.has_given_up:
            self.derived = None
            return op(*args, **(kwargs or {}))
        result = super().__torch_dispatch__(op, types, args, kwargs)
        if not op.is_view and not is_view(args, result):
            self.own_bytes += sum(each.nbytes for each in tensors_in(result) if not self.buffers.holds(each))
        return result
