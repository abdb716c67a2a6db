"""The one argument that tells every layer what to compute."""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class CacheGrid(NamedTuple):
    """How the rows of a flat cache buffer are laid out."""

    slots: int
    kv_heads: int
    capacity: int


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
    router_log: list[Tensor] | None = None  # if given, each MoE layer appends its routing probabilities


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
) -> Step:
    """Work out the mask and the cache rows on the device, so that one graph serves all positions."""
    device = tokens.device
    row_slots = torch.arange(grid.slots, device=device) if slots is None else slots
    heads = row_slots[:, None, None] * grid.kv_heads + torch.arange(grid.kv_heads, device=device)
    write_rows = (heads * grid.capacity + write_positions[:, :, None]).flatten()
    future = torch.arange(prefix, device=device) > positions[:, None, :, None]
    mask = future.to(dtype) * masked_value(dtype)
    return Step(tokens, positions, lengths, slots, write_rows, mask, logit_index, grid, causal)


def real_tokens(step: Step) -> Tensor:
    """[R, T], false for padding and idle rows: those write to a scratch position instead of their own."""
    written = step.write_rows.view(*step.positions.shape, -1)[:, :, 0] % step.grid.capacity
    return written == step.positions


def key_distances(step: Step) -> Tensor:
    """How far each attended position lies behind each query: [R, 1, T, S]."""
    return step.positions[:, None, :, None] - torch.arange(step.mask.shape[-1], device=step.mask.device)


def with_window(step: Step, window: int | None) -> Step:
    """The step for layers in which a token sees only the last `window` positions, its own included."""
    if window is None or window >= step.mask.shape[-1]:
        return step
    mask = step.mask.masked_fill(key_distances(step) >= window, masked_value(step.mask.dtype))
    return with_mask(step, mask)


def with_mask(step: Step, mask: Tensor) -> Step:
    """The step with a mask that is no plain triangle. torch 2.7 cannot compile `_replace`."""
    changed: dict[str, Any] = {"mask": mask, "causal": False}
    return Step(*[changed.get(name, getattr(step, name)) for name in Step._fields])
