"""The KV cache: flat buffers for the device, and a mutable list of each layer's tensors for people."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from optimum_gen.cache.grid import CacheGrid
from optimum_gen.cache.specs import Buffer, PerSequence, PerToken
from optimum_gen.cache.states import SPARE_STATES
from optimum_gen.errors import InputError

Pair = list[Tensor]  # one layer's buffers: [key, value], [latent], [convolution inputs, state], or none


class Cache:
    """Every layer's buffers: tokens in `grid.pages` pages, and recurrent states in `states` rows, by default as many.

    `layouts` lists each layer's. `pairs` holds views of `buffers`, of shape
    [pages, heads, page_size, D] or [states, ...]. `adopt` honours what was assigned into it.
    """

    def __init__(
        self,
        attentions: Sequence[nn.Module | None],
        grid: CacheGrid,
        dtype: torch.dtype,
        device: torch.device,
        layouts: Sequence[Sequence[Buffer]],
        states: int | None = None,
    ) -> None:
        self.grid, self.dtype, self.device = grid, dtype, device
        self.states = states or grid.pages
        self._attentions, self._layouts = attentions, layouts
        self.is_lazy = False  # new pages are left unwritten
        self.buffers: list[Pair] = [[] for _ in attentions]
        self.pairs: list[Pair] = [[] for _ in attentions]
        self._views: list[Pair] = []

    def allocate(self) -> Cache:
        self.buffers = [
            [self._new_buffer(layer, side) for side in range(len(layout))] for layer, layout in enumerate(self._layouts)
        ]
        self._publish()
        return self

    def free(self) -> None:
        """Let go of every buffer, and keep the sizes for the next `allocate`."""
        self.buffers = [[] for _ in self._layouts]
        self._publish()

    def take_over(self, pairs: Sequence[Sequence[Tensor]]) -> Cache:
        """Continue from `pairs`: in place if they are views that a cache gave out, otherwise on a copy."""
        self._check_shapes(pairs)
        lengths = [tensor.shape[2] for *_, tensor in self._per_token(pairs)]
        self.grid = self.grid._replace(page_size=max([self.grid.page_size, *lengths]))
        taken: set[int] = set()
        self.buffers = [[] for _ in pairs]
        for layer, side, tensor in _entries(pairs):
            buffer = tensor._base
            if buffer is None or id(buffer) in taken or not self._is_view(tensor, buffer, self._layouts[layer][side]):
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

    def grow(self, page_size: int, pages: int | None = None) -> None:
        """Lengthen the pages or add some, keeping their contents. A layer at a time, so it is never held twice."""
        old, self.grid = self.grid, self.grid._replace(page_size=page_size, pages=pages or self.grid.pages)
        if self.grid == old:
            return
        for layer, side, kind, tensor in self._per_token(self._views):
            buffer = self.buffers[layer][side] = self._buffer_from(tensor, layer, side)
            self._views[layer][side] = self.pairs[layer][side] = self._view(buffer, kind)

    def clear_page(self, page: Tensor, start: Tensor | None = None) -> None:
        """Zero a page's tokens, from position `start` on."""
        rows, zeros = self._rows_of(page, start), dict[object, Tensor]()
        for _, _, (_, heads, width), buffer in self._per_token(self.buffers):
            if (key := (heads, width, buffer.dtype)) not in zeros:
                zeros[key] = torch.zeros(len(rows[heads]), width, dtype=buffer.dtype, device=self.device)
            buffer.index_copy_(0, rows[heads], zeros[key])

    def copy_page(self, source: Tensor, target: Tensor) -> None:
        """Copy the tokens of pages `source` over pages `target`, all at once, so the two lists may overlap."""
        source_rows, target_rows = self._rows_of(source), self._rows_of(target)
        for _, _, kind, buffer in self._per_token(self.buffers):
            buffer.index_copy_(0, target_rows[kind.heads], buffer.index_select(0, source_rows[kind.heads]))

    def clear_host_page(self, page: int, start: int = 0) -> None:
        """As `clear_page`, through slices. In host memory that is several times faster, but no graph can hold it."""
        for *_, pages in self._per_token(self._views):
            pages[page, :, start:].zero_()

    def copy_host_page(self, source: int, target: int) -> None:
        """As `copy_page`, for one page and through slices."""
        for *_, pages in self._per_token(self._views):
            pages[target].copy_(pages[source])

    def move_matrices(self, sources: Tensor, targets: Tensor) -> None:
        """Copy the recurrent layers' matrices from rows `sources` to rows `targets`, all at once."""
        for layout, pair in zip(self._layouts, self.buffers, strict=True):
            if layout and isinstance(layout[0], PerSequence):
                pair[1].index_copy_(0, targets, pair[1].index_select(0, sources))

    def _per_token(self, pairs: Sequence[Sequence[Tensor]]) -> Iterator[tuple[int, int, PerToken, Tensor]]:
        for layer, side, tensor in _entries(pairs):
            if isinstance(kind := self._layouts[layer][side], PerToken):
                yield layer, side, kind, tensor

    def _rows_of(self, pages: Tensor, start: Tensor | None = None) -> dict[int, Tensor]:
        """By a buffer's count of heads. Those before `start` are replaced by repeats of it, so the count is fixed."""
        page_size, rows = self.grid.page_size, {}
        positions = torch.arange(page_size, device=self.device)
        positions = positions if start is None else positions.maximum(start)
        for count in {kind.heads for _, _, kind, _ in self._per_token(self.buffers)}:
            heads = pages[:, None] * count + torch.arange(count, device=self.device)
            rows[count] = (heads[:, :, None] * page_size + positions).flatten()
        return rows

    def _flat_shape(self, kind: Buffer) -> tuple[int, int]:
        if isinstance(kind, PerSequence):
            return self.states + SPARE_STATES, math.prod(kind.shape)
        return self.grid.pages * kind.heads * self.grid.page_size, kind.width

    def _view_shape(self, kind: Buffer) -> tuple[int, ...]:
        if isinstance(kind, PerSequence):
            return self.states, *kind.shape
        return self.grid.pages, kind.heads, self.grid.page_size, kind.width

    def _view(self, buffer: Tensor, kind: Buffer) -> Tensor:
        return (buffer[: self.states] if isinstance(kind, PerSequence) else buffer).view(self._view_shape(kind))

    def _new_buffer(self, layer: int, side: int) -> Tensor:
        kind = self._layouts[layer][side]
        shape = self._flat_shape(kind)
        if isinstance(kind, PerSequence):
            return torch.zeros(shape, dtype=torch.float32, device=self.device)
        if self.is_lazy:
            return torch.empty(shape, dtype=self.dtype)
        # Looked up on each use, since quantizing replaces the module.
        module = getattr(self._attentions[layer], kind.module)
        return module.allocate(self.grid.page_size, self.dtype, self.device, shape)

    def _buffer_from(self, tensor: Tensor, layer: int, side: int) -> Tensor:
        buffer, kind = self._new_buffer(layer, side), self._layouts[layer][side]
        if isinstance(kind, PerSequence):
            rows = torch.arange(len(tensor), device=self.device)
        else:
            starts = torch.arange(len(tensor) * kind.heads, device=self.device) * self.grid.page_size
            rows = (starts[:, None] + torch.arange(tensor.shape[2], device=self.device)).flatten()
        return buffer.index_copy_(0, rows, tensor.to(self.device, buffer.dtype).reshape(-1, buffer.shape[1]))

    def _is_view(self, tensor: Tensor, buffer: Tensor, kind: Buffer) -> bool:
        dtype = torch.float32 if isinstance(kind, PerSequence) else self.dtype
        return (
            tuple(tensor.shape) == self._view_shape(kind)
            and buffer.shape == self._flat_shape(kind)
            and tensor.storage_offset() == buffer.storage_offset()
            and tensor.is_contiguous()
            and buffer.is_contiguous()
            and buffer.device.type == self.device.type
            and (buffer.dtype == dtype or buffer.element_size() == 1)
        )

    def _check_shapes(self, pairs: Sequence[Sequence[Tensor]]) -> None:
        counts = [len(layout) for layout in self._layouts]
        if [len(pair) for pair in pairs] != counts:
            held = "pairs of [key, value]" if set(counts) == {2} else f"lists, of {counts} tensors"
            raise InputError(f"past_key_values must hold {len(counts)} {held}.")
        for layer, side, tensor in _entries(pairs):
            kind, shape = self._layouts[layer][side], list(getattr(tensor, "shape", ()))
            wanted: list[object] = list(self._view_shape(kind))
            found: list[object] = list(shape)
            if isinstance(kind, PerToken):
                wanted[2:3] = found[2:3] = ["any length"]
            if found != wanted:
                listed = ", ".join(map(str, wanted))
                raise InputError(f"past_key_values[{layer}][{side}] must have shape [{listed}]; got {shape}.")

    def _publish(self) -> None:
        self._views = [list(map(self._view, *both)) for both in zip(self.buffers, self._layouts, strict=True)]
        for layer, views in enumerate(self._views):
            shared = any(self.pairs[layer] is earlier for earlier in self.pairs[:layer])
            if shared or not isinstance(self.pairs[layer], list):
                self.pairs[layer] = []
            self.pairs[layer][:] = views  # in place, for callers that kept the list


def _entries(pairs: Sequence[Sequence[Tensor]]) -> Iterator[tuple[int, int, Tensor]]:
    return ((layer, side, tensor) for layer, pair in enumerate(pairs) for side, tensor in enumerate(pair))


def _is_same_pair(pair: Pair, views: Pair) -> bool:
    return type(pair) is list and len(pair) == len(views) and all(map(operator.is_, pair, views))
