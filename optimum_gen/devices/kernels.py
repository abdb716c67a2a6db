"""The operations that a device may do better than plain torch, in plain torch."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from optimum_gen.options import Options


class NormSize(NamedTuple):
    width: int
    dtype: torch.dtype


class RotarySize(NamedTuple):
    heads: int
    width: int
    interleaved: bool


class AttentionSize(NamedTuple):
    heads: int
    kv_heads: int
    width: int
    has_large_scores: bool = False


class KernelSizes(NamedTuple):
    """The sizes at which one rank's part of a model calls the kernels."""

    norms: set[NormSize]
    rotaries: set[RotarySize]
    attentions: set[AttentionSize]


class Kernels:
    """Chosen once, when a model is patched, so that no speed flag is an argument of a `forward`."""

    def __init__(self, options: Options) -> None:
        self.fuses_attention = bool(options.use_flash_attention)
        self.fuses_prompts = False  # steps of several tokens are fused even without `fuses_attention`
        self.keeps_one_attention = False  # for prompts and decoding alike, where each form would round differently
        self.has_pages = False  # so decode steps take plain products, whatever else is fused
        self.takes_sinks_and_latents = False  # `attention` does, with values inside the keys, and caps scores
        self.sampling: Any = None  # the device's own versions of the sampler's functions
        self.advance_states: Callable[..., Tensor] | None = None  # a recurrent layer's scan, on states in the cache
        self.uses_causal_mode = options.flash_attention_causal_mask
        self.recomputes = options.flash_attention_recompute
        self.fast_softmax = options.flash_attention_fast_softmax and options.dtype == "bfloat16"
        self.softmax_in_float32 = not options.attn_softmax_bf16
        self.keeps_shapes_static = options.wants_graphs  # so no size may depend on a tensor's values

    @property
    def has_float32_product(self) -> bool:
        """Whether a product of bfloat16 operands keeps its float32 sums, if its `out` has that dtype."""
        return False

    @property
    def has_float32_softmax(self) -> bool:
        """Whether `attention` takes the softmax mode "fp32", in which it does not round the scores."""
        return False

    def rms_norm(self, hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
        return normalize(hidden, weight, eps)

    def rotate(self, heads: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
        """Rotary embedding of `heads` [R, T, H, D] by tables [R, T, 1, D]."""
        return rotate_heads(heads, cos, sin, interleaved)

    def attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None,
        scale: float,
        softmax_mode: str,
        recompute: bool,
    ) -> Tensor:
        """Fused attention of `query` [R, H, T, D] over [R, KV heads, S, D]. Without a mask it is causal."""
        return F.scaled_dot_product_attention(
            query, key, value, mask, is_causal=mask is None, scale=scale, enable_gqa=True
        )

    def pack_heads(self, weights: Tensor) -> Any:
        """The device's own module for [heads, outputs, inputs], in which each head has its matrix. Most have none."""
        return None

    def silu(self, hidden: Tensor) -> Tensor:
        return F.silu(hidden)

    def convolve(self, window: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """SiLU of a causal convolution by `weight` [channels, taps], over `window` [R, taps - 1 + T, channels]."""
        taps = weight.T
        query_len = window.shape[1] - len(taps) + 1
        if query_len == 1:
            total = (window * taps).sum(1, keepdim=True)
        else:
            total = window[:, :query_len] * taps[0]
            for tap in range(1, len(taps)):
                total = total + window[:, tap : tap + query_len] * taps[tap]
        return F.silu(total if bias is None else total + bias)

    def experts(self, block: Any, hidden: Tensor, routing: Tensor, weights: Tensor) -> Tensor:
        """For `hidden` [tokens, D], the sum of `block`'s own experts among `routing` [tokens, k], times `weights`."""
        mix = _mix_every_expert if self.keeps_shapes_static else _mix_chosen_experts
        return mix(block, hidden, routing, weights)

    def add_adapters(
        self, output: Tensor, hidden: Tensor, down: Tensor, up: Tensor, owners: Tensor, rows: Tensor
    ) -> Tensor:
        """`output`, which it may overwrite, plus `hidden @ down.T @ up` over the ranks that each row's adapter owns."""
        return add_own_ranks(output, F.linear(hidden, down), up, owners, rows)


def normalize(hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
    """RMS normalization, rounded where transformers rounds it."""
    wide = hidden.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)).to(hidden.dtype)


def rotate_heads(heads: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Turn each pair of features: neighbours if `interleaved`, and otherwise one from each half of a head."""
    if interleaved:
        turned = torch.stack((-heads[..., 1::2], heads[..., ::2]), dim=-1).flatten(-2)
    else:
        first, second = heads.chunk(2, dim=-1)
        turned = torch.cat((-second, first), dim=-1)
    return heads * cos + turned * sin


def add_own_ranks(output: Tensor, low: Tensor, up: Tensor, owners: Tensor, rows: Tensor) -> Tensor:
    """Another adapter may overflow on a row, so its ranks are overwritten: a factor of zero would leave NaN."""
    own = low.reshape(rows.shape[0], -1, owners.shape[0]).masked_fill(rows[:, None, None] != owners, 0)
    return output + (own @ up).view(output.shape)


def _mix_every_expert(block: Any, hidden: Tensor, routing: Tensor, weights: Tensor) -> Tensor:
    total = torch.zeros_like(hidden, dtype=torch.float32)
    for index in block.experts_range:
        weight = (weights * (routing == index)).sum(-1, keepdim=True)
        # An expert may overflow on a token that did not choose it, and a weight of zero would not cancel that.
        total = total + (block.experts[index](hidden) * weight).masked_fill(weight == 0, 0)
    return total.to(hidden.dtype)


def _mix_chosen_experts(block: Any, hidden: Tensor, routing: Tensor, weights: Tensor) -> Tensor:
    total = torch.zeros_like(hidden, dtype=torch.float32)
    for index in sorted(set(routing.flatten().tolist()).intersection(block.experts_range)):
        tokens, choices = (routing == index).nonzero(as_tuple=True)
        total.index_add_(0, tokens, block.experts[index](hidden[tokens]).float() * weights[tokens, choices, None])
    return total.to(hidden.dtype)
