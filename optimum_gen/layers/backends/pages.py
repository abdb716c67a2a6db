"""What the back ends over a pool of pages share: where a token is written, and how pages are gathered."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from optimum_gen.cache.pages import SCRATCH
from optimum_gen.layers.backends.base import AttentionBackend, Layout, padded_rows
from optimum_gen.layers.step import Step


@dataclass(eq=False)
class PagedAttention(AttentionBackend):
    """The abstract part of a back end over a pool. Padding and idle rows write to the scratch page."""

    def is_real(self, written: Tensor, step: Step) -> Tensor:
        return written >= step.grid.page_size  # the scratch page is the first


def used_pages(tables: Sequence[list[int]], positions: Sequence[range], page_size: int) -> list[list[int]]:
    """Each row's pages, as far as its last new position."""
    return [table[: -(-new.stop // page_size)] for table, new in zip(tables, positions, strict=True)]


def write_column(tables: Sequence[list[int]], positions: Sequence[range], layout: Layout) -> list[int]:
    """The row of a flat buffer that each new token's first KV head goes to."""
    _, kv_heads, page_size = layout.grid
    rows_per_page = kv_heads * page_size
    writes = [
        [table[position // page_size] * rows_per_page + position % page_size for position in new]
        for table, new in zip(tables, positions, strict=True)
    ]
    return padded_rows(writes, layout.query_len, SCRATCH)


def write_rows(writes: Tensor, heads: Tensor, page_size: int) -> Tensor:
    """The rows for all KV `heads`, from those [R, T] for the first."""
    return (writes[:, :, None] + heads * page_size).flatten()


def blocks_of(table: Tensor, heads: Tensor) -> Tensor:
    """What to gather for a `table` [rows, pages]. A block is one KV head of one page."""
    return (table[:, None] * len(heads) + heads[:, None]).flatten()


def blocks_for(blocks: Tensor, kv_heads: int, step: Step) -> Tensor:
    """The step's `blocks`, for buffers with another count of KV heads."""
    step_heads = step.grid.kv_heads
    heads = torch.arange(kv_heads, device=blocks.device)
    pages = blocks.view(len(step.mask), step_heads, -1)[:, :1] // step_heads
    return (pages * kv_heads + heads[:, None]).flatten()


def gather(buffer: Tensor, blocks: Tensor, step: Step) -> Tensor:
    """A copy of the blocks, as [rows of the mask, KV heads, S, D].

    FP8 widens what the cache gives back, so that must be the step's pages and not the pool.
    """
    head_dim = buffer.shape[1]
    gathered = buffer.view(-1, step.grid.page_size * head_dim).index_select(0, blocks)
    return gathered.view(-1, step.grid.kv_heads, step.mask.shape[-1], head_dim)
