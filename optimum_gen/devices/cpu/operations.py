"""Calls of the compiled kernels, and lists of them that one call into the library runs."""

import ctypes
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

Argument = Tensor | int | float | None
NUMBERS = (int, float)
PARALLEL_WORK = 1 << 17  # below this many multiplications, waking threads costs more than it saves


class Operation(NamedTuple):
    """`arguments` are the fields of the struct that library.cpp gives `name`."""

    name: str
    arguments: Sequence[Argument]
    writes: Sequence[Tensor] | None = None  # without it, any of the arguments
    rows: int | None = None  # if threads cut all that varies into so many equal rows, and each touches only its own
    work: int = PARALLEL_WORK


class Access(NamedTuple):
    start: int
    stop: int
    writes: bool
    rows: int | None

    def races_with(self, others: Sequence["Access"]) -> bool:
        start, stop, writes, rows = self
        for other in others:
            if stop <= other.start or other.stop <= start or not (writes or other.writes):
                continue
            if rows is None or rows != other.rows or (rows > 1 and self[:2] != other[:2]):
                return True
        return False


class Library:
    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        self._run = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64)(("run", library))
        self._entries: dict[str, tuple[int, int]] = {}

    def bind(self, operations: Sequence[Operation], waits: Sequence[bool]) -> Callable[[], None]:
        """The call holds addresses only: the caller keeps the tensors alive."""
        encoded = b"".join(map(self._encode, operations, waits))
        names, is_parallel = [each.name for each in operations], any(each.work >= PARALLEL_WORK for each in operations)

        def call() -> None:
            if failed := self._run(encoded, len(encoded), torch.get_num_threads() if is_parallel else 1):
                raise IndexError(f"{names[failed - 1]} was given an index outside its tensor")

        return call

    def _encode(self, operation: Operation, waits: bool) -> bytes:
        name, arguments = operation.name, operation.arguments
        if name not in self._entries:
            address = ctypes.cast(self._library[name], ctypes.c_void_p).value or 0
            self._entries[name] = address, ctypes.c_int64.in_dll(self._library, f"{name}_bytes").value
        (address, size), fields = self._entries[name], encode(arguments)
        if len(fields) != size:
            raise TypeError(f"{name} takes {size // 8} arguments, not {len(arguments)}")
        return struct.pack("qqq", address, 24 + size, waits) + fields


def encode(arguments: Sequence[Argument]) -> bytes:
    kinds = "".join(["d" if type(each) is float else "q" for each in arguments])
    return struct.pack(kinds, *addresses(arguments))


def addresses(arguments: Sequence[Argument]) -> list[int | float]:
    # Numbers are asked about first, since `isinstance` is slow to say that something is no tensor.
    return [each if isinstance(each, NUMBERS) else 0 if each is None else each.data_ptr() for each in arguments]


def accesses(operation: Operation, tensors: Sequence[Tensor]) -> Iterator[Access]:
    """`tensors` are those among its arguments."""
    written = set(map(id, tensors if operation.writes is None else operation.writes))
    for tensor in tensors:
        start, size = tensor.data_ptr(), tensor.nbytes
        if size and not tensor.is_contiguous():
            last = sum((count - 1) * stride for count, stride in zip(tensor.shape, tensor.stride(), strict=True))
            size = (last + 1) * tensor.element_size()
        if size:
            yield Access(start, start + size, id(tensor) in written, operation.rows)


def dense(tensor: Tensor) -> Tensor:
    return tensor if is_dense(tensor) else tensor.float().contiguous()


def is_dense(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.float32 and value.is_contiguous()


def by_rows(name: str, like: Tensor, *arguments: Argument, output: Tensor, rows: int | None = None) -> Operation:
    """An operation of rows.h. Its rows are `like`'s last axis, unless `rows` counts them."""
    count = like.numel()
    rows = max(count // max(like.shape[-1], 1) if rows is None else rows, 1)
    return Operation(name, (rows, count // rows, *arguments), (output,), rows, 2 * count)
