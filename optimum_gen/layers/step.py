"""The one argument that tells every layer what to compute."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from optimum_gen.cache.grid import CacheGrid

if TYPE_CHECKING:
    from optimum_gen.layers.backends import AttentionBackend


class StateRows(NamedTuple):
    """Where each row's recurrent state is, and where it goes."""

    reads: Tensor  # [R]
    writes: Tensor  # [R]
    before: tuple[Tensor, ...] = ()  # for one layer, those rows of each of its buffers
    # If the matrices are advanced where they lie, at `writes`: for each row of their buffer, the step's row, or R.
    owners: Tensor | None = None


class ImageRows(NamedTuple):
    """The vision encoder's features for a step's tokens. Those of text are zeros."""

    is_image: Tensor  # [R, T, 1]
    features: tuple[Tensor, ...]  # each [R, T, hidden]: the embeddings, then what is added behind the first layers


class Step(NamedTuple):
    """R rows of T tokens. Prefill, prompt chunks, decode and scoring differ only in R and T."""

    tokens: Tensor  # [R, T]
    positions: Tensor  # [R, T]
    lengths: Tensor  # [R], of each row's whole sequence so far, which some RoPE variants depend on
    attention: AttentionBackend  # where the step's keys and values are, and how they are attended to
    mask: Tensor  # [R, 1 or H, T, S], additive, over the S attended positions; a page list has a row for each page
    logit_index: Tensor | None  # which of the R * T positions reach the output head; None for all
    grid: CacheGrid
    causal: bool = False  # the mask is a plain triangle, so a kernel may do without it
    rotation: tuple[Tensor, Tensor] | None = None  # cos and sin, [R, T, 1, rotary width]
    router_log: list[Tensor] | None = None  # if given, each MoE layer appends its balance loss
    states: StateRows | None = None  # in a model with recurrent layers
    layer_input: Tensor | None = None  # [R, T, features], in a model whose layers each have an embedding
    windowed: Step | None = None  # the same step for the windowed layers, where those have a pool of their own
    images: ImageRows | None = None
    # Under M-RoPE, what RoPE takes for `positions`: [R, T], or [R, T, rotary width] where the features differ.
    rotary_positions: Tensor | None = None
    last_keys: Tensor | None = None  # [R, T], the last position that each token sees, if that can be a later one


def masked_value(dtype: torch.dtype) -> float:
    """What a mask adds to a hidden score. It is finite, since what Gaudi's kernel makes of -inf is not known."""
    return max(torch.finfo(dtype).min, -1e9)


def real_tokens(step: Step) -> Tensor:
    """[R, T], false for padding and idle rows: those write to a scratch position instead of their own."""
    written = step.attention.write_rows.view(*step.positions.shape, -1)[:, :, 0]
    return step.attention.is_real(written, step)


def key_distances(step: Step) -> Tensor:
    """How far each attended position lies behind each query: [R, 1, T, S]."""
    queries, keys = step.attention.mask_positions(step)
    return queries - keys


def with_window(step: Step, window: int | None, chunked: bool = False) -> Step:
    """The step for layers in which a token sees only the last `window` positions, its own included.

    If `chunked`, the sequence is cut into runs of `window` positions, and a token sees only its own run.
    """
    if window is None or step.attention.is_within(window, step):
        return step
    queries, keys = step.attention.mask_positions(step)
    is_hidden = keys < queries - queries % window if chunked else queries - keys >= window
    return with_mask(step, step.mask.masked_fill(is_hidden, masked_value(step.mask.dtype)))


def with_mask(step: Step, mask: Tensor) -> Step:
    """The step with a mask that is no plain triangle. torch 2.7 cannot compile `_replace`."""
    changed: dict[str, Any] = {"mask": mask, "causal": False}
    return Step(*[changed.get(name, getattr(step, name)) for name in Step._fields])
