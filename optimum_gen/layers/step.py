"""The one argument that tells every layer what to compute."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from optimum_gen.cache.grid import CacheGrid


class Listing(NamedTuple):
    """Whose the N pages of a list are, and where they lie in their texts."""

    owners: Tensor  # [N], rows of the step; R for padding
    readers: Tensor  # [N], the same, but with a real row for padding
    ownership: Tensor  # [R, N], one-hot
    queries: Tensor  # [N, 1, T, 1], positions
    keys: Tensor  # [N, 1, 1, page], positions


class StateRows(NamedTuple):
    """Where each row's recurrent state is, and where it goes."""

    reads: Tensor  # [R]
    writes: Tensor  # [R]
    before: tuple[Tensor, ...] = ()  # for one layer, those rows of each of its buffers


class Step(NamedTuple):
    """R rows of T tokens. Prefill, prompt chunks, decode and scoring differ only in R and T."""

    tokens: Tensor  # [R, T]
    positions: Tensor  # [R, T]
    lengths: Tensor  # [R], of each row's whole text so far, which some RoPE variants depend on
    slots: Tensor | None  # [R]; None when the rows are all the slots, in order
    write_rows: Tensor  # [R * T * KV heads], where new keys and values go in the flat buffers
    mask: Tensor  # [R, 1 or H, T, S], additive; the first S positions of the cache are attended
    logit_index: Tensor | None  # which of the R * T positions reach the output head; None for all
    grid: CacheGrid
    causal: bool = False  # the mask is a plain triangle, so a kernel may do without it
    rotation: tuple[Tensor, Tensor] | None = None  # cos and sin, [R, T, 1, rotary width]
    router_log: list[Tensor] | None = None  # if given, each MoE layer appends its balance loss
    # With a pool of pages, `grid.pages` counts pages and `grid.page_size` is their size.
    page_table: Tensor | None = None  # [R, S / page], if a kernel reads the pages where they lie
    blocks: Tensor | None = None  # otherwise what to gather, as page * KV heads + head
    listing: Listing | None = None  # if that is one list for all rows. The mask is then [N, 1 or H, T, page]
    states: StateRows | None = None  # in a model with recurrent layers
    layer_input: Tensor | None = None  # [R, T, features], in a model whose layers each have an embedding
    first_keys: Tensor | None = None  # [R], where each row's S attended positions begin; None for 0


def masked_value(dtype: torch.dtype) -> float:
    """Finite, because what Gaudi's attention kernel makes of -inf is not known."""
    return max(torch.finfo(dtype).min, -1e9)


def build_step(
    tokens: Tensor,
    positions: Tensor,
    *,
    grid: CacheGrid,
    prefix: int,
    dtype: torch.dtype,
    lengths: Tensor,
    write_positions: Tensor,
    slots: Tensor | None = None,
    logit_index: Tensor | None = None,
    causal: bool = False,
    first_keys: Tensor | None = None,
) -> Step:
    """Work out the mask and the cache rows on the device, so that one graph serves all positions."""
    device = tokens.device
    row_slots = torch.arange(grid.pages, device=device) if slots is None else slots
    heads = row_slots[:, None, None] * grid.kv_heads + torch.arange(grid.kv_heads, device=device)
    write_rows = (heads * grid.page_size + write_positions[:, :, None]).flatten()
    future = _key_positions(prefix, first_keys, device) > positions[:, None, :, None]
    mask = future.to(dtype) * masked_value(dtype)
    return Step(tokens, positions, lengths, slots, write_rows, mask, logit_index, grid, causal, first_keys=first_keys)


def build_paged_step(
    tokens: Tensor,
    positions: Tensor,
    *,
    grid: CacheGrid,
    dtype: torch.dtype,
    lengths: Tensor,
    logit_index: Tensor | None,
    writes: Tensor,
    pages: Tensor,
    owners: Tensor | None,
    starts: Tensor | None,
    walks: bool,
    first_keys: Tensor | None = None,
) -> Step:
    """`writes` are the first KV head's rows. `pages` is a list if it has `owners`, and otherwise a table."""
    rows, heads = len(tokens), torch.arange(grid.kv_heads, device=tokens.device)
    table = pages.view(rows if owners is None else len(pages), -1)
    queries = positions[:, None, :, None]
    keys = _key_positions(table.shape[1] * grid.page_size, first_keys, tokens.device)
    listing = None
    if owners is not None and starts is not None:
        readers = owners.clamp(max=rows - 1)
        queries, keys = queries.index_select(0, readers), starts[:, None, None, None] + keys
        ownership = (torch.arange(rows, device=tokens.device)[:, None] == owners).float()
        listing = Listing(owners, readers, ownership, queries, keys)
    write_rows = (writes[:, :, None] + heads * grid.page_size).flatten()
    mask = (keys > queries).to(dtype) * masked_value(dtype)
    blocks = None if walks else (table[:, None] * grid.kv_heads + heads[:, None]).flatten()
    fields = (tokens, positions, lengths, None, write_rows, mask, logit_index, grid)
    return Step(*fields, page_table=table if walks else None, blocks=blocks, listing=listing, first_keys=first_keys)


def _key_positions(count: int, first_keys: Tensor | None, device: torch.device) -> Tensor:
    """[S], or [R, 1, 1, S] where the rows begin at `first_keys`."""
    keys = torch.arange(count, device=device)
    return keys if first_keys is None else first_keys[:, None, None, None] + keys


def addresses(step: Step, kv_heads: int) -> dict[str, Tensor]:
    """The step's `write_rows`, and its `blocks` if it has them, for buffers with another count of heads."""
    _, old, capacity = step.grid
    heads = torch.arange(kv_heads, device=step.tokens.device)
    first = step.write_rows.view(-1, old)[:, :1]
    fields = {"write_rows": ((first // (old * capacity) * kv_heads + heads) * capacity + first % capacity).flatten()}
    if step.blocks is not None:
        pages = step.blocks.view(len(step.mask), old, -1)[:, :1] // old
        fields["blocks"] = (pages * kv_heads + heads[:, None]).flatten()
    return fields


def real_tokens(step: Step) -> Tensor:
    """[R, T], false for padding and idle rows: those write to a scratch position instead of their own."""
    written = step.write_rows.view(*step.positions.shape, -1)[:, :, 0]
    if step.page_table is None and step.blocks is None:
        return written % step.grid.page_size == step.positions
    return written >= step.grid.page_size  # the scratch page is the first


def mask_positions(step: Step) -> tuple[Tensor, Tensor]:
    """Of the queries and of the keys, in shapes that broadcast to the mask's."""
    if step.listing is not None:
        return step.listing.queries, step.listing.keys
    return step.positions[:, None, :, None], _key_positions(step.mask.shape[-1], step.first_keys, step.mask.device)


def key_distances(step: Step) -> Tensor:
    """How far each attended position lies behind each query: [R, 1, T, S]."""
    queries, keys = mask_positions(step)
    return queries - keys


def with_window(step: Step, window: int | None, chunked: bool = False) -> Step:
    """The step for layers in which a token sees only the last `window` positions, its own included.

    If `chunked`, the text is cut into runs of `window` positions, and a token sees only its own run.
    """
    starts_at_zero = step.listing is None and step.first_keys is None
    if window is None or (starts_at_zero and window >= step.mask.shape[-1]):
        return step
    queries, keys = mask_positions(step)
    is_hidden = keys < queries - queries % window if chunked else queries - keys >= window
    return with_mask(step, step.mask.masked_fill(is_hidden, masked_value(step.mask.dtype)))


def with_mask(step: Step, mask: Tensor) -> Step:
    """The step with a mask that is no plain triangle. torch 2.7 cannot compile `_replace`."""
    changed: dict[str, Any] = {"mask": mask, "causal": False}
    return Step(*[changed.get(name, getattr(step, name)) for name in Step._fields])
