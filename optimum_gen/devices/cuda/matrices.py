"""Products of a few rows with a plain or quantized matrix, or with chosen ones from a stack of matrices.

They are written as sums, which the compiler fuses with gathering and widening, so that no wide weight is stored.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from optimum_gen.devices.cuda.compiling import can_compile, compiled, varying
from optimum_gen.devices.quantized import QuantizedWeight

WORTH_COMPILING = 2**19  # weights. A smaller matrix costs little however it is multiplied
TUNES = True  # the block sizes of the products' kernels, which adds a second or two to compiling each
WORD_BITS = 32

Weight = Tensor | QuantizedWeight


def is_worth_compiling(outputs: int, inputs: int) -> bool:
    return outputs * inputs >= WORTH_COMPILING and can_compile()


def fused(function: Callable[..., Tensor], shape: tuple[int, ...], tunes: bool = False) -> Callable[..., Tensor]:
    """`function`, compiled if a matrix of this shape repays that."""
    return compiled(function, tunes) if is_worth_compiling(*shape) else function


def widen(weight: Weight, dtype: torch.dtype) -> Tensor:
    """The plain weight, in one pass over the codes."""
    return weight if isinstance(weight, Tensor) else fused(QuantizedWeight.dequantize, weight.shape)(weight, dtype)


def multiply_few(hidden: Tensor, weight: Weight, count: int = 1, chosen: Tensor | None = None) -> Tensor:
    """`hidden` [N, inputs] times `weight`, which is read once for each row.

    With `chosen`, `weight` is `count` matrices one below another, and row n meets matrix `chosen[n]`.
    """
    words = _words(weight)
    lanes = 1 if isinstance(weight, Tensor) or words is None else WORD_BITS // weight.bits
    by_lane = hidden.unflatten(1, (-1, lanes)).transpose(1, 2).contiguous()
    chosen = None if chosen is None else varying(chosen, 0)
    return fused(_sum_of_products, weight.shape, TUNES)(varying(by_lane, 0), weight, words, count, chosen)


def _sum_of_products(
    by_lane: Tensor, weight: Weight, words: Tensor | None, count: int, chosen: Tensor | None
) -> Tensor:
    products = []
    for index, lane in enumerate(_lanes(weight, words)):
        own = lane if chosen is None else _gathered(lane, count, chosen)
        wide = own.float() if isinstance(own, Tensor) else own.dequantize(torch.float32)
        matrices = wide.unflatten(0, (1 if chosen is None else len(chosen), -1))
        products.append(matrices * by_lane[:, None, index].float())
    return sum(products[1:], products[0]).sum(-1).to(by_lane.dtype)


def _gathered(stack: Weight, count: int, chosen: Tensor) -> Weight:
    def take(rows: Tensor) -> Tensor:
        return rows.unflatten(0, (count, -1))[chosen].flatten(0, 1)

    if isinstance(stack, Tensor):
        return take(stack)
    zeros = stack.zeros if isinstance(stack.zeros, int) else take(stack.zeros)
    row_scales = None if stack.row_scales is None else take(stack.row_scales)
    return replace(stack, codes=take(stack.codes), scales=take(stack.scales), zeros=zeros, row_scales=row_scales)


def _words(weight: Weight) -> Tensor | None:
    """The codes as words, if no word spans two groups. A GPU reads these much faster than single bytes."""
    if isinstance(weight, Tensor):
        return None
    per_word = WORD_BITS // weight.bits
    return None if weight.group % per_word or weight.shape[1] % per_word else weight.codes.view(torch.int32)


def _lanes(weight: Weight, words: Tensor | None) -> list[Weight]:
    """With n codes in a word, n weights, of which lane i has the columns i, i + n and so on."""
    if isinstance(weight, Tensor) or words is None:
        return [weight]
    lanes: list[Weight] = []
    for shift in range(0, WORD_BITS, weight.bits):
        codes = ((words >> shift) & (2**weight.bits - 1)).to(torch.uint8)
        codes = codes.view(torch.int8 if weight.bits == 4 else weight.codes.dtype)
        lanes.append(replace(weight, codes=codes, group=weight.group * weight.bits // WORD_BITS))
    return lanes
