"""Lays weights out as kernels/matrix.h reads them, a piece at a time, so that none is ever held twice."""

from collections.abc import Iterator
from dataclasses import replace
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from optimum_gen.devices.cpu.buffers import LINE, huge_pages
from optimum_gen.devices.cpu.launcher import Launcher
from optimum_gen.devices.cpu.operations import Operation
from optimum_gen.devices.quantized import QuantizedWeight, pack_nibbles, unpack_nibbles

PANEL, BLOCK, RUN = 32, 32, 8  # as in kernels/
PIECE = 1 << 20  # weights packed at a time
ARENA = 64 << 20

Codec = IntEnum("Codec", "FLOAT32 BFLOAT16 INT8 FLOAT8 INT4 TABLE4", start=0)
Form = IntEnum("Form", "FLOATS HALVES BLOCKS", start=0)
STEPS = {Form.FLOATS: 8, Form.HALVES: 16, Form.BLOCKS: BLOCK}  # inputs, to which a row or a group is padded


class Matrix(NamedTuple):
    """The fields of the struct of this name."""

    panels: Tensor
    bias: Tensor | None
    table: Tensor | None
    order: Tensor | None
    codec: int
    form: int
    outputs: int
    columns: int
    group: int
    padded_group: int
    padded_columns: int
    panel_bytes: int
    has_wide_scales: bool = False
    has_zeros: bool = False
    zero: int = 0
    starts: Tensor | None = None


class Packer:
    """Weights lie one behind another in huge pages."""

    def __init__(self, launcher: Launcher, rounds_to_bfloat16: bool, rounds_to_int8: bool) -> None:
        self.rounds_to_bfloat16, self.rounds_to_int8 = rounds_to_bfloat16, rounds_to_int8
        self._launcher, self._arena, self._used = launcher, memoryview(b""), 0
        # One for all, since the heap could not give back a new one behind each matrix's `starts`.
        self._piece = torch.empty(PIECE, dtype=torch.bfloat16)

    def plain(self, weight: Tensor, bias: Tensor | None) -> Matrix:
        outputs, columns = weight.shape
        is_half = weight.dtype == torch.bfloat16
        if is_half and self.rounds_to_bfloat16 and weight.numel() and not columns % STEPS[Form.HALVES]:
            return self._compact(weight, bias)
        form = Form.HALVES if is_half and self.rounds_to_bfloat16 else Form.FLOATS
        dtype, padded = torch.bfloat16 if is_half else torch.float32, _round_up(columns, STEPS[form])
        panels = self._allocate(outputs, padded * dtype.itemsize)
        for target, rows in _pieces(panels, columns):
            _interleave(target, _padded(weight[rows].to(dtype), padded).contiguous().view(torch.int32))
        sizes = (outputs, columns, columns, padded, padded, panels.shape[1])
        return Matrix(panels.view(dtype), bias, None, None, Codec.BFLOAT16 if is_half else Codec.FLOAT32, form, *sizes)

    def quantized(self, weight: QuantizedWeight, bias: Tensor | None) -> Matrix:
        codec, weight = _checked_codec(weight), _with_one_scale(weight)
        (outputs, columns), groups = weight.shape, weight.scales.shape[1]
        group, form = min(weight.group, columns), self._form(weight, codec)
        padded_group, padded_last = (_round_up(size, STEPS[form]) for size in (group, columns - (groups - 1) * group))
        padded, scales, zeros = (groups - 1) * padded_group + padded_last, weight.scales, weight.zeros
        if isinstance(zeros, Tensor) and zeros.min() == zeros.max():
            zeros = int(zeros.min())
        is_wide = scales.dtype != torch.bfloat16 and not torch.equal(scales.bfloat16().to(scales.dtype), scales)
        headers = [(scales, torch.float32 if is_wide else torch.bfloat16)]
        if isinstance(zeros, Tensor):
            headers.append((zeros, torch.int8))
        panels = self._allocate(outputs, padded * weight.bits // 8 + groups * sum(kind.itemsize for _, kind in headers))
        for target, rows in _pieces(panels, columns):
            codes = _regrouped(weight.codes[rows].view(torch.uint8), weight.bits, group, padded_group, groups)
            blocks = torch.arange(rows.start, rows.stop).clamp(max=outputs - 1) // weight.rows
            parts = [values[blocks].to(dtype) for values, dtype in headers]
            if codec == Codec.FLOAT8:  # the kernel reads the code of NaN as a number
                parts[0][: len(codes)][(codes & 127).amax(1) == 127] = torch.nan
            _fill_groups(target, codes, parts)
        table = None if weight.table is None else weight.table.float().contiguous()
        order = None if weight.order is None else weight.order.long().contiguous()
        sizes = (outputs, columns, group, padded_group, padded, panels.shape[1])
        has_zeros, zero = (False, zeros) if isinstance(zeros, int) else (True, 0)
        return Matrix(panels, bias, table, order, codec, form, *sizes, is_wide, has_zeros, zero)

    def _compact(self, weight: Tensor, bias: Tensor | None) -> Matrix:
        """As kernels/compact.h describes. It takes room for the worst case, and gives back what it has not touched."""
        (outputs, columns), runs = weight.shape, weight.shape[1] // RUN
        room = self._allocate(outputs, 2 * columns + _round_up(4 + -(-runs // 8), LINE) // PANEL)
        starts = torch.zeros(len(room) + 1, dtype=torch.long)
        for piece, rows in _pieces(room, columns):
            plain = self._piece.resize_(len(piece), PANEL * columns)
            _interleave(plain, weight[rows].contiguous().view(torch.int32))
            arguments = (plain, room, starts[rows.start // PANEL :], len(piece), runs, room.numel())
            self._launcher.run(Operation("compact", arguments, work=0))
        self._used -= room.numel() - (size := int(starts[-1]))
        panels = room.view(-1)[:size].view(torch.bfloat16)
        sizes = (outputs, columns, columns, columns, columns, 2 * PANEL * columns)
        return Matrix(panels, bias, None, None, Codec.BFLOAT16, Form.HALVES, *sizes, starts=starts)

    def _form(self, weight: QuantizedWeight, codec: Codec) -> Form:
        """The fastest that this run and this processor allow, unless it would pad every group."""
        zeros = torch.as_tensor(weight.zeros)
        if codec == Codec.INT8:
            form, is_possible = Form.BLOCKS, self.rounds_to_int8
        elif codec == Codec.INT4:  # the kernel takes the zeros out of the codes, which must stay unsigned bytes
            form, is_possible = Form.BLOCKS, self.rounds_to_int8 and 0 <= int(zeros.min()) <= int(zeros.max()) <= 16
        else:
            form, is_possible = Form.HALVES, self.rounds_to_bfloat16 and not zeros.any()
        return (
            form
            if is_possible and (weight.group >= weight.shape[1] or weight.group % STEPS[form] == 0)
            else Form.FLOATS
        )

    def _allocate(self, outputs: int, bytes_per_output: int) -> Tensor:
        shape = (-(-outputs // PANEL), PANEL * bytes_per_output)
        size = shape[0] * shape[1]
        if not size:
            return torch.empty(shape, dtype=torch.uint8)
        if self._used + size > len(self._arena):
            self._arena, self._used = huge_pages(max(size, ARENA)), 0
        start, self._used = self._used, self._used + _round_up(size, LINE)
        return torch.frombuffer(self._arena[start : start + size], dtype=torch.uint8).view(shape)


def _checked_codec(weight: QuantizedWeight) -> Codec:
    codecs = {torch.int8: Codec.INT8, torch.float8_e4m3fn: Codec.FLOAT8, torch.uint8: Codec.INT4}
    (outputs, columns), table, order = weight.shape, weight.table, weight.order
    blocks = (-(-outputs // weight.rows), -(-columns // weight.group))
    if (
        weight.codes.dtype not in codecs
        or any(isinstance(each, Tensor) and each.shape != blocks for each in (weight.scales, weight.zeros))
        or (isinstance(weight.zeros, Tensor) and weight.zeros.dtype != torch.int8)
        or (table is not None and (weight.bits != 4 or table.shape != (16,)))
        or (order is not None and (order.shape != (columns,) or order.min() < 0))
    ):
        raise ValueError(f"the parts of a quantized weight of {outputs} by {columns} do not fit each other")
    return codecs[weight.codes.dtype] if table is None else Codec.TABLE4


def _with_one_scale(weight: QuantizedWeight) -> QuantizedWeight:
    """The kernels take one scale a block. A second that all rows share goes into the table, to save memory."""
    second = weight.row_scales
    is_shared = second is not None and len(second.unique()) == 1 and not torch.as_tensor(weight.zeros).any()
    if weight.table is not None and second is not None and is_shared:
        weight = replace(weight, table=weight.table * second[0], row_scales=None)
    return replace(weight, scales=weight.scale_values(), row_scales=None)


def _pieces(panels: Tensor, columns: int) -> Iterator[tuple[Tensor, slice]]:
    count = max(PIECE // max(columns, 1) // PANEL, 1)
    for first in range(0, len(panels) if panels.numel() else 0, count):
        target = panels[first : first + count]
        yield target, slice(first * PANEL, (first + len(target)) * PANEL)


def _interleave(target: Tensor, words: Tensor) -> None:
    """`words` is [outputs, count], and `target` the bytes of [panels, count, PANEL]."""
    words = _whole_panels(words)
    target.view(torch.int32).view(len(words), -1, PANEL).copy_(words.mT)


def _regrouped(codes: Tensor, bits: int, group: int, padded_group: int, groups: int) -> Tensor:
    """Bytes of [outputs, groups * padded_group] codes."""
    if group == padded_group or groups == 1:
        return _padded(codes, groups * padded_group * bits // 8).contiguous()
    single = _padded(unpack_nibbles(codes) if bits == 4 else codes, groups * group)
    single = _padded(single.reshape(len(codes), groups, group), padded_group).flatten(1)
    return pack_nibbles(single) if bits == 4 else single


def _fill_groups(target: Tensor, codes: Tensor, headers: list[Tensor]) -> None:
    """Each header is [whole panels of outputs, groups]. The last group is cut to what `target` holds."""
    count, groups = len(target), headers[0].shape[1]
    parts = [each.view(count, PANEL, groups).mT for each in headers]
    parts.append(_whole_panels(codes.view(torch.int32)).mT)
    in_bytes = [part.flatten().view(torch.uint8).view(count, groups, -1) for part in parts]
    target.copy_(torch.cat(in_bytes, dim=-1).flatten(1)[:, : target.shape[1]])


def _whole_panels(words: Tensor) -> Tensor:
    spare = -len(words) % PANEL
    return (F.pad(words, (0, 0, 0, spare)) if spare else words).view(-1, PANEL, words.shape[1])


def _padded(values: Tensor, size: int) -> Tensor:
    return values if values.shape[-1] == size else F.pad(values, (0, size - values.shape[-1]))


def _round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit
