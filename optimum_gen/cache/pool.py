"""The KV cache: flat buffers for the device, and a mutable list of [key, value] lists for people."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from optimum_gen.errors import InputError

if TYPE_CHECKING:
    from optimum_gen.layers.step import CacheGrid, Step

Pair = list[Tensor]


class KVCache(nn.Module):
    """Writes and reads one layer's keys, or its values.

    Intel Neural Compressor finds this class by its name and calls these methods, hence their unused arguments.
    """

    def allocate(self, inp_seq_len: int, dtype: torch.dtype, device: torch.device, shape: tuple[int, int]) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=device)

    def update(self, prev: Tensor, cur: Tensor, dim: int, idx: Step, inp_seq_len: int) -> Tensor:
        """Write `cur` into the flat buffer `prev`, and return the attended prefix: [R, KV heads, S, D]."""
        prev.index_copy_(dim, idx.write_rows, cur)  # Gaudi writes in place only on a base tensor
        if idx.page_table is not None:
            return prev
        if idx.blocks is not None:  # the pages that the step reads, and not the pool, since FP8 widens the result
            pages = prev.view(-1, idx.grid.capacity * prev.shape[1]).index_select(0, idx.blocks)
            return pages.view(-1, idx.grid.kv_heads, inp_seq_len, prev.shape[1])
        prefix = prev.view(*idx.grid, -1)[:, :, :inp_seq_len]
        return prefix if idx.slots is None else prefix.index_select(0, idx.slots)

    def get_shape(self) -> None:
        """The buffers belong to a `Cache`, so this module has no shape of its own."""

    def forward(self, prev: Tensor, cur: Tensor, dim: int, idx: Step, inp_seq_len: int) -> Tensor:
        return self.update(prev, cur, dim, idx, inp_seq_len)


class Cache:
    """Keys and values of every layer, in `grid.slots` pages.

    `pairs` holds views [slots, KV heads, capacity, D] of `buffers`. `adopt` honours what was assigned into it.
    """

    def __init__(
        self, attentions: Sequence[nn.Module], grid: CacheGrid, head_dim: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.grid, self.head_dim, self.dtype, self.device = grid, head_dim, dtype, device
        self._attentions = attentions
        self.is_lazy = False  # new buffers are left unwritten
        self.buffers: list[Pair] = [[] for _ in attentions]
        self.pairs: list[Pair] = [[] for _ in attentions]
        self._views: list[Pair] = []

    def allocate(self) -> Cache:
        self.buffers = [[self._new_buffer(layer, side) for side in (0, 1)] for layer in range(len(self.pairs))]
        self._publish()
        return self

    def take_over(self, pairs: Sequence[Sequence[Tensor]]) -> Cache:
        """Continue from `pairs`: in place if they are views that a cache gave out, otherwise on a copy."""
        self.grid = self.grid._replace(capacity=max(self.grid.capacity, self._checked_capacity(pairs)))
        taken: set[int] = set()
        self.buffers = [[] for _ in pairs]
        for layer, side, tensor in _entries(pairs):
            buffer = tensor._base
            if buffer is None or id(buffer) in taken or not self._is_whole_view(tensor, buffer):
                buffer = self._buffer_from(tensor, layer, side)
            taken.add(id(buffer))
            self.buffers[layer].append(buffer)
        self.pairs = pairs if isinstance(pairs, list) else [[] for _ in pairs]
        self._publish()
        return self

    def adopt(self) -> bool:
        """Take in whatever was assigned into `pairs`. True if there was anything: graphs then hold old buffers."""
        if len(self.pairs) == len(self._views) and all(map(_is_same_pair, self.pairs, self._views)):
            return False
        self.take_over(self.pairs)
        return True

    def grow(self, capacity: int, slots: int | None = None) -> None:
        """Lengthen the slots or add some, keeping their contents. A layer at a time, so it is never held twice."""
        old, self.grid = self.grid, self.grid._replace(capacity=capacity, slots=slots or self.grid.slots)
        if self.grid == old:
            return
        for layer, side, tensor in _entries(self._views):
            buffer = self.buffers[layer][side] = self._buffer_from(tensor, layer, side)
            self._views[layer][side] = self.pairs[layer][side] = buffer.view(*self.grid, -1)

    def clear_slot(self, slot: Tensor, start: Tensor | None = None) -> None:
        """Zero a slot, from position `start` on."""
        rows, zeros = self._rows_of(slot, start), None
        for _, _, buffer in _entries(self.buffers):
            if zeros is None or zeros.dtype != buffer.dtype:
                zeros = torch.zeros(len(rows), self.head_dim, dtype=buffer.dtype, device=self.device)
            buffer.index_copy_(0, rows, zeros)

    def copy_slot(self, source: Tensor, target: Tensor) -> None:
        """Copy slots `source` over slots `target`, all at once, so the two lists may overlap."""
        source_rows, target_rows = self._rows_of(source), self._rows_of(target)
        for _, _, buffer in _entries(self.buffers):
            buffer.index_copy_(0, target_rows, buffer.index_select(0, source_rows))

    def _rows_of(self, slots: Tensor, start: Tensor | None = None) -> Tensor:
        """Those before `start` are replaced by repeats of it, so that the count is fixed."""
        _, kv_heads, capacity = self.grid
        heads = slots[:, None] * kv_heads + torch.arange(kv_heads, device=self.device)
        positions = torch.arange(capacity, device=self.device)
        return (heads[:, :, None] * capacity + (positions if start is None else positions.maximum(start))).flatten()

    def _new_buffer(self, layer: int, side: int) -> Tensor:
        # Looked up on each use, since quantizing replaces the module.
        module = getattr(self._attentions[layer], ("k_cache", "v_cache")[side])
        slots, kv_heads, capacity = self.grid
        shape = (slots * kv_heads * capacity, self.head_dim)
        return (
            torch.empty(shape, dtype=self.dtype)
            if self.is_lazy
            else module.allocate(capacity, self.dtype, self.device, shape)
        )

    def _buffer_from(self, tensor: Tensor, layer: int, side: int) -> Tensor:
        buffer = self._new_buffer(layer, side)
        _, kv_heads, capacity = self.grid
        starts = torch.arange(len(tensor) * kv_heads, device=self.device) * capacity
        rows = (starts[:, None] + torch.arange(tensor.shape[2], device=self.device)).flatten()
        return buffer.index_copy_(0, rows, tensor.to(self.device, buffer.dtype).reshape(-1, self.head_dim))

    def _is_whole_view(self, tensor: Tensor, buffer: Tensor) -> bool:
        return (
            tuple(tensor.shape[:3]) == tuple(self.grid)
            and buffer.shape == (tensor.numel() // self.head_dim, self.head_dim)
            and tensor.is_contiguous()
            and buffer.is_contiguous()
            and buffer.device.type == self.device.type
            and (buffer.dtype == self.dtype or buffer.element_size() == 1)
        )

    def _checked_capacity(self, pairs: Sequence[Sequence[Tensor]]) -> int:
        if len(pairs) != len(self._attentions) or any(len(pair) != 2 for pair in pairs):
            raise InputError(f"past_key_values must hold {len(self._attentions)} pairs of [key, value].")
        expected = (self.grid.slots, self.grid.kv_heads, self.head_dim)
        for layer, side, tensor in _entries(pairs):
            shape = tuple(getattr(tensor, "shape", ()))
            if len(shape) != 4 or (*shape[:2], shape[3]) != expected:
                wanted = "[{}, {}, any length, {}]".format(*expected)
                raise InputError(f"past_key_values[{layer}][{side}] must have shape {wanted}; got {list(shape)}.")
        return max(tensor.shape[2] for _, _, tensor in _entries(pairs))

    def _publish(self) -> None:
        self._views = [[buffer.view(*self.grid, -1) for buffer in pair] for pair in self.buffers]
        for layer, views in enumerate(self._views):
            shared = any(self.pairs[layer] is earlier for earlier in self.pairs[:layer])
            if shared or not isinstance(self.pairs[layer], list):
                self.pairs[layer] = []
            self.pairs[layer][:] = views  # in place, for callers that kept the list


def _entries(pairs: Sequence[Sequence[Tensor]]) -> Iterator[tuple[int, int, Tensor]]:
    return ((layer, side, tensor) for layer, pair in enumerate(pairs) for side, tensor in enumerate(pair))


def _is_same_pair(pair: Pair, views: Pair) -> bool:
    return type(pair) is list and len(pair) == 2 and pair[0] is views[0] and pair[1] is views[1]
