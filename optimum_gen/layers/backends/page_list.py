"""Paged decoding over one list of pages, at static shapes: a softmax in each page, then a merge by row."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optimum_gen.cache.pages import GONE, SCRATCH
from optimum_gen.layers.backends import pages
from optimum_gen.layers.backends.base import AttentionBackend, Columns, Layout
from optimum_gen.layers.dense_attention import masked_scores, value_product, widened
from optimum_gen.layers.step import Step, masked_value

NOBODY = -1  # the owner of a page that no row attends to through this entry
LOWEST = -1e30


class Entry(NamedTuple):
    """One page of the list."""

    owner: int  # the row that attends to it
    start: int  # the position of its first token in that row


class Partial(NamedTuple):
    """Attention over a part of the keys. Q is the count of a row's queries: its heads times its tokens."""

    mixed: Tensor  # [parts, Q, D], by that part's own softmax
    log_total: Tensor  # [parts, Q], the logarithm of that softmax's divisor, in float32


@dataclass(eq=False)
class ListAttention(pages.PagedAttention):
    """The abstract back end over a list of N pages. The step's mask is [N, 1 or H, T, page size], in float32.

    Its cost follows the sum of the rows' lengths, where a table's follows the longest.
    """

    query_rows: Tensor  # [N], the row that attends to each page, or any row for nobody
    ownership: Tensor  # [R, N], true where a row attends to a page
    query_positions: Tensor  # [N, 1, T, 1]
    key_positions: Tensor  # [N, 1, 1, page size]
    nan: Tensor  # a compiled graph on Gaudi cannot hold it as a constant

    @staticmethod
    def _entry_columns(entries: Sequence[Entry], positions: Sequence[range], layout: Layout) -> Columns:
        return {
            "owners": [entry.owner for entry in entries],
            "query_rows": [max(entry.owner, 0) for entry in entries],
            "starts": [entry.start for entry in entries],
            "row_numbers": list(range(len(positions))),
            "offsets": list(range(layout.grid.page_size)),
        }

    @staticmethod
    def _prepare_list(inputs: Mapping[str, Tensor], positions: Tensor, layout: Layout) -> tuple[dict[str, Any], Tensor]:
        """This class's fields, and the mask. Ranges come with the inputs, which saves the device an op for each."""
        num_pages = layout.context_len // layout.grid.page_size
        queries = positions[:, None, :, None].index_select(0, inputs["query_rows"])
        keys = inputs["starts"][:, None, None, None] + inputs["offsets"]
        fields = {
            "query_rows": inputs["query_rows"][:num_pages],
            "ownership": inputs["row_numbers"][:, None] == inputs["owners"][:num_pages],
            "query_positions": queries,
            "key_positions": keys,
            "nan": torch.full((1,), torch.nan, dtype=torch.float32, device=positions.device),
        }
        return fields, (keys > queries).float() * masked_value(torch.float32)

    def attend(self, layer: Any, query: Tensor, keys: Tensor, values: Tensor, step: Step, may_fuse: bool) -> Tensor:
        keys, values = widened(keys, query), widened(values, query)
        each_page = self._attend_each_page(layer, query, keys, values, step.mask[: len(keys)])
        return self._merge(layer, query, each_page, self._attend_shared(layer, query, keys, values, step))

    def mask_positions(self, step: Step) -> tuple[Tensor, Tensor]:
        return self.query_positions, self.key_positions

    def is_within(self, window: int, step: Step) -> bool:
        return False

    def _attend_shared(self, layer: Any, query: Tensor, keys: Tensor, values: Tensor, step: Step) -> Partial | None:
        """Each row's attention over pages that are not in the list under its name, if there are such."""
        return None

    def _attend_each_page(self, layer: Any, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Partial:
        rows, heads, query_len, head_dim = query.shape
        num_pages, kv_heads, page_size, _ = keys.shape
        grouped = query.reshape(rows, kv_heads, -1, head_dim).index_select(0, self.query_rows)
        scores = masked_scores(layer, grouped, keys, mask, (num_pages, heads, query_len, page_size))
        log_total = scores.logsumexp(-1).flatten(1)  # beside the softmax, so that one pass can give both
        weights = torch.softmax(scores, dim=-1).to(query.dtype).reshape(num_pages, kv_heads, -1, page_size)
        mixed = value_product(layer, weights, values).flatten(1, 2)
        # Zero times NaN is NaN, so the merge would carry one page's fault to every row, even from a page that
        # nobody owns. The fault moves into the page's total, which only its owner reads.
        log_total = torch.where(is_finite(mixed), log_total, self.nan)
        return Partial(mixed.nan_to_num(0.0, 0.0, 0.0), log_total)

    def _merge(self, layer: Any, query: Tensor, each_page: Partial, shared: Partial | None) -> Tensor:
        """Each row's whole softmax, from those of its parts. A softmax of their totals gives each part's share."""
        rows, heads, query_len, _ = query.shape
        num_pages = len(each_page.mixed)
        totals = [torch.where(self.ownership, each_page.log_total.T[:, None], LOWEST)]  # [Q, R, N]
        if shared is not None:
            totals.append(shared.log_total.T[:, :, None])
        if layer.sinks is not None:  # a sink takes a share, and has no value
            totals.append(layer.sinks.float()[:, None, None, None].expand(-1, query_len, rows, 1).flatten(0, 1))
        shares = torch.softmax(totals[0] if len(totals) == 1 else torch.cat(totals, dim=-1), dim=-1)
        mixed = torch.bmm(shares[..., :num_pages].to(query.dtype), each_page.mixed.transpose(0, 1))
        if shared is not None:
            mixed = (mixed + shares[..., num_pages, None] * shared.mixed.transpose(0, 1)).to(query.dtype)
        return mixed.reshape(heads, query_len, rows, -1).permute(2, 0, 1, 3)


@dataclass(eq=False)
class PageListAttention(ListAttention):
    """The back end that attends to a copy of the pages. A shared one is listed once for each of its readers."""

    blocks: Tensor  # what to gather

    @classmethod
    def columns(
        cls, tables: Sequence[list[int]], positions: Sequence[range], layout: Layout, first_keys: list[int] | None
    ) -> Columns:
        listed = entries_of(tables, positions, layout.grid.page_size)
        listed += [(SCRATCH, Entry(NOBODY, 0))] * (layout.context_len // layout.grid.page_size - len(listed))
        columns = {"writes": pages.write_column(tables, positions, layout), "pages": [page for page, _ in listed]}
        return columns | cls._entry_columns([entry for _, entry in listed], positions, layout)

    @classmethod
    def prepare(
        cls, inputs: Mapping[str, Tensor], positions: Tensor, layout: Layout
    ) -> tuple[AttentionBackend, Tensor]:
        heads = torch.arange(layout.grid.kv_heads, device=positions.device)
        fields, mask = cls._prepare_list(inputs, positions, layout)
        write_rows = pages.write_rows(inputs["writes"].view(positions.shape), heads, layout.grid.page_size)
        return cls(write_rows, blocks=pages.blocks_of(inputs["pages"].view(-1, 1), heads), **fields), mask

    def context(self, buffer: Tensor, step: Step) -> Tensor:
        return pages.gather(buffer, self.blocks, step)

    def addresses_for(self, kv_heads: int, step: Step) -> dict[str, Tensor]:
        addresses = super().addresses_for(kv_heads, step)
        addresses["blocks"] = pages.blocks_for(self.blocks, kv_heads, step)
        return addresses


def is_finite(vectors: Tensor) -> Tensor:
    """Whether each vector along the last axis is free of NaN and infinity. `isfinite` takes twice the ops."""
    return vectors.sum(-1, dtype=torch.float32).abs() < torch.inf


def entries_of(tables: Sequence[list[int]], positions: Sequence[range], page_size: int) -> list[tuple[int, Entry]]:
    """Each page that a row attends to, with its entry."""
    return [
        (page, Entry(row, index * page_size))
        for row, table in enumerate(pages.used_pages(tables, positions, page_size))
        for index, page in enumerate(table)
        if page != GONE
    ]
