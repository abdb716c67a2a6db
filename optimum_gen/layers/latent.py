"""Latent attention: a token's keys and values for all heads are linear in one short row, and only that is cached.

The row is the normed latent, then the rotary features that all heads share.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from optimum_gen.cache.pool import Pair
from optimum_gen.devices.overwriting import Writer, overwrite
from optimum_gen.layers.dense_attention import fuse, widened
from optimum_gen.layers.step import Step

EXPANSION = "kv_b_proj"  # from the latent to each head's key, then its value


def equip(attention: Any) -> None:
    """Both forms read the expansion's weight, so once loaded it becomes two plain matrices."""
    getattr(attention, EXPANSION).stays_unquantized = True
    attention.after_load = partial(_cut_expansion, attention)
    attention.weight_writer = partial(_expansion_writer, attention)


def _cut_expansion(attention: Any) -> None:
    to_keys, to_values = _keys_and_values(attention, getattr(attention, EXPANSION).weight)
    delattr(attention, EXPANSION)
    if (packed := attention.kernels.pack_heads(to_keys.mT)) is not None:
        attention.to_keys, attention.to_values = packed, attention.kernels.pack_heads(to_values)
        return
    # Copies, since Gaudi would take a view afresh in every step.
    attention.to_keys, attention.to_values = (
        nn.Parameter(part.clone(memory_format=torch.contiguous_format), requires_grad=False)
        for part in (to_keys, to_values)
    )


def _is_packed(attention: Any) -> bool:
    """Packed matrices serve only the absorbed form. With them it is the faster one for prompts too."""
    return isinstance(attention.to_keys, nn.Module)


def _expansion_writer(attention: Any, name: str) -> Writer | None:
    def write(weight: Tensor) -> None:
        to_keys, to_values = _keys_and_values(attention, weight)
        if _is_packed(attention):
            attention.to_keys.write(to_keys.mT)
            attention.to_values.write(to_values)
        else:
            overwrite(attention.to_keys, to_keys)
            overwrite(attention.to_values, to_values)

    return write if name == f"{EXPANSION}.weight" else None


def _keys_and_values(attention: Any, expansion: Tensor) -> tuple[Tensor, ...]:
    """The expansion's two parts, each [heads, features, rank]."""
    by_head = expansion.reshape(attention.qkv_heads[0], -1, attention.kv_lora_rank)
    return by_head.split((attention.qk_nope_head_dim, attention.v_head_dim), dim=1)


def attend_latent(attention: Any, query: Tensor, latent: Tensor, shared: Tensor, step: Step, pair: Pair) -> Tensor:
    """`query` is [R, T, heads * (plain + rotary)], `latent` [R, T, rank] and `shared` [R, T, rotary]."""
    assert step.rotation is not None
    rows, query_len = step.tokens.shape
    heads, plain_size = attention.qkv_heads[0], attention.qk_nope_head_dim
    query = query.reshape(rows, query_len, heads, -1)
    plain, turned, shared = query[..., :plain_size], query[..., plain_size:], shared[:, :, None]
    turned, shared = (
        attention.kernels.rotate(each, *step.rotation, attention.rotates_neighbours) for each in (turned, shared)
    )
    new = torch.cat((latent, shared[:, :, 0]), dim=-1).flatten(0, 1)
    cached = attention.k_cache(pair[0], new, 0, step, step.mask.shape[-1])
    form = _expanded if not _is_packed(attention) and _should_expand(attention, step) else _absorbed
    return form(attention, plain, turned, cached, step).reshape(rows, query_len, -1)


def _should_expand(attention: Any, step: Step) -> bool:
    """Expanding a cached row costs a product, and then saves a little for each query."""
    (_, plain, rank), value = attention.to_keys.shape, attention.to_values.shape[1]
    saved = step.tokens.shape[1] * (2 * rank - plain - value)
    return attention.fuses_prompts and step.attention.is_dense and saved > rank * (plain + value)


def _absorbed(attention: Any, plain: Tensor, turned: Tensor, cached: Tensor, step: Step) -> Tensor:
    """The queries go into the latent's space and the results come out of it, so all heads read the same rows."""
    rank, is_packed = attention.kv_lora_rank, _is_packed(attention)
    absorbed = attention.to_keys(plain) if is_packed else _by_head(plain, attention.to_keys)
    query = torch.cat((absorbed, turned), dim=-1)
    mixed = step.attention.attend(attention, query.transpose(1, 2), cached, cached[..., :rank], step, may_fuse=False)
    mixed = mixed.transpose(1, 2)
    return attention.to_values(mixed) if is_packed else _by_head(mixed, attention.to_values.transpose(1, 2))


def _by_head(features: Tensor, matrices: Tensor) -> Tensor:
    """[R, T, H, in] through each head's own [in, out]."""
    products = torch.bmm(features.flatten(0, 1).transpose(0, 1), matrices)
    return products.transpose(0, 1).reshape(*features.shape[:3], -1)


def _expanded(attention: Any, plain: Tensor, turned: Tensor, cached: Tensor, step: Step) -> Tensor:
    heads, value_size, rank = attention.to_values.shape
    cached = widened(cached, plain)
    latent, shared = cached[:, 0, :, :rank], cached[..., rank:]
    keys, values = (
        F.linear(latent, matrices.flatten(0, 1)).unflatten(-1, (heads, -1)).transpose(1, 2)
        for matrices in (attention.to_keys, attention.to_values)
    )
    keys = torch.cat((keys, shared.expand(-1, heads, -1, -1)), dim=-1)
    query = torch.cat((plain, turned), dim=-1).transpose(1, 2)
    size = max(keys.shape[-1], value_size)  # fused kernels want one size
    query, keys, values = (
        each if each.shape[-1] == size else F.pad(each, (0, size - each.shape[-1])) for each in (query, keys, values)
    )
    return fuse(attention, query, keys, values, step)[..., :value_size].transpose(1, 2)
