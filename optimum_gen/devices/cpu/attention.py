"""The Python side of kernels/attention.h."""

from typing import NamedTuple

import torch
from torch import Tensor

from optimum_gen.devices.cpu.launcher import Launcher
from optimum_gen.devices.cpu.operations import Argument, Operation, dense
from optimum_gen.devices.cpu.packing import PANEL

SPAN = 128  # as in span.h
FEWEST_TASK_QUERIES, MOST_TASK_QUERIES = 96, 384  # that share the work of laying a span out
TASKS_PER_THREAD = 3  # with fewer, tasks are made smaller, and then the threads share each query's spans


class Pool(NamedTuple):
    """`keys` and `values` are [pages, KV heads, page size, features]. Without a table, row r has page r."""

    keys: Tensor
    values: Tensor
    table: Tensor | None = None  # [rows, pages]
    positions: Tensor | None = None  # [rows, width]


def attend(
    launcher: Launcher,
    query: Tensor,
    pool: Pool,
    mask: Tensor | None,
    scale: float,
    sinks: Tensor | None,
    cap: float | None,
    rounds: bool,
) -> Tensor:
    """As `Kernels.attention`. If it `rounds`, queries and weights meet a bfloat16 cache in bfloat16."""
    keys, values = pool.keys, pool.values
    if keys.dtype != values.dtype or keys.dtype != torch.bfloat16:
        keys, values = keys.float(), values.float()
    keys, values = (side if side.stride(3) == 1 else side.contiguous() for side in (keys, values))
    table, positions = (None if each is None else each.long().contiguous() for each in (pool.table, pool.positions))
    (rows, heads, width, key_size), (pages, kv_heads, page_size, size) = query.shape, values.shape
    prefix, mask_heads = page_size * (1 if table is None else table.shape[1]), 1 if mask is None else mask.shape[1]
    if (
        keys.shape != (pages, kv_heads, page_size, key_size)
        or heads % kv_heads
        or rows != (pages if table is None else len(table))
        or mask_heads not in (1, heads)
        or (positions is not None and positions.shape != (rows, width))
        or (sinks is not None and sinks.numel() != heads)
    ):
        raise ValueError(f"queries of {list(query.shape)} do not fit a cache of {list(keys.shape)}")
    mask = None if mask is None else dense(mask.expand(rows, mask_heads, width, prefix))
    if scale <= 0:  # the kernel finds the best score and hides keys before it scales, so the sign goes to the queries
        query, scale = (-query, -scale) if scale else (query * 0, 1.0)

    wanted_tasks = TASKS_PER_THREAD * torch.get_num_threads()
    task_queries = min(max(rows * heads * width // wanted_tasks, FEWEST_TASK_QUERIES), MOST_TASK_QUERIES)
    blocks = -(-width // max(task_queries // (heads // kv_heads), 1))
    task_tokens = -(-width // blocks)
    spans, stride = -(-prefix // SPAN), -(-size // PANEL) * PANEL + 16
    is_cut = rows * kv_heads * blocks < wanted_tasks and spans > 1 and width * heads <= 2 * FEWEST_TASK_QUERIES
    kept = launcher.empty((rows, width, heads, spans, stride)) if is_cut else None
    output = launcher.empty((rows, width, heads, size))
    arguments = (
        *(None if sinks is None else dense(sinks), output, kept, heads, size, spans, stride),
        *(dense(query.transpose(1, 2)), mask, table, positions, *_strided(keys), *_strided(values)),
        *(pages, page_size, kv_heads, rows, width, mask_heads, prefix, key_size, keys.dtype == torch.bfloat16, rounds),
        *(task_tokens, float(scale), float(cap or 0)),
    )
    work = query.numel() * min(prefix, 4 * SPAN)  # most of a page table may be padding
    if kept is None:
        launcher.run(Operation("attend", arguments, (output,), None, work))
    else:
        joining = Operation("join_parts", arguments, (output,), rows * width, 0)
        launcher.run(Operation("attend", arguments, (kept,), None, work), joining)
    return output.transpose(1, 2)


def _strided(side: Tensor) -> tuple[Argument, ...]:
    return side, *(stride * side.element_size() for stride in side.stride()[:3])
