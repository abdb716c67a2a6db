"""Attention over a list of pages at static shapes: a softmax in each page, then a merge for each row."""

import warnings
from typing import Any

import torch
from torch import Tensor

from optimum_gen.layers.step import Listing

LOWEST = -1e30
warnings.filterwarnings("ignore", message=r"index_reduce\(\) is in beta")


def attend_listed(
    attention: Any, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, listing: Listing
) -> Tensor:
    """`query` is [R, H, T, D]; `keys` and `values` are [N, KV heads, page, D], and `mask` [N, 1 or H, T, page]."""
    (rows, heads, width, head_dim), (pages, kv_heads, size, _) = query.shape, keys.shape
    products = (torch.matmul,) * 2 if attention.is_fused else (attention.matmul_qk, attention.matmul_av)
    grouped = query.reshape(rows, kv_heads, -1, head_dim).index_select(0, listing.readers)
    scores = products[0](grouped, keys.transpose(2, 3)).reshape(pages, heads, width, size).float()
    scores = scores * attention.score_scale
    if attention.score_cap is not None:
        scores = torch.tanh(scores / attention.score_cap) * attention.score_cap
    scores = (scores + mask).reshape(pages, kv_heads, -1, size)
    peaks = scores.amax(-1, keepdim=True)
    shares = (scores - peaks).exp()
    parts = torch.cat((products[1](shares.to(query.dtype), values).float(), shares.sum(-1, keepdim=True)), dim=-1)

    # Zero times NaN is NaN, so the merge would carry one page's fault to every row. It travels as a flag instead.
    is_sound = parts.sum(-1, keepdim=True).abs() < torch.inf
    peaks = torch.where(is_sound, peaks, LOWEST)
    row_peaks = peaks.new_full((rows + 1, *peaks.shape[1:]), LOWEST).index_reduce(0, listing.owners, peaks, "amax")
    if attention.sinks is not None:
        sinks = attention.sinks[:, None, None].expand(-1, width, -1)
        row_peaks = row_peaks.maximum(sinks.reshape(kv_heads, -1, 1))
    parts = torch.where(is_sound, parts * (peaks - row_peaks.index_select(0, listing.owners)).exp(), 0.0)
    sums = listing.ownership @ torch.cat((parts, (~is_sound).float()), dim=-1).flatten(1)
    mixed, total, faults = sums.view(rows, heads, width, -1).split((values.shape[-1], 1, 1), dim=-1)
    if attention.sinks is not None:  # once for each row, not for each page
        total = total + (sinks - row_peaks[:rows].view(total.shape)).exp()
    return torch.where(faults > 0, torch.nan, mixed / total.clamp(min=1.0)).to(query.dtype)  # an idle row sums to 0
