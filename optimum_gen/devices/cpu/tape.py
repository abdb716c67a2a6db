"""The CPU's graphs: a step runs once as Python, and from then on as a flat list of kernel calls on fixed buffers.

Modules, views and allocations all vanish from a replay. Unlike inductor, this costs no compile time per shape.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from optimum_gen.devices.cpu.native import NativeKernels

aten = torch.ops.aten
Call = Callable[[], object]

ELEMENTWISE = {aten.add.Tensor: ("add", 2), aten.mul.Tensor: ("multiply", 2), aten.silu.default: ("silu", 1)}
ALLOCATIONS = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty)
HOST_READS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Tape:
    def __init__(self, function: Callable[..., Any], kernels: NativeKernels) -> None:
        self._function, self._kernels = function, kernels
        self._recording: _Recording | None = None
        self._outputs: Any = None

    def __call__(self, *inputs: Tensor) -> Any:
        if self._recording is None:
            recording = _Recording(self._kernels)
            self._kernels.recorder = recording.add
            try:
                with recording:
                    self._outputs = self._function(*inputs)
            finally:
                self._kernels.recorder = None
            self._recording = recording
        else:
            for call in self._recording.calls:
                call()
        return self._outputs


class _Recording(TorchDispatchMode):
    def __init__(self, kernels: NativeKernels) -> None:
        super().__init__()
        self.kernels = kernels
        self.calls: list[Call] = []
        self._buffers: list[object] = []

    def add(self, call: Call, buffers: object) -> None:
        self.calls.append(call)
        self._buffers.append(buffers)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if HOST_READS.intersection(op.tags):
            raise RuntimeError(f"{op} depends on tensor values, so a replay of it would be wrong")
        result = op(*args, **kwargs)
        if native := self._native_call(op, args, kwargs, result):
            native()  # so that the first run rounds exactly as replays do
            self.add(native, (args, result))
        elif op._schema.is_mutable:
            self.calls.append(partial(op, *args, **kwargs))
        elif op.overloadpacket not in ALLOCATIONS and not _is_view(args, result):
            self.calls.append(partial(_rerun, op, args, kwargs, result))
        return result

    def _native_call(self, op: Any, args: Any, kwargs: Any, result: Any) -> Call | None:
        if kwargs:
            return None
        if op in ELEMENTWISE:
            name, arity = ELEMENTWISE[op]
            if len(args) == arity and all(_is_dense(x) and x.shape == result.shape for x in (*args, result)):
                return self.kernels.bind(name, *args, result, result.numel())
        if op is aten.argmax.default and args[1:] == (-1,) and _is_dense(args[0]):
            return self.kernels.bind("argmax", args[0], result, result.numel(), args[0].shape[-1])
        if op is aten.index_copy_.default:
            target, dim, index, source = args
            if dim == 0 and target.dim() == 2 and _is_dense(target) and _is_dense(source) and index.is_contiguous():
                return self.kernels.bind("copy_rows", target, index, source, len(target), *source.shape)
        return None


def _is_dense(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.float32 and value.is_contiguous()


def _tensors(value: Any) -> list[Tensor]:
    return [item for item in (value if isinstance(value, list | tuple) else [value]) if isinstance(item, Tensor)]


def _is_view(args: Any, result: Any) -> bool:
    storages = {tensor.untyped_storage().data_ptr() for tensor in _tensors(args)}
    return all(tensor.untyped_storage().data_ptr() in storages for tensor in _tensors(result))


def _rerun(op: Any, args: Any, kwargs: Any, recorded: Any) -> None:
    result = op(*args, **kwargs)
    if isinstance(recorded, Tensor):
        recorded.copy_(result)
    else:
        for buffer, values in zip(_tensors(recorded), _tensors(result), strict=True):
            buffer.copy_(values)
