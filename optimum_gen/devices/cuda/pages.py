"""Attention that reads a pool's pages where they lie, through torch's FlexAttention.

The pool is one long sequence of keys, whose blocks are the pages of each KV head. A task is the queries of one row and
KV head, with a list of the blocks that they read. With few rows, each row's pages are dealt out to several tasks, so
that the whole GPU has work, and their softmaxes are merged afterwards.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import flex_attention

from optimum_gen.devices.cuda.compiling import can_compile, compiled, varying

SMALLEST_TILE = 16  # of the GPU's matrix units, on every axis
KEY_TILE_BYTES, LONGEST_TILE = 2**15, 128  # of keys that a task holds at a time
ENOUGH_TASKS = 256  # to keep a large GPU's memory busy
ALL_QUERIES = 2**20  # as a block size, so that a task's queries share one list
SEGMENT_VALUES = 2**30  # of a buffer, in one call. The kernel's offsets have 32 bits
HIDDEN = -3e4  # a mask hides a key with less than this, in float16 too


def can_walk(page_size: int) -> bool:
    """It takes pages of whole tiles, torch 2.9 or later, and its compiler."""
    return page_size % SMALLEST_TILE == 0 and hasattr(flex_attention, "AuxRequest") and can_compile()


class Tasks(NamedTuple):
    """What each task reads, for tasks in the order [parts, R, KV heads]. Layers with the same mask share this."""

    first_row: int  # of the segment, in the flat buffers. Pages and blocks are counted from there
    counts: Tensor  # [tasks, 1, 1], of blocks
    blocks: Tensor  # [tasks, 1, 1, most blocks], as page * KV heads + head
    starts: Tensor  # [segment's pages + 1], the position of each page's first token in its texts
    mask_lines: Tensor  # [tasks, queries], each query's line of `mask`
    mask: Tensor  # [lines, S], additive


def plan_tasks(step: Any, heads: int, key_size: int) -> list[Tasks]:
    """The tasks for each segment of the pool. All but the largest pools are one segment."""
    pool_pages, kv_heads, page_size = step.grid
    most = max(SEGMENT_VALUES // (kv_heads * page_size * key_size), 1)
    segments = [range(start, min(start + most, pool_pages)) for start in range(0, pool_pages, most)]
    return [_plan_segment(step, heads, segment) for segment in segments]


def _plan_segment(step: Any, heads: int, segment: range) -> Tasks:
    """List the pages in which a row sees any key. That leaves out padding, and what lies behind a window."""
    (_, kv_heads, page_size), table = step.grid, step.page_table - segment.start
    (rows, mask_heads, width, _), pages, device = step.mask.shape, table.shape[1], table.device
    is_seen = step.mask.reshape(rows, -1, pages, page_size).amax((1, 3)) > HIDDEN
    is_read = is_seen & (table >= 0) & (table < len(segment))

    # A shared page has the same place in every text. Entries that are not read go to the spare last cell.
    starts, places = table.new_zeros(len(segment) + 1), torch.arange(0, pages * page_size, page_size, device=device)
    starts.scatter_(0, torch.where(is_read, table, len(segment)).flatten(), places.repeat(rows))

    parts = min(max(ENOUGH_TASKS // (rows * kv_heads), 1), pages)
    turns = max(-(-pages // parts), 2)  # an axis of 1 would need a compiled version of its own
    # Each row's pages move to the front of its list, in order. The list has a spare last cell too.
    cells = torch.where(is_read, is_read.cumsum(1) - 1, turns * parts)
    listed = table.new_zeros(rows, turns * parts + 1).scatter_(1, cells, table)[:, :-1]
    own_pages = listed.unflatten(1, (turns, parts)).permute(2, 0, 1)  # [parts, R, turns]
    blocks = own_pages[:, :, None] * kv_heads + torch.arange(kv_heads, device=device)[:, None]
    counts = (is_read.sum(1) + torch.arange(parts - 1, -1, -1, device=device)[:, None]) // parts
    counts = counts[:, :, None].expand(-1, -1, kv_heads)

    lines = torch.arange(rows * mask_heads * width, device=device).view(rows, mask_heads, width)
    lines = lines.expand(parts, rows, heads, width).reshape(parts * rows * kv_heads, -1)
    return Tasks(
        first_row=segment.start * kv_heads * page_size,
        counts=varying(_as_indices(counts.reshape(-1, 1, 1)), 0),
        blocks=varying(_as_indices(blocks.reshape(-1, 1, 1, turns)), 0, 3),
        starts=varying(_as_indices(starts), 0),
        mask_lines=varying(_as_indices(lines), 0, 1),
        # A spare line, so that a single row needs no compiled version of its own.
        mask=varying(F.pad(step.mask.flatten(0, 2), (0, 0, 0, 1)), 0, 1),
    )


def _as_indices(numbers: Tensor) -> Tensor:
    return numbers.to(torch.int32, memory_format=torch.contiguous_format)


def attend(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    segments: list[Tasks],
    grid: tuple[int, int, int],
    scale: float,
    sinks: Tensor | None,
    cap: float | None,
) -> Tensor:
    """`query` [R, H, T, D] over the flat buffers `keys` and `values`."""
    (rows, heads, width, _), (_, kv_heads, page_size), value_size = query.shape, grid, values.shape[-1]
    query, keys, values = _wide_enough(query), _wide_enough(keys), _wide_enough(values)
    grouped = query.reshape(1, rows * kv_heads, -1, query.shape[-1])
    parts = len(segments[0].counts) // (rows * kv_heads)
    grouped = grouped.expand(parts, -1, -1, -1).flatten(0, 1).contiguous()
    results = []
    for tasks in segments:
        own = slice(tasks.first_row, tasks.first_row + (len(tasks.starts) - 1) * kv_heads * page_size)
        inputs = varying(grouped, 0, 1), varying(keys[own], 0), varying(values[own], 0)
        results.append(compiled(_attend_tasks)(*inputs, tasks, kv_heads, page_size, scale, cap))
    mixed, log_totals = results[0] if len(results) == 1 else map(torch.cat, zip(*results, strict=True))
    parts *= len(segments)
    if parts > 1 or sinks is not None:
        queries = rows * heads * width
        sinks = None if sinks is None else varying(sinks[:, None].expand(rows, -1, width).reshape(-1, 1), 0)
        mixed, log_totals = mixed.view(parts, queries, -1), log_totals.view(parts, queries, 1)
        mixed = compiled(_merge)(varying(mixed, 0, 1), varying(log_totals, 0, 1), sinks)
    return mixed.view(rows, heads, width, -1)[..., :value_size]


def _wide_enough(heads: Tensor) -> Tensor:
    """Only toy models have heads narrow enough to be copied here."""
    missing = SMALLEST_TILE - heads.shape[-1]
    return F.pad(heads, (0, missing)) if missing > 0 else heads


def _attend_tasks(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    tasks: Tasks,
    kv_heads: int,
    page_size: int,
    scale: float,
    cap: float | None,
) -> tuple[Tensor, Tensor]:
    """Each task's result, and the log of its softmax's total. Uncompiled, FlexAttention would ignore the lists."""
    counts, blocks, starts, mask_lines, mask = tasks.counts, tasks.blocks, tasks.starts, tasks.mask_lines, tasks.mask

    def masked(score: Tensor, task: Tensor, _head: Tensor, query_index: Tensor, key_index: Tensor) -> Tensor:
        if cap is not None:
            score = torch.tanh(score / cap) * cap
        position = starts[key_index // (kv_heads * page_size)] + key_index % page_size
        return score + mask[mask_lines[task, query_index], position]

    lengths, block_size = (query.shape[1], keys.shape[0]), (ALL_QUERIES, page_size)
    for_training = (None,) * 6
    lists = flex_attention.BlockMask(lengths, counts, blocks, *for_training, block_size, flex_attention.noop_mask)
    mixed, extras = flex_attention.flex_attention(
        query[:, None],
        keys[None, None],
        values[None, None],
        score_mod=masked,
        block_mask=lists,
        scale=scale,
        return_aux=flex_attention.AuxRequest(lse=True),
        kernel_options=_tiles(keys.shape[1] * keys.element_size(), page_size),
    )
    assert extras.lse is not None
    return mixed, extras.lse


def _tiles(key_bytes: int, page_size: int) -> Any:
    """torch's own kernel for decoding shares the work out by the pool's length, so most of it would find none."""
    tile = SMALLEST_TILE
    while page_size % (2 * tile) == 0 and 2 * tile * key_bytes <= KEY_TILE_BYTES and tile < LONGEST_TILE:
        tile *= 2
    stages = 2 if tile * key_bytes <= KEY_TILE_BYTES else 1
    return {
        "FORCE_USE_FLEX_ATTENTION": True,
        "BLOCK_M": SMALLEST_TILE,
        "BLOCK_N": tile,
        "num_warps": 4,
        "num_stages": stages,
    }


def _merge(mixed: Tensor, log_totals: Tensor, sinks: Tensor | None) -> Tensor:
    """Weigh each part by its share of the whole softmax. A sink has a share, and no value."""
    log_total = log_totals.logsumexp(0)
    if sinks is not None:
        log_total = torch.logaddexp(log_total, sinks.float())
    return (mixed * (log_totals - log_total).exp()).sum(0).to(mixed.dtype)
