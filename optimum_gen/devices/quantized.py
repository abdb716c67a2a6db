"""A quantized weight, in the one form that every format is read into and every device starts from."""

from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

WIDENED_ON_HOST, WIDENED_ON_CARD = 2**19, 2**26  # weights at a time. Each takes some 16 bytes meanwhile
E4M3_NAN = 127  # its bits. All patterns above it are negative


@dataclass(frozen=True, kw_only=True)
class QuantizedWeight:
    """W[o, i] = (value of codes[o, i] - zero) * scale, where a block of `rows` by `group` shares a zero and a scale.

    The last block on either axis may be short. `dequantize` also takes a stack, whose tensors have a first axis more.
    """

    codes: Tensor  # [O, I] in int8 or float8_e4m3fn; or [O, I / 2] in uint8, two 4-bit codes a byte, the low half first
    scales: Tensor  # [O / rows, I / group], in any floating type; or in uint8, the bits of positive e4m3 numbers
    group: int
    rows: int = 1
    zeros: Tensor | int = 0  # one for all blocks, or int8 in the shape of `scales`
    table: Tensor | None = None  # the value of each bit pattern, in float32; without it a code is its own value
    order: Tensor | None = None  # [I]: column i multiplies input order[i]. A repeated input pads a group with zeros
    row_scales: Tensor | None = None  # [O, 1] in float32: a second scale, which multiplies `scales`
    rounds_inputs: bool = False  # the checkpoint was made to run with this layer's inputs rounded to FP8

    @property
    def bits(self) -> int:
        return 4 if self.codes.dtype == torch.uint8 else 8

    @property
    def shape(self) -> tuple[int, int]:
        return self.codes.shape[-2], self.codes.shape[-1] * 8 // self.bits

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        """[O, I], with its columns in `order`."""
        codes = unpack_nibbles(self.codes) if self.bits == 4 else self.codes
        if self.table is None:
            values = codes.float()
        else:  # indexing with brackets would leave Gaudi's compiled graph
            values = self.table.index_select(0, (codes.int() & 255).flatten()).view(codes.shape)
        if isinstance(self.zeros, Tensor):
            values = values - self._spread(self.zeros)
        elif self.zeros:
            values = values - self.zeros
        return (values * self._spread(self.scale_values())).to(dtype)

    def scale_values(self) -> Tensor:
        """Each block's whole scale, as a floating-point number."""
        scales = _e4m3_values(self.scales) if self.scales.dtype == torch.uint8 else self.scales
        return scales if self.row_scales is None else scales * self.row_scales

    def has_valid_scales(self) -> bool:
        if self.scales.dtype == torch.uint8 and bool((self.scales >= E4M3_NAN).any()):
            return False
        return bool(self.scale_values().isfinite().all())

    def widened(self, dtype: torch.dtype) -> Tensor:
        """The plain weight, with a column for each input."""
        if self.order is None:
            return self.dequantize(dtype)
        plain = torch.zeros(self.shape[0], int(self.order.max()) + 1, dtype=dtype)
        return plain.index_add_(1, self.order, self.dequantize(dtype))

    def some_rows(self, start: int, count: int) -> "QuantizedWeight":
        """Both are multiples of `rows`."""
        blocks = slice(start // self.rows, (start + count) // self.rows)
        zeros = self.zeros if isinstance(self.zeros, int) else self.zeros[blocks]
        row_scales = None if self.row_scales is None else self.row_scales[blocks]
        codes = self.codes[start : start + count]
        return replace(self, codes=codes, scales=self.scales[blocks], zeros=zeros, row_scales=row_scales)

    def _spread(self, blocks: Tensor) -> Tensor:
        outputs, inputs = self.shape
        *stack, rows, groups = blocks.shape
        spread = blocks.float()[..., :, None, :, None].expand(*stack, rows, self.rows, groups, self.group)
        return spread.reshape(*stack, rows * self.rows, groups * self.group)[..., :outputs, :inputs]


_FIELDS = tuple(field.name for field in fields(QuantizedWeight))


def _e4m3_values(bits: Tensor) -> Tensor:
    """By arithmetic, since Gaudi 2's own e4m3 ends at 240, and some devices have none."""
    exponents, mantissas = (bits >> 3).float(), (bits & 7).float()
    leading_ones = exponents.clamp(max=1)  # subnormal numbers have none
    return (8 * leading_ones + mantissas) * (exponents.clamp(min=1) - 10).exp2()


def pack_nibbles(codes: Tensor) -> Tensor:
    codes = codes.to(torch.uint8)
    return codes[..., ::2] | (codes[..., 1::2] << 4)


def unpack_nibbles(packed: Tensor) -> Tensor:
    return torch.stack((packed & 15, packed >> 4), dim=-1).flatten(-2)


class DequantizingLinear(nn.Module):
    """Widens its weight for each call, and a large one in parts."""

    def __init__(self, weight: QuantizedWeight, bias: Tensor | None, device: torch.device) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        for name, value in vars(weight).items():
            if isinstance(value, Tensor):
                self.register_buffer(name, value.to(device))
            else:
                setattr(self, name, value)
        self.bias = None if bias is None else nn.Parameter(bias.to(device), requires_grad=False)

    def quantized(self, **instead: Any) -> QuantizedWeight:
        """Its weight, or one of the same layout with other tensors `instead` of its own."""
        return QuantizedWeight(**{name: instead[name] if name in instead else getattr(self, name) for name in _FIELDS})

    def scale_grid(self) -> Tensor:
        """[O / rows, I / group]."""
        return self.quantized().scales

    def forward(self, hidden: Tensor) -> Tensor:
        weight = self.quantized()
        if weight.order is not None:
            hidden = hidden.index_select(-1, weight.order)
        at_once = WIDENED_ON_HOST if hidden.device.type == "cpu" else WIDENED_ON_CARD
        count = max(at_once // (self.in_features * weight.rows), 1) * weight.rows
        if count >= self.out_features:
            return self.multiply(hidden, weight, self.bias)
        parts = (weight.some_rows(start, count) for start in range(0, self.out_features, count))
        output = torch.cat([self.multiply(hidden, part, None) for part in parts], dim=-1)
        return output if self.bias is None else output + self.bias

    def multiply(self, hidden: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> Tensor:
        """The product with the whole weight, or with one part of it."""
        return F.linear(hidden, weight.dequantize(hidden.dtype), bias)
