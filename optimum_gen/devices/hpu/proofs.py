"""The comparisons of Gaudi's fused norm, rotary, attention and quantized products with plain ops."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from optimum_gen.devices.hpu.kernels import ATTENTION, FLOAT32_PRODUCT, FLOAT32_SOFTMAX, NORM, ROTARY, HpuKernels
from optimum_gen.devices.hpu.operators import FP8_TOLERANCE, Operators, Random
from optimum_gen.devices.kernels import AttentionSize, Kernels, NormSize, RotarySize, normalize, rotate_heads
from optimum_gen.devices.quantized import QuantizedWeight

FP8_PRODUCT, FOUR_BIT_PRODUCT = "FP8 product", "4-bit product"
ROWS, TOKENS = 2, 8
QUERIES, KEYS = 64, 192  # of a prompt's second chunk
KEY_BIAS = 100.0  # at which scores that are rounded to bfloat16 give a plainly wrong softmax
EPSILON = 1e-5
COMPARED_OUTPUTS = 128  # at each end of a quantized weight. Widening all of a large one on the host would take seconds


def prove_norm(kernels: HpuKernels, size: NormSize) -> None:
    def make_inputs(random: Random) -> list[Tensor]:
        magnitudes = torch.logspace(-3, 2, TOKENS)[:, None]  # the smallest shows whether epsilon is added
        hidden = random(ROWS, TOKENS, size.width) * magnitudes
        return [hidden.to(size.dtype), random(size.width).to(size.dtype)]

    fused, plain = partial(kernels.rms_norm, eps=EPSILON), partial(normalize, eps=EPSILON)
    kernels.operators.prove(NORM, size, fused, plain, make_inputs)


def prove_rotary(kernels: HpuKernels, size: RotarySize) -> None:
    def make_inputs(random: Random) -> list[Tensor]:
        half = random(ROWS, TOKENS, 1, size.width // 2) * torch.pi
        angles = half.repeat_interleave(2, dim=-1) if size.interleaved else torch.cat((half, half), dim=-1)
        return [random(ROWS, TOKENS, size.heads, size.width), angles.cos(), angles.sin()]

    fused, plain = (partial(rotate, interleaved=size.interleaved) for rotate in (kernels.rotate, rotate_heads))
    kernels.operators.prove(ROTARY, size, fused, plain, make_inputs)


def prove_attention(kernels: HpuKernels, size: AttentionSize) -> None:
    """In each form that steps call it: a prompt under a mask, a prompt in the causal mode, and one token."""
    if size.has_large_scores:
        _prove_float32_scores(kernels, size)
    if not (kernels.fuses_prompts or kernels.fuses_attention):
        return
    softmax_mode = "fast" if kernels.fast_softmax else "None"
    _prove_attention(kernels, size, QUERIES, KEYS, softmax_mode, kernels.recomputes)
    if kernels.uses_causal_mode:
        _prove_attention(kernels, size, QUERIES, QUERIES, softmax_mode, kernels.recomputes)
    if kernels.fuses_attention:
        _prove_attention(kernels, size, 1, KEYS, "None", False)


def _prove_float32_scores(kernels: HpuKernels, size: AttentionSize) -> None:
    """The forms that do not round their scores, on keys with a large common part."""
    scale = size.width**-0.5

    def make_inputs(random: Random) -> list[Tensor]:
        query, key, value = (random(ROWS, size.kv_heads, QUERIES, size.width) for _ in range(3))
        return [query, key + KEY_BIAS, value]

    def plain(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return Kernels.attention(kernels, query, key, value, None, scale, "None", False)

    def fused(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return kernels.attention(query, key, value, None, scale, "fp32", kernels.recomputes)

    def weights(query: Tensor, key: Tensor, _: Tensor) -> Tensor:
        scores = query.new_empty(ROWS, size.kv_heads, QUERIES, QUERIES, dtype=torch.float32)
        return torch.softmax(torch.matmul(query, key.transpose(2, 3), out=scores) * scale, dim=-1)

    if kernels.has_float32_product:
        kernels.operators.prove(FLOAT32_PRODUCT, size, weights, weights, make_inputs)
    if kernels.has_float32_softmax and (kernels.fuses_prompts or kernels.fuses_attention):
        kernels.operators.prove(FLOAT32_SOFTMAX, size, fused, plain, make_inputs)


def _prove_attention(
    kernels: HpuKernels, size: AttentionSize, queries: int, keys: int, softmax_mode: str, recompute: bool
) -> None:
    """With as many queries as keys there is no mask, which is the causal mode."""
    settings = size.width**-0.5, softmax_mode, recompute

    def make_inputs(random: Random) -> list[Tensor]:
        query = random(ROWS, size.heads, queries, size.width)
        key, value = (random(ROWS, size.kv_heads, keys, size.width) for _ in range(2))
        if queries == keys:
            return [query, key, value]
        mask = torch.zeros(ROWS, 1, queries, keys, dtype=query.dtype)
        return [query, key, value, mask.masked_fill(random(*mask.shape) > 0, -1e9)]

    def fused(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> Tensor:
        return kernels.attention(query, key, value, mask, *settings)

    def plain(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> Tensor:
        return Kernels.attention(kernels, query, key, value, mask, *settings)

    kernels.operators.prove(ATTENTION, (size, queries, keys, settings), fused, plain, make_inputs)


def product_name(weight: QuantizedWeight) -> str:
    return FOUR_BIT_PRODUCT if weight.bits == 4 else FP8_PRODUCT


def prove_product(operators: Operators, layer: nn.Module, weight: QuantizedWeight, bias: Tensor | None) -> bool:
    """Whether `layer`, which is on the card, multiplies by `weight`, which is on the host."""
    outputs = weight.shape[0]
    inputs = weight.shape[1] if weight.order is None else int(weight.order.max()) + 1
    block = -(-COMPARED_OUTPUTS // weight.rows) * weight.rows
    starts = sorted({0, max(outputs // block - 1, 0) * block})

    def compared(product: Tensor) -> Tensor:
        return torch.cat([product[..., start : start + block] for start in starts], dim=-1)

    def fused(hidden: Tensor) -> Tensor:
        return compared(layer(hidden))

    def plain(hidden: Tensor) -> Tensor:
        rows = torch.cat([weight.some_rows(start, block).widened(torch.float32) for start in starts])
        return F.linear(hidden, rows, None if bias is None else compared(bias.cpu().float()))

    sizes = type(layer).__name__, weight.shape, weight.rows, weight.group
    tolerance = None if weight.bits == 4 else FP8_TOLERANCE
    return operators.prove(
        product_name(weight), sizes, fused, plain, lambda random: [random(ROWS, TOKENS, inputs)], tolerance
    )


def prove_joined_product(operators: Operators, joined: Any, layers: list[Any]) -> None:
    """`joined` is a width that no layer has. It must give what its quantized `layers` do, which are proved already."""

    def plain(hidden: Tensor) -> Tensor:
        on_card = hidden.to(joined.card.dtype).to(joined.codes.device)
        return torch.cat([layer(on_card) for layer in layers], dim=-1)

    name = FP8_PRODUCT if joined.codes.is_floating_point() else FOUR_BIT_PRODUCT
    sizes = type(joined).__name__, joined.codes.shape, joined.scales.shape
    operators.prove(name, sizes, joined, plain, lambda random: [random(ROWS, TOKENS, joined.in_features)])
