"""Runs operations at once and, while a graph records, hands them to it."""

import ctypes
from collections.abc import Callable, Hashable, Sequence
from typing import Protocol

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from optimum_gen.devices.cpu.operations import Library, Operation


class Recorder(Protocol):
    derived: tuple[Tensor, Hashable, Tensor] | None  # a tensor, and what was last made of it and is still true

    def add(self, operation: Operation) -> None: ...

    def add_call(self, call: Callable[[], object]) -> None: ...

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor: ...


class Launcher:
    def __init__(self, library: ctypes.CDLL) -> None:
        self.library = Library(library)
        self.recorder: Recorder | None = None

    def empty(self, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
        """For the output of an operation."""
        return torch.empty(shape, dtype=dtype) if self.recorder is None else self.recorder.empty(shape, dtype)

    def run(self, *operations: Operation) -> None:
        self.library.bind(operations, [index > 0 for index in range(len(operations))])()
        if self.recorder is not None:
            for operation in operations:
                self.recorder.add(operation)

    def run_whole(self, call: Callable[[], object]) -> None:
        """Run Python whose work depends on tensor values. A graph replays `call` itself, not what it did."""
        recorder, self.recorder = self.recorder, None
        if recorder is None:
            call()
            return
        try:
            with _disable_current_modes():
                call()
        finally:
            self.recorder = recorder
        recorder.add_call(call)
