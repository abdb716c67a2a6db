"""Attention over keys and values of shape [R, KV heads, S, D]: by a device's kernel, or by plain products."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from optimum_gen.layers.step import Step

SINK_FEATURES = 8  # one would do, but kernels like a multiple of 8


def attend_dense(attention: Any, query: Tensor, keys: Tensor, values: Tensor, step: Step, may_fuse: bool) -> Tensor:
    """Attention of `query` [R, H, T, D], in the fastest form that the layer allows."""
    kernels, scale = attention.kernels, attention.score_scale
    if attention.calls_kernel:
        return kernels.attention(
            query, keys, values, step.mask, scale, "None", False, attention.sinks, attention.score_cap
        )
    if may_fuse and (attention.is_fused or (attention.fuses_prompts and query.shape[2] > 1)):
        return fuse(attention, query, keys, values, step)
    return _products(attention, query, widened(keys, query), widened(values, query), step)


def widened(cached: Tensor, query: Tensor) -> Tensor:
    """`cached` in the query's dtype. The tuned CPU path keeps a bfloat16 cache beside float32 activations."""
    return cached.to(query.dtype) if cached.dtype == torch.bfloat16 else cached


def scaled_scores(attention: Any, scores: Tensor) -> Tensor:
    """The products of queries and keys, times the layer's scale and under its cap."""
    scores = scores * attention.score_scale
    if attention.score_cap is None:
        return scores
    return torch.tanh(scores / attention.score_cap) * attention.score_cap


def masked_scores(attention: Any, grouped: Tensor, keys: Tensor, mask: Tensor, shape: tuple[int, ...]) -> Tensor:
    """The float32 scores of queries that are `grouped` by KV head, in the `shape` that a float32 `mask` fits."""
    scores = _score_product(attention, grouped, keys).reshape(shape)
    if attention.score_cap is None:
        return torch.add(mask, scores, alpha=attention.score_scale)  # widens, scales and masks in one op
    return scaled_scores(attention, scores.float()) + mask


def _score_product(attention: Any, grouped: Tensor, keys: Tensor) -> Tensor:
    product: Any = attention.matmul_qk if attention.has_product_modules else torch.matmul
    if not (attention.has_large_scores and attention.kernels.has_float32_product):
        return product(grouped, keys.transpose(-2, -1))
    scores = grouped.new_empty(*grouped.shape[:-1], keys.shape[-2], dtype=torch.float32)
    return product(grouped, keys.transpose(-2, -1), out=scores)


def value_product(attention: Any, weights: Tensor, values: Tensor) -> Tensor:
    return attention.matmul_av(weights, values) if attention.has_product_modules else torch.matmul(weights, values)


def fuse(attention: Any, query: Tensor, keys: Tensor, values: Tensor, step: Step) -> Tensor:
    """Attention by the device's fused kernel."""
    kernels = attention.kernels
    is_prompt = query.shape[2] > 1
    size = values.shape[-1]
    # Padding is on the right, where the triangle already hides it from every real token.
    causal = kernels.uses_causal_mode and step.causal and attention.sinks is None
    softmax_mode = "fast" if is_prompt and kernels.fast_softmax else "None"
    if attention.has_large_scores and kernels.has_float32_softmax:
        softmax_mode = "fp32"
    mask = None if causal else step.mask
    recompute = is_prompt and kernels.recomputes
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
    rows, heads, query_len, head_dim = query.shape
    kv_heads, context_len = keys.shape[1:3]
    # The query heads of one KV head become rows of one product, so keys and values are not repeated.
    grouped = query.reshape(rows, kv_heads, -1, head_dim)
    scores = _score_product(attention, grouped, keys).reshape(rows, heads, query_len, context_len)
    scores = scaled_scores(attention, scores)
    softmax_dtype = torch.float32 if attention.kernels.softmax_in_float32 else scores.dtype
    scores = scores + step.mask
    if attention.sinks is not None:
        sinks = attention.sinks.to(softmax_dtype)[:, None, None].expand(rows, -1, query_len, -1)
        scores = torch.cat((scores.to(softmax_dtype), sinks), dim=-1)
    weights = torch.softmax(scores, dim=-1, dtype=softmax_dtype).to(query.dtype)
    if attention.sinks is not None:
        weights = weights[..., :context_len]
    return attention.matmul_av(weights.reshape(rows, kv_heads, -1, context_len), values).reshape(
        rows, heads, query_len, -1
    )
