"""Chooses the shapes for a model on a device."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

from optimum_gen.cache.specs import Latent
from optimum_gen.engine.shapes.base import Shapes
from optimum_gen.engine.shapes.card_pages import CardPageShapes
from optimum_gen.engine.shapes.cpu_pages import CpuPageShapes
from optimum_gen.engine.shapes.slots import SlotShapes
from optimum_gen.errors import InputError
from optimum_gen.options import Options

if TYPE_CHECKING:
    from optimum_gen.devices.base import Device
    from optimum_gen.model.family import Architecture, AttentionKind


def refuse_rewinding(options: Options, architecture: Architecture) -> None:
    if architecture.is_recurrent and options.prompt_lookup_num_tokens:
        raise InputError(
            "prompt_lookup_num_tokens cannot work with this model: its recurrent layers cannot take back a rejected "
            "draft. Drop the option."
        )


def shapes_for(
    options: Options, architecture: Architecture, device: Device | type[Device], most_tokens: int | None = None
) -> Shapes:
    """The shapes for options whose `page_size` is settled. Without `cache_tokens`, a pool holds up to `most_tokens`."""
    refuse_rewinding(options, architecture)
    windows = [kind.window for kind in architecture.layers]
    window = max(filter(None, windows)) if all(windows) else None
    # A prediction head hides the first position from the others.
    needs_mask = options.use_mtp or not all(map(_is_plainly_causal, architecture.layers))
    fields: dict[str, Any] = {
        "reread_length": architecture.reread_length,
        "trained_length": architecture.trained_length,
        "mask_itemsize": 4 if options.precision == "float32" else 2,
        "is_recurrent": architecture.is_recurrent,
        "prompt_window": window if device.walks_pages else None,
        "is_unmasked": device.hides_later_keys and not needs_mask,
    }
    if options.page_size is None:
        return dataclasses.replace(SlotShapes.from_options(options, device.default_prefill_chunk), **fields)

    pool_tokens = options.cache_tokens or most_tokens
    # A reused key must be the one that the sequence would have had, and a counted token must pass the experts.
    reuse_is_exact = not (architecture.trained_length or options.count_expert_load)
    fields |= {
        "max_rows": options.batch_size,
        "prefill_chunk": options.prefill_chunk or device.default_prefill_chunk,
        "max_length": options.max_length,
        "draft_tokens": options.draft_tokens,
        "page_size": options.page_size,
        "window": window,
        "shares_prefixes": reuse_is_exact and options.prefix_caching is not False,
        "most_pages": None if pool_tokens is None else -(-pool_tokens // options.page_size),
        "is_fixed": options.cache_tokens is not None,
    }
    if device.builds_per_shape:
        # Page work takes a few ops a layer, between steps. Graphs that are rationed go to the steps.
        fields["layer_window"] = _layer_window(architecture, options.max_length)
        return CardPageShapes(**fields, captures_page_work=options.max_graphs is None)
    return CpuPageShapes(**fields, walks=device.walks_pages)


def _is_plainly_causal(kind: AttentionKind) -> bool:
    """Whether the layer needs no mask. Sparse attention chooses its keys among those that the mask shows."""
    is_sparse = isinstance(kind.state, Latent) and kind.state.index_width > 0
    return kind.window is None and kind.alibi is None and not is_sparse


def _layer_window(architecture: Architecture, max_length: int | None) -> int | None:
    """The widest window of the layers that get a pool of their own, or None if no sequence would outgrow it."""
    windows = [architecture.layers[index].window or 0 for index in architecture.windowed_layers]
    widest = max(windows, default=None)
    return widest if widest and (max_length is None or widest < max_length) else None
