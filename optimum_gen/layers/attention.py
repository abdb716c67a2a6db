"""Attention over the cache, for every family.

Products, cache writes and the fused call go through child modules, because Intel Neural Compressor quantizes
modules by class name. The children are named as in the measurement files that optimum-habana wrote.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from optimum_gen.cache.pool import Pair
from optimum_gen.devices.kernels import Kernels
from optimum_gen.layers.kv_cache import KVCache, PlainCache
from optimum_gen.layers.rotary import rotate
from optimum_gen.layers.step import Step
from optimum_gen.parallel.plan import Shard


class Matmul(nn.Module):
    """A product of two activations, as a module that FP8 can quantize."""

    def forward(self, input: Tensor, other: Tensor, out: Tensor | None = None) -> Tensor:
        return torch.matmul(input, other) if out is None else torch.matmul(input, other, out=out)


class ModuleFusedSDPA(nn.Module):
    """The device's fused attention, called as Gaudi's FusedSDPA is."""

    def __init__(self, kernels: Kernels) -> None:
        super().__init__()
        self.kernels = kernels

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None,
        dropout_p: float,
        is_causal: bool,
        scale: float,
        softmax_mode: str,
        recompute: bool,
        valid_seq_len: Tensor | None,
        seq_padding_type: str,
    ) -> Tensor:
        return self.kernels.attention(query, key, value, attn_mask, scale, softmax_mode, recompute)


def equip(
    attention: Any,
    kernels: Kernels,
    *,
    shard: Shard,
    scale: float,
    softcap: float | None,
    interleaved: bool,
    caches: Collection[str] = ("k_cache", "v_cache"),
    is_shared: bool = False,
    has_large_scores: bool = False,
) -> None:
    """Give a family's attention module what `attend` needs. Other layers read the `caches` of a shared one."""
    attention.kernels, attention.head_dim = kernels, shard.head_dim
    attention.qkv_heads = (len(shard.own_heads), len(shard.own_kv_heads), len(shard.own_kv_heads))
    attention.score_scale, attention.score_cap, attention.rotates_neighbours = scale, softcap, interleaved
    attention.has_large_scores = has_large_scores
    for name in caches:
        attention.add_module(name, PlainCache() if is_shared else KVCache())
    if hasattr(attention, "sinks"):  # a logit for each head, which joins the softmax and has no value
        attention.float32_names = ("sinks",)
    else:
        attention.sinks = None
    # Most fused kernels take sinks or a latent only through a copy of the cache, which no single token repays.
    is_usual = attention.sinks is None and ("k_cache" in caches) == ("v_cache" in caches)
    attention.calls_kernel = kernels.takes_sinks_and_latents and not (is_usual and softcap is None)
    attention.is_fused = kernels.fuses_attention and softcap is None and is_usual  # fused kernels cannot cap scores
    may_fuse_prompts = (kernels.fuses_attention or kernels.fuses_prompts) and softcap is None
    attention.fuses_prompts = attention.is_fused if kernels.keeps_one_attention else may_fuse_prompts
    if attention.fuses_prompts:
        attention.fused_scaled_dot_product_attention = ModuleFusedSDPA(kernels)
    # Decoding over pages is never fused, and FP8 reaches its products only if they are modules.
    attention.has_product_modules = not attention.is_fused or kernels.has_pages
    if attention.has_product_modules:
        attention.matmul_qk, attention.matmul_av = Matmul(), Matmul()


def split_qkv(attention: Any, fused: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Query, key and value, each [R, T, heads, D], from the output of a fused projection."""
    query, key, value = per_head(attention, fused).split(attention.qkv_heads, dim=2)
    return query, key, value


def per_head(attention: Any, projected: Tensor) -> Tensor:
    """[R, T, heads, D], for a norm that applies to each head."""
    return projected.reshape(*projected.shape[:2], -1, attention.head_dim)


def rotated(attention: Any, projected: Tensor, step: Step) -> Tensor:
    """[R, T, heads, D], turned by the layer's RoPE if it has any."""
    heads = per_head(attention, projected)
    if step.rotation is None:
        return heads
    return rotate(attention.kernels, heads, step.rotation, attention.rotates_neighbours)


def attend(
    attention: Any, query: Tensor, key: Tensor, value: Tensor, step: Step, pair: Pair, *, is_rotated: bool = False
) -> Tensor:
    """Rotate, write the cache and attend. The projections are [R, T, heads * D] or [R, T, heads, D]."""
    rows, query_len = step.tokens.shape
    head_dim, context_len = attention.head_dim, step.mask.shape[-1]
    if not is_rotated:
        query, key = rotated(attention, query, step), rotated(attention, key, step)
    keys = attention.k_cache(pair[0], key.reshape(-1, head_dim), 0, step, context_len)
    values = attention.v_cache(pair[1], value.reshape(-1, head_dim), 0, step, context_len)
    query = per_head(attention, query).transpose(1, 2)
    mixed = step.attention.attend(attention, query, keys, values, step, may_fuse=True)
    return mixed.transpose(1, 2).reshape(rows, query_len, -1)


def attend_shared(attention: Any, query: Tensor, step: Step, pair: Pair) -> Tensor:
    """`attend` for a layer that keeps nothing: `pair` is an earlier layer's, which has written this step already."""
    query = rotated(attention, query, step)
    keys, values = (step.attention.context(buffer, step) for buffer in pair)
    mixed = step.attention.attend(attention, query.transpose(1, 2), keys, values, step, may_fuse=True)
    return mixed.transpose(1, 2).flatten(2)
