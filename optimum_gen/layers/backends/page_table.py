"""Paged attention through a table with equally many pages for each row."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optimum_gen.cache.grid import CacheGrid
from optimum_gen.cache.pages import GONE
from optimum_gen.layers.backends import pages
from optimum_gen.layers.backends.base import (
    AttentionBackend,
    Columns,
    Layout,
    causal_mask,
    empty_mask,
    key_positions,
    padded_rows,
)
from optimum_gen.layers.dense_attention import attend_dense
from optimum_gen.layers.step import Step


class PageWalk(NamedTuple):
    """What a device's `walk_pages` is told of a step."""

    grid: CacheGrid
    page_table: Tensor  # [R, S / page size]
    positions: Tensor  # [R, T]
    mask: Tensor  # [R, 1 or H, T, S]


@dataclass(eq=False)
class _TableAttention(pages.PagedAttention):
    """The table and the mask, which are the same whether the pages are gathered or walked."""

    first_keys: Tensor | None  # [R], where each row's attended positions begin; None for 0

    @classmethod
    def columns(
        cls, tables: Sequence[list[int]], positions: Sequence[range], layout: Layout, first_keys: list[int] | None
    ) -> Columns:
        page_size = layout.grid.page_size
        attended = pages.used_pages(tables, positions, page_size)
        if first_keys is not None:
            attended = [table[first // page_size :] for table, first in zip(attended, first_keys, strict=True)]
        return {
            "writes": pages.write_column(tables, positions, layout),
            "pages": padded_rows(map(_without_gaps, attended), layout.context_len // page_size),
        }

    @classmethod
    def prepare(
        cls, inputs: Mapping[str, Tensor], positions: Tensor, layout: Layout
    ) -> tuple[AttentionBackend, Tensor]:
        grid, first_keys = layout.grid, inputs.get("first_keys")
        heads = torch.arange(grid.kv_heads, device=positions.device)
        table = inputs["pages"].view(len(positions), -1)
        count = table.shape[1] * grid.page_size
        write_rows = pages.write_rows(inputs["writes"].view(positions.shape), heads, grid.page_size)
        if layout.is_unmasked:
            mask = empty_mask(positions, count, layout.dtype)
        else:
            keys = key_positions(count, first_keys, positions.device)
            mask = causal_mask(positions[:, None, :, None], keys, layout.dtype)
        return cls._from_table(write_rows, first_keys, table, heads), mask

    @classmethod
    @abstractmethod
    def _from_table(
        cls, write_rows: Tensor, first_keys: Tensor | None, table: Tensor, heads: Tensor
    ) -> AttentionBackend: ...

    def mask_positions(self, step: Step) -> tuple[Tensor, Tensor]:
        return step.positions[:, None, :, None], key_positions(step.mask.shape[-1], self.first_keys, step.mask.device)

    def is_within(self, window: int, step: Step) -> bool:
        return self.first_keys is None and window >= step.mask.shape[-1]


@dataclass(eq=False)
class PageTableAttention(_TableAttention):
    """The back end that gathers each row's pages, and attends to the copy. Prefill and scoring use it."""

    is_dense = True

    blocks: Tensor

    @classmethod
    def _from_table(
        cls, write_rows: Tensor, first_keys: Tensor | None, table: Tensor, heads: Tensor
    ) -> AttentionBackend:
        return cls(write_rows, first_keys, pages.blocks_of(table, heads))

    def context(self, buffer: Tensor, step: Step) -> Tensor:
        return pages.gather(buffer, self.blocks, step)

    def attend(self, layer: Any, query: Tensor, keys: Tensor, values: Tensor, step: Step, may_fuse: bool) -> Tensor:
        return attend_dense(layer, query, keys, values, step, may_fuse)

    def addresses_for(self, kv_heads: int, step: Step) -> dict[str, Tensor]:
        addresses = super().addresses_for(kv_heads, step)
        addresses["blocks"] = pages.blocks_for(self.blocks, kv_heads, step)
        return addresses


@dataclass(eq=False)
class WalkedPageTableAttention(_TableAttention):
    """The back end for a device whose kernel follows the table, and attends to the pages where they lie."""

    page_table: Tensor  # [R, S / page size]

    @classmethod
    def _from_table(
        cls, write_rows: Tensor, first_keys: Tensor | None, table: Tensor, heads: Tensor
    ) -> AttentionBackend:
        return cls(write_rows, first_keys, table)

    def context(self, buffer: Tensor, step: Step) -> Tensor:
        return buffer

    def attend(self, layer: Any, query: Tensor, keys: Tensor, values: Tensor, step: Step, may_fuse: bool) -> Tensor:
        return walk_pages(layer, query, keys, values, step, self.page_table)


def walk_pages(layer: Any, query: Tensor, keys: Tensor, values: Tensor, step: Step, page_table: Tensor) -> Tensor:
    """Attention by the device's kernel, over the flat buffers."""
    last_keys = step.positions if step.last_keys is None else step.last_keys
    walk = PageWalk(step.grid, page_table, last_keys, step.mask)
    return layer.kernels.walk_pages(query, keys, values, walk, layer.score_scale, layer.sinks, layer.score_cap)


def _without_gaps(table: list[int]) -> list[int]:
    """The table with the row's own last page for each that was given back. A mask would let another's NaN through."""
    if GONE not in table:
        return table
    return [table[-1] if page == GONE else page for page in table]
