"""Sparse attention: a small indexer scores every earlier token, and a query attends only to the best `index_topk`.

The choice becomes a mask, so shapes stay fixed and every attention path serves. The indexer is whole on every rank.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from optimum_gen.cache.pool import Pair
from optimum_gen.devices.kernels import rotate_heads
from optimum_gen.layers.backends.in_place import InPlaceAttention
from optimum_gen.layers.backends.page_list import LOWEST, ListAttention
from optimum_gen.layers.backends.page_table import WalkedPageTableAttention
from optimum_gen.layers.kv_cache import PlainCache
from optimum_gen.layers.step import Step, masked_value, with_mask

QUERIES_AT_ONCE = 2048  # a row's tokens times heads. All heads' scores of a long chunk would not fit a card
TIE_BREAK = 1e-30  # times a position


def equip(attention: Any) -> None:
    """Rounding would choose other tokens, so FP8 reaches neither the indexer's keys nor its weights for the heads."""
    attention.index_cache = PlainCache()
    vars(attention.indexer.weights_proj).update(stays_unquantized=True, float32_names=("weight",))


def select_tokens(
    attention: Any, hidden: Tensor, query_latent: Tensor, step: Step, pair: Pair, *, interleaved: bool
) -> Step:
    """Write the indexer's keys, and return the step whose mask hides all tokens but the chosen ones."""
    indexer, backend = attention.indexer, step.attention
    key = _rotated(indexer.k_norm(indexer.wk(hidden))[:, :, None], step, interleaved)
    keys = attention.index_cache(pair[1], key.flatten(0, 2), 0, step, step.mask.shape[-1])
    if backend.is_within(indexer.index_topk, step):
        return step

    query = indexer.wq_b(query_latent).reshape(*step.tokens.shape, indexer.n_heads, -1)
    query = _rotated(query, step, interleaved).float()
    weights = indexer.weights_proj(hidden.float())  # transformers' constant factors change no order
    if isinstance(backend, ListAttention):
        is_dropped = _dropped_from_list(backend, query, weights, keys[:, 0], indexer.index_topk, step)
    else:
        if isinstance(backend, WalkedPageTableAttention):
            keys = keys.view(step.grid.pages, -1).index_select(0, backend.page_table.flatten())
        keys = keys.reshape(len(query), -1, query.shape[-1])
        scores = _ranked(_scores(query, weights, keys)[:, None], step)
        is_dropped = scores < _least_kept(scores, indexer.index_topk)
    return with_mask(step, step.mask.masked_fill(is_dropped, masked_value(step.mask.dtype)))


def _rotated(heads: Tensor, step: Step, interleaved: bool) -> Tensor:
    """The step's tables turn neighbours. Halves are reordered to fit them, which changes no query's score of a key."""
    assert step.rotation is not None
    width = step.rotation[0].shape[-1]
    turned = heads[..., :width]
    if not interleaved:
        turned = torch.stack(turned.chunk(2, dim=-1), dim=-1).flatten(-2)
    return torch.cat((rotate_heads(turned, *step.rotation, interleaved=True), heads[..., width:]), dim=-1)


def _scores(query: Tensor, weights: Tensor, keys: Tensor) -> Tensor:
    """[N, T, S] in float32, from `query` [N, T, heads, D], `weights` [N, T, heads] and `keys` [N, S, D]."""
    count, query_len, heads, width = query.shape
    keys, at_once = keys.float().transpose(1, 2), max(QUERIES_AT_ONCE // query_len, 1)

    def of_heads(first: int) -> Tensor:
        some = slice(first, first + at_once)
        products = torch.bmm(query[:, :, some].reshape(count, -1, width), keys)
        by_head = F.relu(products).reshape(count, query_len, -1, keys.shape[2])
        return (by_head * weights[:, :, some, None]).sum(2)

    total = of_heads(0)
    for first in range(at_once, heads, at_once):
        total = total + of_heads(first)
    return total


def _ranked(scores: Tensor, step: Step) -> Tensor:
    """`scores`, in the mask's shape, with hidden tokens last. Of those that no head scores, the earliest come first."""
    _, key_positions = step.attention.mask_positions(step)
    scores = torch.where(scores == 0, key_positions.float() * -TIE_BREAK, scores)
    return scores.masked_fill(step.mask < 0, LOWEST)


def _least_kept(scores: Tensor, count: int) -> Tensor:
    return scores.topk(min(count, scores.shape[-1]), dim=-1).values[..., -1:]


def _dropped_from_list(
    backend: ListAttention, query: Tensor, weights: Tensor, keys: Tensor, count: int, step: Step
) -> Tensor:
    """For `keys` [N, page size, D]. A page is scored for its owner, whose best are found over all its pages."""
    rows, query_len = step.tokens.shape
    num_pages, page_size, width = keys.shape
    owners = backend.query_rows
    scores = _scores(query.index_select(0, owners), weights.index_select(0, owners), keys)
    readers = None
    if isinstance(backend, InPlaceAttention) and backend.shared_pages is not None:
        readers = backend.readers
        shared_keys = keys.index_select(0, backend.shared_pages).reshape(1, -1, width)
        shared = _scores(query.flatten(0, 1)[None], weights.flatten(0, 1)[None], shared_keys)
        scores = torch.cat((scores, shared.reshape(rows, query_len, -1, page_size).transpose(1, 2).flatten(0, 1)))
    scores = _ranked(scores[:, None], step)[:, 0]  # [lines of the mask, T, page size]

    # A page that is not the row's may hold anything, NaN included.
    by_row = torch.where(backend.ownership[:, :, None, None], scores[:num_pages], LOWEST)
    if readers is not None:
        shared = torch.where(readers[..., None], scores[num_pages:].unflatten(0, (rows, -1)), LOWEST)
        by_row = torch.cat((by_row, shared), dim=1)
    least = _least_kept(by_row.transpose(1, 2).flatten(2), count)  # [R, T, 1]
    by_line = least.index_select(0, owners)
    if readers is not None:
        by_line = torch.cat((by_line, least[:, None].expand(-1, readers.shape[1], -1, -1).flatten(0, 1)))
    return (scores < by_line)[:, None]
