"""What a graph runs in place of torch's small operations, whose dispatch costs more than their arithmetic.

Each gives the very bits that torch gives, or None for arguments that it does not serve.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from optimum_gen.devices.cpu.launcher import Launcher
from optimum_gen.devices.cpu.operations import Operation, by_rows, is_dense

aten = torch.ops.aten

FEW_ITEMS = 2048  # one thread does these sooner than all could meet


def _pairwise(name: str, launcher: Launcher, first: Any, second: Any, *others: Any, **settings: Any) -> Tensor | None:
    if others or settings or not (is_dense(first) and is_dense(second) and first.dim() and first.shape == second.shape):
        return None
    output = launcher.empty(first.shape)
    launcher.run(by_rows(name, output, first, second, output, output=output))
    return output


def _highest(dtype: torch.dtype, launcher: Launcher, values: Tensor, *axis: Any, **settings: Any) -> Tensor | None:
    if settings or axis not in ((-1,), ([-1],)) or not (is_dense(values) and values.dim() and values.numel()):
        return None
    output = launcher.empty(values.shape[:-1], dtype)
    outputs = (None, output) if dtype == torch.long else (output, None)
    launcher.run(by_rows("highest", values, values, *outputs, output=output))
    return output


def _convert(launcher: Launcher, values: Tensor, **settings: Any) -> Tensor | None:
    if settings != {"dtype": torch.bfloat16} or not (is_dense(values) and values.dim()):
        return None
    output = launcher.empty(values.shape, torch.bfloat16)
    rows = 1 if values.numel() <= FEW_ITEMS else None
    launcher.run(by_rows("narrow_rows", output, values, output, output=output, rows=rows)._replace(work=0))
    return output


def _put_rows(launcher: Launcher, target: Tensor, axis: int, index: Tensor, source: Tensor) -> Tensor | None:
    fits = source.dtype == target.dtype and source.shape == (index.numel(), *target.shape[1:])
    if axis != 0 or not (fits and _are_rows(target, index) and source.is_contiguous()):
        return None
    is_few = source.numel() <= FEW_ITEMS
    arguments = (len(source), target.nbytes // len(target), source, target, index, len(target), is_few)
    launcher.run(Operation("put_rows", arguments, (target,), 1 if is_few else None, 0))
    return target


def _take_rows(launcher: Launcher, source: Tensor, axis: int, index: Tensor) -> Tensor | None:
    if axis != 0 or not (index.dim() and index.numel() and _are_rows(source, index)):
        return None
    output = launcher.empty((*index.shape, *source.shape[1:]), source.dtype)
    arguments = (index.numel(), source.nbytes // len(source), source, index, output, len(source))
    launcher.run(Operation("copy_rows", arguments, (output,), None if index.numel() > 1 else 1, output.numel()))
    return output


def _embed(launcher: Launcher, table: Tensor, tokens: Tensor, *_for_training: Any) -> Tensor | None:
    return _take_rows(launcher, table, 0, tokens)


def _are_rows(rows: Tensor, index: Tensor) -> bool:
    return (
        bool(rows.dim() and rows.numel())
        and rows.is_contiguous()
        and index.dtype == torch.long
        and index.is_contiguous()
    )


def _copy(launcher: Launcher, target: Tensor, source: Tensor, *_is_late: bool) -> Tensor | None:
    is_alike = (target.shape, target.dtype) == (source.shape, source.dtype) and target.dim() and target.numel()
    if not (is_alike and target.is_contiguous() and source.is_contiguous()):
        return None
    launcher.run(copying(target, source))
    return target


def copying(target: Tensor, source: Tensor) -> Operation:
    """Between contiguous tensors of one size."""
    rows = target.shape[:-1].numel()
    return Operation("copy_rows", (rows, target.nbytes // rows, source, None, target, 0), (target,), rows, 0)


REPLACEMENTS: dict[Any, Callable[..., Tensor | None]] = {
    aten.add.Tensor: partial(_pairwise, "add"),
    aten.mul.Tensor: partial(_pairwise, "multiply"),
    aten.argmax.default: partial(_highest, torch.long),
    aten.amax.default: partial(_highest, torch.float32),
    aten._to_copy.default: _convert,
    aten.copy_.default: _copy,
    aten.index_copy_.default: _put_rows,
    aten.index_select.default: _take_rows,
    aten.embedding.default: _embed,
}
