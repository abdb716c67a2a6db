"""The CPU's graphs: a step runs once as Python, and from then on as a few lists of kernels on fixed buffers.

Modules, views and allocations all vanish from a replay. Unlike inductor, this costs no compile time per shape.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from optimum_gen.devices.cpu.buffers import Buffers
from optimum_gen.devices.cpu.elements import elementwise
from optimum_gen.devices.cpu.invariance import is_batch_invariant
from optimum_gen.devices.cpu.launcher import Launcher
from optimum_gen.devices.cpu.operations import NUMBERS, Access, Operation, accesses, addresses
from optimum_gen.devices.cpu.replacements import REPLACEMENTS, copying

aten = torch.ops.aten
Call = Callable[[], object]

ALLOCATIONS = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty)
CONSTANTS = (aten.arange, aten.scalar_tensor, aten.full, aten.zeros, aten.ones)
PLAIN_VIEWS = {aten.view.default, aten.transpose.int, aten.slice.Tensor, aten.unsqueeze.default}  # the commonest
HOST_READS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class CpuGraph:
    def __init__(
        self, function: Callable[..., Any], launcher: Launcher, start: Callable[[Launcher], "Recording"] | None = None
    ) -> None:
        self._function, self._launcher, self._start = function, launcher, start or Recording
        self._recording: Recording | None = None
        self._outputs: Any = None

    @property
    def is_batch_invariant(self) -> bool:
        """Whether all that it has left to torch gives a row the same bits in a step of any shape."""
        return self._recording is not None and self._recording.is_batch_invariant

    def __call__(self, *inputs: Tensor) -> Any:
        if self._recording is None:
            recording = self._launcher.recorder = self._start(self._launcher)
            try:
                with recording:
                    self._outputs = self._function(*inputs)
            finally:
                self._launcher.recorder = None
            recording.end_list()
            self._recording = recording
        else:
            for call in self._recording.calls:
                call()
        return self._outputs


class Recording(TorchDispatchMode):
    def __init__(self, launcher: Launcher, buffers: Buffers | None = None) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.is_batch_invariant = True
        self.derived: tuple[Tensor, Hashable, Tensor] | None = None
        self._launcher, self.buffers = launcher, buffers or Buffers()
        self._kept: list[Tensor] = []
        self._operations: list[Operation] = []  # since the last call of Python
        self._waits: list[bool] = []
        self._unfinished: list[Access] = []  # since the threads last waited for each other

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return self.buffers.empty(shape, dtype)

    def add(self, operation: Operation) -> None:
        tensors = [each for each in operation.arguments if not (each is None or isinstance(each, NUMBERS))]
        touched = list(accesses(operation, tensors))
        waits = any(new.races_with(self._unfinished) for new in touched)
        self._unfinished = touched if waits else self._unfinished + touched
        self._kept += [each for each in tensors if not self.buffers.holds(each)]
        self._operations.append(operation._replace(arguments=addresses(operation.arguments), writes=None))
        self._waits.append(waits)
        if self.derived and _share_memory(self.derived[0], operation.writes or tensors):
            self.derived = None

    def add_call(self, call: Call, is_invariant: bool = False) -> None:
        self.is_batch_invariant &= is_invariant
        self.end_list()
        self.calls.append(call)

    def end_list(self) -> None:
        if self._operations:
            self.calls.append(self._launcher.library.bind(self._operations, self._waits))
        self._operations, self._waits, self._unfinished, self.derived = [], [], [], None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op in PLAIN_VIEWS:
            return op(*args, **kwargs)
        if HOST_READS.intersection(op.tags):
            raise RuntimeError(f"{op} depends on tensor values, so a replay of it would be wrong")
        if op in REPLACEMENTS and (result := REPLACEMENTS[op](self._launcher, *args, **kwargs)) is not None:
            return result
        result = op(*args, **kwargs)
        if op._schema.is_mutable:
            self.add_call(partial(op, *args, **kwargs), is_batch_invariant(op, args, result))
        elif op.overloadpacket in CONSTANTS and result.numel():
            self.add(copying(result, result.clone()))  # since the step may go on to change it
        elif operation := elementwise(op, args, kwargs, result):
            self.add(operation)
        elif op.overloadpacket not in ALLOCATIONS and not is_view(args, result):
            self.add_call(partial(_rerun, op, args, kwargs, result), is_batch_invariant(op, args, result))
        return result


def tensors_in(value: Any) -> list[Tensor]:
    return [item for item in (value if isinstance(value, list | tuple) else [value]) if isinstance(item, Tensor)]


def _share_memory(tensor: Tensor, others: Sequence[Tensor]) -> bool:
    return any(tensor.untyped_storage().data_ptr() == other.untyped_storage().data_ptr() for other in others)


def is_view(args: Any, result: Any) -> bool:
    return all(_share_memory(tensor, tensors_in(args)) for tensor in tensors_in(result))


def _rerun(op: Any, args: Any, kwargs: Any, recorded: Any) -> None:
    result = op(*args, **kwargs)
    if isinstance(recorded, Tensor):
        recorded.copy_(result)
    else:
        for buffer, values in zip(tensors_in(recorded), tensors_in(result), strict=True):
            buffer.copy_(values)
