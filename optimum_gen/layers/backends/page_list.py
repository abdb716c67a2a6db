"""Paged attention over one list of all rows' pages, at static shapes: a softmax in each page, then a merge by row."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from optimum_gen.cache.pages import GONE, SCRATCH
from optimum_gen.layers.backends import pages
from optimum_gen.layers.backends.base import AttentionBackend, Columns, Layout, causal_mask
from optimum_gen.layers.dense_attention import scaled_scores, widened
from optimum_gen.layers.step import Step

LOWEST = -1e30
warnings.filterwarnings("ignore", message=r"index_reduce\(\) is in beta")


@dataclass(eq=False)
class PageListAttention(pages.PagedAttention):
    """The back end for decode steps over a list of N pages. The step's mask is [N, 1 or H, T, page size].

    Its cost follows the sum of the rows' lengths, where a table's follows the longest.
    """

    blocks: Tensor  # what to gather
    owners: Tensor  # [N], the row that attends to each page; R for padding
    query_rows: Tensor  # [N], the same, but with a real row for padding
    ownership: Tensor  # [R, N], one-hot
    query_positions: Tensor  # [N, 1, T, 1]
    key_positions: Tensor  # [N, 1, 1, page size]

    @classmethod
    def columns(
        cls, tables: Sequence[list[int]], positions: Sequence[range], layout: Layout, first_keys: list[int] | None
    ) -> Columns:
        page_size = layout.grid.page_size
        listed, owners, starts = [], [], []
        for row, table in enumerate(pages.used_pages(tables, positions, page_size)):
            for index, page in enumerate(table):
                if page != GONE:
                    listed.append(page)
                    owners.append(row)
                    starts.append(index * page_size)
        padding = layout.context_len // page_size - len(listed)
        return {
            "writes": pages.write_column(tables, positions, layout),
            "pages": listed + [SCRATCH] * padding,
            "owners": owners + [len(tables)] * padding,
            "starts": starts + [0] * padding,
        }

    @classmethod
    def prepare(
        cls, inputs: Mapping[str, Tensor], positions: Tensor, layout: Layout
    ) -> tuple[AttentionBackend, Tensor]:
        grid, device, rows = layout.grid, positions.device, len(positions)
        heads = torch.arange(grid.kv_heads, device=device)
        owners = inputs["owners"]
        query_rows = owners.clamp(max=rows - 1)
        queries = positions[:, None, :, None].index_select(0, query_rows)
        keys = inputs["starts"][:, None, None, None] + torch.arange(grid.page_size, device=device)
        backend = cls(
            write_rows=pages.write_rows(inputs["writes"].view(positions.shape), heads, grid.page_size),
            blocks=pages.blocks_of(inputs["pages"].view(-1, 1), heads),
            owners=owners,
            query_rows=query_rows,
            ownership=(torch.arange(rows, device=device)[:, None] == owners).float(),
            query_positions=queries,
            key_positions=keys,
        )
        return backend, causal_mask(queries, keys, layout.dtype)

    def context(self, buffer: Tensor, step: Step) -> Tensor:
        return pages.gather(buffer, self.blocks, step)

    def attend(self, layer: Any, query: Tensor, keys: Tensor, values: Tensor, step: Step, may_fuse: bool) -> Tensor:
        peaks, parts = self._attend_each_page(layer, query, widened(keys, query), widened(values, query), step.mask)
        return self._merge(layer, query, peaks, parts)

    def mask_positions(self, step: Step) -> tuple[Tensor, Tensor]:
        return self.query_positions, self.key_positions

    def is_within(self, window: int, step: Step) -> bool:
        return False

    def addresses_for(self, kv_heads: int, step: Step) -> dict[str, Tensor]:
        addresses = super().addresses_for(kv_heads, step)
        addresses["blocks"] = pages.blocks_for(self.blocks, kv_heads, step)
        return addresses

    def _attend_each_page(
        self, layer: Any, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Each page's partial softmax: its highest score, and its weighted values followed by the sum of weights."""
        rows, heads, query_len, head_dim = query.shape
        num_pages, kv_heads, page_size, _ = keys.shape
        matmul_qk = torch.matmul if layer.is_fused else layer.matmul_qk
        matmul_av = torch.matmul if layer.is_fused else layer.matmul_av
        grouped = query.reshape(rows, kv_heads, -1, head_dim).index_select(0, self.query_rows)
        scores = matmul_qk(grouped, keys.transpose(2, 3)).reshape(num_pages, heads, query_len, page_size).float()
        scores = (scaled_scores(layer, scores) + mask).reshape(num_pages, kv_heads, -1, page_size)
        peaks = scores.amax(-1, keepdim=True)
        weights = (scores - peaks).exp()
        mixed = matmul_av(weights.to(query.dtype), values).float()
        return peaks, torch.cat((mixed, weights.sum(-1, keepdim=True)), dim=-1)

    def _merge(self, layer: Any, query: Tensor, peaks: Tensor, parts: Tensor) -> Tensor:
        """Each row's whole softmax, from those of its pages in any order."""
        rows, heads, query_len, _ = query.shape
        kv_heads, value_dim = parts.shape[1], parts.shape[-1] - 1
        # Zero times NaN is NaN, so the merge would carry one page's fault to every row. It travels as a flag instead.
        is_sound = parts.sum(-1, keepdim=True).abs() < torch.inf
        peaks = torch.where(is_sound, peaks, LOWEST)
        row_peaks = peaks.new_full((rows + 1, *peaks.shape[1:]), LOWEST).index_reduce(0, self.owners, peaks, "amax")
        if layer.sinks is not None:
            sinks = layer.sinks[:, None, None].expand(-1, query_len, -1)
            row_peaks = row_peaks.maximum(sinks.reshape(kv_heads, -1, 1))
        parts = torch.where(is_sound, parts * (peaks - row_peaks.index_select(0, self.owners)).exp(), 0.0)
        sums = self.ownership @ torch.cat((parts, (~is_sound).float()), dim=-1).flatten(1)
        mixed, total, faults = sums.view(rows, heads, query_len, -1).split((value_dim, 1, 1), dim=-1)
        if layer.sinks is not None:  # once for each row, not for each page
            total = total + (sinks - row_peaks[:rows].view(total.shape)).exp()
        # An idle row's weights sum to 0.
        return torch.where(faults > 0, torch.nan, mixed / total.clamp(min=1.0)).to(query.dtype)
