"""Attention over the cache, for every family.

Products, cache writes and the fused call go through child modules, because Intel Neural Compressor quantizes
modules by class name. The children are named as in the measurement files that optimum-habana wrote.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from optimum_gen.cache.pool import KVCache, Pair, PlainCache, attended
from optimum_gen.devices.kernels import Kernels
from optimum_gen.layers.paged import attend_listed
from optimum_gen.layers.rotary import rotate
from optimum_gen.layers.step import Step
from optimum_gen.parallel.plan import Shard

SINK_FEATURES = 8  # one would do, but kernels like a multiple of 8


class Matmul(nn.Module):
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
) -> None:
    """Give a family's attention module what `attend` needs. Other layers read the `caches` of a shared one."""
    attention.kernels, attention.head_dim = kernels, shard.head_dim
    attention.qkv_heads = (len(shard.own_heads), len(shard.own_kv_heads), len(shard.own_kv_heads))
    attention.score_scale, attention.score_cap, attention.rotates_neighbours = scale, softcap, interleaved
    for name in caches:
        attention.add_module(name, PlainCache() if is_shared else KVCache())
    if hasattr(attention, "sinks"):  # a logit for each head, which joins the softmax and has no value
        attention.float32_names = ("sinks",)
    else:
        attention.sinks = None
    # Most fused kernels take sinks or a latent only through a copy of the cache, which no single token repays.
    is_usual = attention.sinks is None and set(caches) != {"k_cache"}
    attention.calls_kernel = kernels.takes_sinks_and_latents and not (is_usual and softcap is None)
    attention.is_fused = kernels.fuses_attention and softcap is None and is_usual  # fused kernels cannot cap scores
    may_fuse_prompts = (kernels.fuses_attention or kernels.fuses_prompts) and softcap is None
    attention.fuses_prompts = attention.is_fused if kernels.keeps_one_attention else may_fuse_prompts
    if attention.fuses_prompts:
        attention.fused_scaled_dot_product_attention = ModuleFusedSDPA(kernels)
    if not attention.is_fused:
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
    rows, width = step.tokens.shape
    head_dim, prefix = attention.head_dim, step.mask.shape[-1]
    if not is_rotated:
        query, key = rotated(attention, query, step), rotated(attention, key, step)
    keys = attention.k_cache(pair[0], key.reshape(-1, head_dim), 0, step, prefix)
    values = attention.v_cache(pair[1], value.reshape(-1, head_dim), 0, step, prefix)
    query = per_head(attention, query).transpose(1, 2)
    return mix(attention, query, keys, values, step).transpose(1, 2).reshape(rows, width, -1)


def attend_shared(attention: Any, query: Tensor, step: Step, pair: Pair) -> Tensor:
    """`attend` for a layer that keeps nothing: `pair` is an earlier layer's, which has written this step already."""
    query = rotated(attention, query, step)
    keys, values = (attended(buffer, step, step.mask.shape[-1]) for buffer in pair)
    return mix(attention, query.transpose(1, 2), keys, values, step).transpose(1, 2).flatten(2)


def mix(attention: Any, query: Tensor, keys: Tensor, values: Tensor, step: Step, may_fuse: bool = True) -> Tensor:
    """`query` [R, H, T, D] over what the cache gave back. Without `may_fuse`, values may be narrower than keys."""
    kernels, scale = attention.kernels, attention.score_scale
    if step.page_table is not None:
        return kernels.walk_pages(query, keys, values, step, scale, attention.sinks, attention.score_cap)
    if step.listing is not None:
        return attend_listed(attention, query, widened(keys, query), widened(values, query), step.mask, step.listing)
    if attention.calls_kernel:
        return kernels.attention(
            query, keys, values, step.mask, scale, "None", False, attention.sinks, attention.score_cap
        )
    if may_fuse and (attention.is_fused or (attention.fuses_prompts and query.shape[2] > 1)):
        return fuse(attention, query, keys, values, step)
    return _products(attention, query, widened(keys, query), widened(values, query), step)


def widened(cached: Tensor, query: Tensor) -> Tensor:
    """For plain torch, where the tuned CPU path keeps a bfloat16 cache beside float32 activations."""
    return cached.to(query.dtype) if cached.dtype == torch.bfloat16 else cached


def fuse(attention: Any, query: Tensor, keys: Tensor, values: Tensor, step: Step) -> Tensor:
    kernels, is_prompt, size = attention.kernels, query.shape[2] > 1, values.shape[-1]
    # Padding is on the right, where the triangle already hides it from every real token.
    causal = kernels.uses_causal_mode and step.causal and attention.sinks is None
    softmax_mode = "fast" if is_prompt and kernels.fast_softmax else "None"
    mask, recompute = None if causal else step.mask, is_prompt and kernels.recomputes
    if attention.sinks is not None:
        query, keys, values = _with_sink_key(attention, query, keys, values)
        mask = F.pad(step.mask, (0, 1))
    mixed = attention.fused_scaled_dot_product_attention(
        query, keys, values, mask, 0.0, causal, attention.score_scale, softmax_mode, recompute, None, "None"
    )
    return mixed if attention.sinks is None else mixed[..., :size]


def _with_sink_key(attention: Any, query: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A sink is the score of one more key, whose value is zero. So any fused kernel serves, with one mask for all.

    Each query gets its head's sink as a new feature, which only the new key has.
    """
    size = query.shape[-1]
    sinks = F.pad(attention.sinks.to(query.dtype)[:, None, None], (0, SINK_FEATURES - 1))
    query = torch.cat((query, sinks.expand(*query.shape[:3], -1)), dim=-1)
    new_key = F.pad(keys.new_full((*keys.shape[:2], 1, 1), 1 / attention.score_scale), (size, SINK_FEATURES - 1))
    keys = torch.cat((F.pad(keys, (0, SINK_FEATURES)), new_key), dim=2)
    return query, keys, F.pad(values, (0, SINK_FEATURES, 0, 1))


def _products(attention: Any, query: Tensor, keys: Tensor, values: Tensor, step: Step) -> Tensor:
    rows, heads, width, head_dim = query.shape
    kv_heads, prefix = keys.shape[1:3]
    # The query heads of one KV head become rows of one product, so keys and values are not repeated.
    grouped = query.reshape(rows, kv_heads, -1, head_dim)
    scores = attention.matmul_qk(grouped, keys.transpose(2, 3)).reshape(rows, heads, width, prefix)
    scores = scores * attention.score_scale
    if attention.score_cap is not None:
        scores = torch.tanh(scores / attention.score_cap) * attention.score_cap
    softmax_dtype = torch.float32 if attention.kernels.softmax_in_float32 else scores.dtype
    scores = scores + step.mask
    if attention.sinks is not None:
        sinks = attention.sinks.to(softmax_dtype)[:, None, None].expand(rows, -1, width, -1)
        scores = torch.cat((scores.to(softmax_dtype), sinks), dim=-1)
    weights = torch.softmax(scores, dim=-1, dtype=softmax_dtype).to(query.dtype)
    if attention.sinks is not None:
        weights = weights[..., :prefix]
    return attention.matmul_av(weights.reshape(rows, kv_heads, -1, prefix), values).reshape(rows, heads, width, -1)
