"""What every attention back end does."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from optimum_gen.cache.grid import CacheGrid
from optimum_gen.layers.step import Step, masked_value

Columns = dict[str, list[int]]  # a program's inputs by name. They travel as one tensor


class Layout(NamedTuple):
    """The sizes that are fixed for one graph."""

    grid: CacheGrid
    query_len: int
    context_len: int
    capacity: int  # the longest sequence that the cache holds
    decodes: bool
    dtype: torch.dtype  # of the mask
    shared_len: int = 0  # positions in the list of shared pages
    is_unmasked: bool = False  # the kernel stops at each token's own position, so the mask need hide nothing


@dataclass(eq=False)
class AttentionBackend(ABC):
    """One way to address the KV cache. An instance holds one step's addresses, and is that step's `attention`.

    A step passes through `columns` on the host, and through `prepare` once on the device.
    Each layer then writes its keys and values at `write_rows`, and calls `context` and `attend`.
    """

    is_dense: ClassVar[bool] = False  # whether `context` gives [R, KV heads, S, D], which a fused kernel takes

    write_rows: Tensor  # [R * T * KV heads], where new keys and values go in the flat buffers

    @classmethod
    @abstractmethod
    def columns(
        cls, tables: Sequence[list[int]], positions: Sequence[range], layout: Layout, first_keys: list[int] | None
    ) -> Columns:
        """The numbers that `prepare` needs, from each row's pages and new positions. An idle row has neither.

        With `first_keys`, each row attends from that position on.
        """

    @classmethod
    @abstractmethod
    def prepare(
        cls, inputs: Mapping[str, Tensor], positions: Tensor, layout: Layout
    ) -> tuple["AttentionBackend", Tensor]:
        """The step's addresses and its mask. They are worked out on the device, so one graph serves all positions."""

    @abstractmethod
    def context(self, buffer: Tensor, step: Step) -> Tensor:
        """What the step attends to in one flat buffer, in the form that `attend` takes."""

    @abstractmethod
    def attend(self, layer: Any, query: Tensor, keys: Tensor, values: Tensor, step: Step, may_fuse: bool) -> Tensor:
        """Attention of `query` [R, H, T, D]. Without `may_fuse`, values may have fewer features than keys."""

    @abstractmethod
    def mask_positions(self, step: Step) -> tuple[Tensor, Tensor]:
        """The positions of the queries and of the keys, in shapes that broadcast to the mask's."""

    @abstractmethod
    def is_within(self, window: int, step: Step) -> bool:
        """Whether the shapes alone show that no key lies beyond the first `window` positions."""

    @abstractmethod
    def is_real(self, written: Tensor, step: Step) -> Tensor:
        """For the first KV head's `write_rows` [R, T], whether each is a token's own place, and not scratch."""

    def addresses_for(self, kv_heads: int, step: Step) -> dict[str, Tensor]:
        """The fields that differ for layers whose buffers have another count of KV heads."""
        _, step_heads, page_size = step.grid
        heads = torch.arange(kv_heads, device=step.tokens.device)
        first = self.write_rows.view(-1, step_heads)[:, :1]
        pages = first // (step_heads * page_size)
        return {"write_rows": ((pages * kv_heads + heads) * page_size + first % page_size).flatten()}


def key_positions(count: int, first_keys: Tensor | None, device: torch.device) -> Tensor:
    """The positions of `count` keys: [S], or [R, 1, 1, S] where the rows begin at `first_keys`."""
    keys = torch.arange(count, device=device)
    return keys if first_keys is None else first_keys[:, None, None, None] + keys


def causal_mask(queries: Tensor, keys: Tensor, dtype: torch.dtype) -> Tensor:
    """The additive mask that hides later keys from each query, given the positions of both."""
    return (keys > queries).to(dtype) * masked_value(dtype)


def empty_mask(positions: Tensor, keys: int, dtype: torch.dtype) -> Tensor:
    """The mask that hides nothing. It is one zero, expanded, by which a kernel knows that it need not read it."""
    return torch.zeros(1, dtype=dtype, device=positions.device).expand(len(positions), 1, positions.shape[1], keys)


def padded_rows(rows: Iterable[Sequence[int]], length: int, padding: int | None = None) -> list[int]:
    """The rows in one list, each padded to `length`: by default with its own last number, or with 0 if it is empty."""
    joined: list[int] = []
    for row in rows:
        joined += row
        last = row[-1] if row else 0
        filler = last if padding is None else padding
        joined += [filler] * (length - len(row))
    return joined
