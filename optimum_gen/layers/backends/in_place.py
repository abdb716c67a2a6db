"""Paged decoding with no copy of the KV cache: the list of pages is a leading slice of the pool."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from optimum_gen.cache.pages import SCRATCH
from optimum_gen.layers.backends import pages
from optimum_gen.layers.backends.base import AttentionBackend, Columns, Layout
from optimum_gen.layers.backends.page_list import LOWEST, NOBODY, Entry, ListAttention, Partial, entries_of, is_finite
from optimum_gen.layers.dense_attention import masked_scores, value_product
from optimum_gen.layers.step import Step


@dataclass(eq=False)
class InPlaceAttention(ListAttention):
    """The back end for a pool whose first N pages include all that the step attends to.

    The others among them may hold anything. A page with several readers has no owner there. It goes on a short list
    of S shared pages, by which all rows' queries are multiplied at once. For each row and each shared page, the
    mask and the entries have one more line, behind the N of the slice.
    """

    shared_pages: Tensor | None  # [S]
    readers: Tensor | None  # [R, S, 1], true where a row attends to a shared page

    @classmethod
    def columns(
        cls, tables: Sequence[list[int]], positions: Sequence[range], layout: Layout, first_keys: list[int] | None
    ) -> Columns:
        page_size = layout.grid.page_size
        num_pages, num_shared = layout.context_len // page_size, layout.shared_len // page_size
        listed = entries_of(tables, positions, page_size)
        readers = Counter(page for page, _ in listed)
        shared = {page: index for index, page in enumerate(page for page in readers if readers[page] > 1)}
        assert len(shared) <= num_shared and max(readers, default=SCRATCH) < num_pages

        entries = [Entry(NOBODY, 0)] * (num_pages + len(tables) * num_shared)
        for page, entry in listed:
            line = num_pages + entry.owner * num_shared + shared[page] if page in shared else page
            entries[line] = entry
        columns = {"writes": pages.write_column(tables, positions, layout)}
        columns["head_rows"] = [head * page_size for head in range(layout.grid.kv_heads)]
        if num_shared:
            columns["shared_pages"] = [*shared] + [SCRATCH] * (num_shared - len(shared))
        return columns | cls._entry_columns(entries, positions, layout)

    @classmethod
    def prepare(
        cls, inputs: Mapping[str, Tensor], positions: Tensor, layout: Layout
    ) -> tuple[AttentionBackend, Tensor]:
        fields, mask = cls._prepare_list(inputs, positions, layout)
        write_rows = (inputs["writes"][:, None] + inputs["head_rows"]).flatten()
        shared_pages, readers = inputs.get("shared_pages"), None
        if shared_pages is not None:
            owners = inputs["owners"][layout.context_len // layout.grid.page_size :]
            readers = (owners != NOBODY).view(len(positions), -1, 1)
        return cls(write_rows, shared_pages=shared_pages, readers=readers, **fields), mask

    def context(self, buffer: Tensor, step: Step) -> Tensor:
        num_shared = 0 if self.shared_pages is None else len(self.shared_pages)
        num_pages = len(step.mask) - len(step.tokens) * num_shared
        return buffer.view(*step.grid, -1)[:num_pages]

    def _attend_shared(self, layer: Any, query: Tensor, keys: Tensor, values: Tensor, step: Step) -> Partial | None:
        if self.shared_pages is None or self.readers is None:
            return None
        rows, heads, query_len, head_dim = query.shape
        num_pages, kv_heads, page_size, _ = keys.shape
        num_shared = len(self.shared_pages)
        blocks = pages.blocks_of(self.shared_pages[None], torch.arange(kv_heads, device=query.device))
        keys, values = (
            each.flatten(0, 1).index_select(0, blocks).view(kv_heads, num_shared * page_size, -1)
            for each in (keys, values)
        )
        by_head = (heads, query_len, rows, num_shared, page_size)
        mask = step.mask[num_pages:].unflatten(0, (rows, num_shared)).permute(2, 3, 0, 1, 4)
        grouped = query.permute(1, 2, 0, 3).reshape(kv_heads, -1, head_dim)
        scores = masked_scores(layer, grouped, keys, mask, by_head).reshape(kv_heads, -1, rows, num_shared, page_size)

        # A fault must reach a page's readers and no other row. That of a value moves into its key's score.
        is_sound = is_finite(values).view(kv_heads, 1, 1, num_shared, page_size)
        scores = torch.where(self.readers, torch.where(is_sound, scores, self.nan), LOWEST).flatten(3)
        log_total = scores.logsumexp(-1).flatten(0, 1)
        weights = torch.softmax(scores, dim=-1).to(query.dtype).flatten(1, 2)
        mixed = value_product(layer, weights, values.nan_to_num(0.0, 0.0, 0.0))
        return Partial(mixed.view(len(log_total), rows, -1).transpose(0, 1), log_total.T)
