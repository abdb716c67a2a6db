"""Attention over a KV cache with a slot for each sequence."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from optimum_gen.layers.backends.base import (
    AttentionBackend,
    Columns,
    Layout,
    causal_mask,
    empty_mask,
    key_positions,
    padded_rows,
)
from optimum_gen.layers.backends.page_table import walk_pages
from optimum_gen.layers.dense_attention import attend_dense
from optimum_gen.layers.step import Step


@dataclass(eq=False)
class SlotAttention(AttentionBackend):
    """The back end for slots. A decode step attends to all of them in place, and a prefill step gathers its own."""

    is_dense = True

    slots: Tensor | None  # [R]; None when the rows are all the slots, in order
    first_keys: Tensor | None  # [R], where each row's attended positions begin; None for 0

    @classmethod
    def columns(
        cls, tables: Sequence[list[int]], positions: Sequence[range], layout: Layout, first_keys: list[int] | None
    ) -> Columns:
        # Padding is written to the slot's last position, which no sequence needs.
        columns = {"writes": padded_rows(positions, layout.query_len, layout.capacity - 1)}
        if not layout.decodes:
            columns["slots"] = [table[0] if table else row for row, table in enumerate(tables)]
        return columns

    @classmethod
    def prepare(
        cls, inputs: Mapping[str, Tensor], positions: Tensor, layout: Layout
    ) -> tuple[AttentionBackend, Tensor]:
        grid, device = layout.grid, positions.device
        slots, first_keys = inputs.get("slots"), inputs.get("first_keys")
        row_slots = torch.arange(grid.pages, device=device) if slots is None else slots
        heads = row_slots[:, None, None] * grid.kv_heads + torch.arange(grid.kv_heads, device=device)
        writes = inputs["writes"].view(positions.shape)
        write_rows = (heads * grid.page_size + writes[:, :, None]).flatten()
        if layout.is_unmasked:
            return cls(write_rows, row_slots, None), empty_mask(positions, grid.page_size, layout.dtype)
        keys = key_positions(layout.context_len, first_keys, device)
        return cls(write_rows, slots, first_keys), causal_mask(positions[:, None, :, None], keys, layout.dtype)

    def context(self, buffer: Tensor, step: Step) -> Tensor:
        context_len = step.mask.shape[-1]
        by_slot = buffer.view(*step.grid, -1)
        if self.slots is None:
            return by_slot[:, :, :context_len]
        if self.first_keys is None:
            return by_slot[:, :, :context_len].index_select(0, self.slots)
        keys = self.first_keys[:, None] + torch.arange(context_len, device=buffer.device)
        # What lies beyond a slot's end is masked, so its last position stands in.
        keys = keys.clamp(max=step.grid.page_size - 1)
        return by_slot[self.slots[:, None], :, keys].transpose(1, 2)

    def attend(self, layer: Any, query: Tensor, keys: Tensor, values: Tensor, step: Step, may_fuse: bool) -> Tensor:
        return attend_dense(layer, query, keys, values, step, may_fuse)

    def mask_positions(self, step: Step) -> tuple[Tensor, Tensor]:
        return step.positions[:, None, :, None], key_positions(step.mask.shape[-1], self.first_keys, step.mask.device)

    def is_within(self, window: int, step: Step) -> bool:
        return self.first_keys is None and window >= step.mask.shape[-1]

    def is_real(self, written: Tensor, step: Step) -> Tensor:
        return written % step.grid.page_size == step.positions


@dataclass(eq=False)
class WalkedSlotAttention(SlotAttention):
    """The back end for unmasked steps, in which the device's kernel takes each slot as one page, where it lies."""

    is_dense = False

    def context(self, buffer: Tensor, step: Step) -> Tensor:
        return buffer

    def attend(self, layer: Any, query: Tensor, keys: Tensor, values: Tensor, step: Step, may_fuse: bool) -> Tensor:
        assert self.slots is not None
        return walk_pages(layer, query, keys, values, step, self.slots[:, None])
