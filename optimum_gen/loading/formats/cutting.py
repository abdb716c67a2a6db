"""One rank's rows and columns of a quantized weight, with no code rounded again."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from optimum_gen.devices.quantized import QuantizedWeight, pack_nibbles, unpack_nibbles
from optimum_gen.loading.formats.base import Scheme, StoredWeight
from optimum_gen.loading.formats.packing import count

ALIGNMENT = 16  # of the columns that a reader is asked for: a word of the narrowest fields
LEAST_GROUP = 16  # a cut that would leave smaller groups pads them instead
CODES_AT_ONCE = 2**20  # so that unpacking a large layer takes little memory


class _Columns(NamedTuple):
    """Where a rank's inputs go. Without `order` they stay as they are."""

    group: int
    stored_groups: Tensor  # of each group, the one whose scale it has
    order: Tensor | None = None
    is_padding: Tensor | None = None


def cut(stored: StoredWeight, rows: Sequence[range], columns: Sequence[range]) -> QuantizedWeight:
    """Ranks that share a block each keep its scale, for blocks that are made smaller until they fit the cut."""
    block_rows, layout = _fitting(stored.rows, rows), _lay_out(stored, columns)
    stored_rows = torch.cat([_indices(run[::block_rows]) for run in rows]) // stored.rows

    def own(blocks: Tensor) -> Tensor:
        return blocks.index_select(0, stored_rows).index_select(1, layout.stored_groups)

    zeros = stored.zeros if isinstance(stored.zeros, int) else own(stored.zeros)
    stride = max(CODES_AT_ONCE // stored.shape[1], 1)
    chunks = [run[start : start + stride] for run in rows for start in range(0, len(run), stride)]
    codes, done = None, 0
    for chunk in chunks:
        part = _read(stored, chunk, columns, layout)
        if codes is None:
            codes = torch.empty(sum(map(len, rows)), part.shape[1], dtype=part.dtype)
        codes[done : done + len(chunk)] = part
        done += len(chunk)
    assert codes is not None
    return QuantizedWeight(
        codes=codes,
        scales=own(stored.scales),
        group=layout.group,
        rows=block_rows,
        zeros=zeros,
        table=None if stored.table is None else stored.table.clone(),
        order=layout.order,
        row_scales=None if stored.row_scales is None else stored.row_scales[_all(rows)],
    )


@functools.lru_cache(maxsize=4096)
def held_bytes(
    scheme: Scheme, inputs: int, rows: tuple[range, ...], columns: tuple[range, ...], zero_bits: int = 8
) -> int:
    """The size of what `cut` gives. Where shuffled groups are cut it depends on the shuffle, and this is the usual."""
    stored_group, width = scheme.group or inputs, sum(map(len, columns))
    group, order = _plain_group(stored_group, scheme.bits, columns), 0
    if group is None or scheme.is_reordered:
        shuffle = torch.randperm(inputs, generator=torch.Generator().manual_seed(0))
        groups = (shuffle if scheme.is_reordered else torch.arange(inputs)) // stored_group
        layout = _sorted_by_group(groups[_all(columns)], stored_group, scheme.bits)
        group, width = layout.group, layout.group * len(layout.stored_groups)
        order = width * torch.long.itemsize
    outputs = sum(map(len, rows))
    blocks = count(outputs, _fitting(scheme.rows, rows)) * count(width, group)
    table = 16 * torch.float32.itemsize if scheme.has_table else 0
    zeros = blocks * zero_bits // 8 if scheme.has_zeros else 0
    row_scales = outputs * torch.float32.itemsize if scheme.has_row_scales else 0
    return outputs * width * scheme.bits // 8 + blocks * scheme.scale_size + row_scales + zeros + table + order


def _fitting(block: int, runs: Sequence[range]) -> int:
    """The largest divisor of `block` at which every run starts, and every run but the last ends."""
    if any(run.step > 1 for run in runs):
        return 1
    return math.gcd(block, *(run.start for run in runs), *(run.stop for run in runs[:-1]))


def _plain_group(group: int, bits: int, columns: Sequence[range]) -> int | None:
    """The group with which these columns can stay in their order, if there is one."""
    if bits == 4 and any(run.start % 2 or run.stop % 2 for run in columns):
        return None
    if len({edge // group for run in columns for edge in (run.start, run.stop - 1)}) == 1:
        return sum(map(len, columns))
    fitting = _fitting(group, columns)
    return fitting if fitting >= min(group, LEAST_GROUP) else None


def _lay_out(stored: StoredWeight, columns: Sequence[range]) -> _Columns:
    own, group = _all(columns), _plain_group(stored.group, stored.bits, columns)
    if stored.groups is None and group is not None:
        return _Columns(group, own[::group] // stored.group)
    groups = own // stored.group if stored.groups is None else stored.groups[own]
    return _sorted_by_group(groups, stored.group, stored.bits)


def _sorted_by_group(groups: Tensor, stored_group: int, bits: int) -> _Columns:
    """The inputs of each group side by side, filled up to the size of group that takes the least memory."""
    members = torch.bincount(groups)
    sizes = [stored_group + stored_group % 2]
    while sizes[-1] % 4 == 0 and sizes[-1] // 2 >= LEAST_GROUP:
        sizes.append(sizes[-1] // 2)
    size = min(sizes, key=lambda size: int((-(-members // size)).sum()) * (size * bits // 8 + 3))
    repeats = -(-members // size)
    padding = repeats * size - members
    inputs = groups.argsort(stable=True)
    places = torch.arange(len(groups)) + (padding.cumsum(0) - padding)[groups[inputs]]
    order = torch.full((int(repeats.sum()) * size,), -1).index_copy_(0, places, inputs)
    return _Columns(size, torch.arange(len(members)).repeat_interleave(repeats), order.clamp(min=0), order < 0)


def _read(stored: StoredWeight, rows: range, columns: Sequence[range], layout: _Columns) -> Tensor:
    start, stop = min(run.start for run in columns) // ALIGNMENT * ALIGNMENT, max(run.stop for run in columns)
    window = stored.codes(slice(rows.start, rows.stop, rows.step), slice(start, stop + stop % 2 * (stored.bits == 4)))
    if layout.order is None:
        each = 8 // stored.bits
        pieces = [window[:, (run.start - start) // each : (run.stop - start) // each] for run in columns]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim=1)
    assert layout.is_padding is not None
    codes = (unpack_nibbles(window) if stored.bits == 4 else window).view(torch.int8)
    codes = codes.index_select(1, _all(columns)[layout.order] - start)
    padded = layout.is_padding.nonzero()[:, 0]
    if isinstance(stored.zeros, Tensor):
        groups = layout.stored_groups[padded // layout.group]
        codes[:, padded] = stored.zeros[_indices(rows) // stored.rows][:, groups]
    else:
        codes[:, padded] = stored.zeros if stored.table is None else int(stored.table.abs().argmin())
    return pack_nibbles(codes) if stored.bits == 4 else codes.view(window.dtype)


def _indices(run: range) -> Tensor:
    return torch.arange(run.start, run.stop, run.step)


def _all(runs: Sequence[range]) -> Tensor:
    return torch.cat([_indices(run) for run in runs])
