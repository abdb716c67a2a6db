"""Quantized linear layers on Gaudi's own operators."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from optimum_gen.devices.quantized import DequantizingLinear, QuantizedWeight, pack_nibbles, unpack_nibbles

E4M3 = torch.float8_e4m3fn
LARGEST_FP8 = {"GAUDI2": 240.0, "GAUDI3": 448.0}  # the first Gaudi has neither FP8 nor 4-bit operators
FP8_BLOCK, NF4_BLOCK, MXFP4_BLOCK = 128, 64, 32
FEWEST_PADDED_OUTPUTS = 4 * FP8_BLOCK  # so that padding adds less than a quarter
MXFP4_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
NF4_VALUES = (-1.0, -0.6961928, -0.5250731, -0.3949175, -0.2844414, -0.1847734, -0.0910500, 0.0,
              0.0795803, 0.1609302, 0.2461123, 0.3379152, 0.4407098, 0.5626170, 0.7229568, 1.0)  # fmt: skip


class Card(NamedTuple):
    name: str
    release: tuple[int, ...]
    is_lazy: bool
    dtype: torch.dtype


class GaudiLinear(nn.Module, ABC):
    """`codes` and `scales` are in the layout of the subclass's operator."""

    codes: Tensor
    scales: Tensor
    order: Tensor | None
    is_transposed = False  # `widen` gives [I, O]
    stored_names: tuple[str, ...] = ("codes", "scales")

    def __init__(self, weight: QuantizedWeight, bias: Tensor | None, card: Card, **tensors: Tensor) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        self.card = card
        for name, tensor in (tensors | {"order": weight.order}).items():
            self.register_buffer(name, None if tensor is None else tensor.contiguous().to("hpu"))
        self.bias = None if bias is None else nn.Parameter(bias.to(card.dtype).to("hpu"), requires_grad=False)

    def widen(self) -> Tensor:
        """The whole weight, in the model's dtype."""
        return self.widen_from({name: getattr(self, name) for name in self.stored_names})

    @abstractmethod
    def widen_from(self, stored: dict[str, Tensor]) -> Tensor:
        """The same from tensors by `stored_names`. With a first axis more, they give a stack of weights."""

    def forward(self, hidden: Tensor) -> Tensor:
        if self.order is not None:
            hidden = hidden.index_select(-1, self.order)
        product = self._multiply(hidden)
        return product if self.bias is None else product + self.bias

    def _multiply(self, hidden: Tensor) -> Tensor:
        return hidden @ self.widen() if self.is_transposed else F.linear(hidden, self.widen())


class Uint4Linear(GaudiLinear):
    """Codes [I, O / 8] and zeros [I / group, O / 8] are int32 words, packed along the outputs."""

    zeros: Tensor
    shifts: Tensor
    is_transposed = True
    stored_names = ("codes", "scales", "zeros")

    def __init__(self, weight: QuantizedWeight, bias: Tensor | None, card: Card) -> None:
        codes, zeros = unpack_nibbles(weight.codes), torch.as_tensor(weight.zeros).expand(weight.scales.shape)
        codes, zeros = (pack_nibbles(each.T.contiguous()).flatten().view(torch.int32) for each in (codes, zeros))
        codes, zeros = (words.view(-1, weight.shape[0] // 8) for words in (codes, zeros))
        scales, shifts = weight.scales.T.to(card.dtype), torch.arange(0, 32, 4, dtype=torch.int32)
        super().__init__(weight, bias, card, codes=codes, zeros=zeros, scales=scales, shifts=shifts)

    @staticmethod
    def takes(weight: QuantizedWeight) -> bool:
        (outputs, inputs), zeros = weight.shape, torch.as_tensor(weight.zeros)
        is_whole = weight.rows == 1 and outputs % 8 == 0 and inputs == weight.group * weight.scales.shape[1]
        return weight.table is None and is_whole and bool(((zeros >= 0) & (zeros < 16)).all())

    def widen_from(self, stored: dict[str, Tensor]) -> Tensor:
        codes, scales, zeros = (stored[name].flatten(0, -2) for name in self.stored_names)
        shape = (*stored["codes"].shape[:-1], self.out_features)
        if self.card.is_lazy or torch.compiler.is_compiling():
            return torch.ops.hpu.convert_from_uint4(codes, scales, zeros, self.card.dtype).view(shape)
        # The operator exists only inside a graph.
        codes, zeros = (
            ((words[..., None] >> self.shifts) & 15).to(self.card.dtype).view(len(scales), -1, self.out_features)
            for words in (codes, zeros)
        )
        return ((codes - zeros) * scales[:, None]).view(shape)


class Nf4Linear(GaudiLinear):
    def __init__(self, weight: QuantizedWeight, bias: Tensor | None, card: Card) -> None:
        codes = (weight.codes << 4) | (weight.codes >> 4)  # the operator reads a byte's high half first
        super().__init__(weight, bias, card, codes=codes.flatten(), scales=weight.scales.to(card.dtype).flatten())

    @staticmethod
    def takes(weight: QuantizedWeight) -> bool:
        if weight.table is None or (weight.rows, weight.group) != (1, NF4_BLOCK) or weight.shape[1] % NF4_BLOCK:
            return False
        return _is_symmetric(weight) and torch.allclose(weight.table, torch.tensor(NF4_VALUES), atol=1e-6, rtol=0)

    def widen_from(self, stored: dict[str, Tensor]) -> Tensor:
        codes, scales = stored["codes"].flatten(), stored["scales"].flatten()
        flat = torch.ops.hpu.dequantize_nf4(codes, scales, NF4_BLOCK, [2 * len(codes)], self.card.dtype)
        return flat.view(*stored["codes"].shape[:-1], self.out_features, self.in_features)


class Mxfp4Linear(GaudiLinear):
    """Codes [O, I / 2] and scales [O, I / 32] are bytes, as in a checkpoint. A scale e stands for 2 ** (e - 127)."""

    def __init__(self, weight: QuantizedWeight, bias: Tensor | None, card: Card) -> None:
        exponents = weight.scales.float().view(torch.int32) >> 23
        super().__init__(weight, bias, card, codes=weight.codes, scales=exponents.to(torch.uint8))

    @staticmethod
    def takes(weight: QuantizedWeight) -> bool:
        if weight.table is None or (weight.rows, weight.group) != (1, MXFP4_BLOCK) or weight.shape[1] % MXFP4_BLOCK:
            return False
        has_values = weight.table.tolist() == [sign * each for sign in (1, -1) for each in MXFP4_MAGNITUDES]
        mantissas = torch.frexp(weight.scales.float()).mantissa
        return has_values and _is_symmetric(weight) and bool(((mantissas == 0.5) | (mantissas == 0)).all())

    def widen_from(self, stored: dict[str, Tensor]) -> Tensor:
        # By arithmetic: looking a weight up in a table would take an index of four bytes.
        codes, dtype = unpack_nibbles(stored["codes"]), self.card.dtype
        ranks, signs = (codes & 7).to(dtype), 1 - 2 * (codes >> 3).to(dtype)
        magnitudes = ranks / 2 + (ranks - 4).relu() / 2 + (ranks - 6).relu()
        scales = (stored["scales"].float() - 127).exp2().to(dtype)
        return ((signs * magnitudes).view(*scales.shape, MXFP4_BLOCK) * scales[..., None]).flatten(-2)


class Fp8Linear(GaudiLinear):
    """One scale an output. Each token is rounded to FP8 with a scale of its own, so other rows do not affect it."""

    def __init__(self, weight: QuantizedWeight, bias: Tensor | None, card: Card) -> None:
        scales = weight.scales.float().repeat_interleave(weight.rows)[: weight.shape[0]]
        super().__init__(weight, bias, card, codes=weight.codes, scales=scales)
        self.rows, self.group, self.rounds_inputs = weight.rows, self.in_features, weight.rounds_inputs

    def scale_grid(self) -> Tensor:
        """[O / rows, I / group]."""
        return self.scales[:: self.rows, None]

    def widen_from(self, stored: dict[str, Tensor]) -> Tensor:
        codes, scales = stored["codes"], stored["scales"].reshape(-1, 1)
        return torch.ops.hpu.cast_from_fp8(codes.flatten(0, -2), scales, self.card.dtype).view(codes.shape)

    def _multiply(self, hidden: Tensor) -> Tensor:
        return self._product(hidden.reshape(-1, self.in_features)).view(*hidden.shape[:-1], self.out_features)

    def _product(self, tokens: Tensor) -> Tensor:
        rounded, scales = self.round_tokens(tokens)
        return torch.ops.hpu.fp8_gemm_v2(rounded, False, self.codes, True, None, tokens.dtype, scales, self.scales)

    def round_tokens(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        scales = (tokens.abs().amax(-1, keepdim=True).float() + 1e-8) / LARGEST_FP8[self.card.name]
        return torch.ops.hpu.cast_to_fp8_v2(tokens, scales.reciprocal(), False, False, E4M3)[0], scales


class BlockFp8Linear(Fp8Linear):
    """Scales are [I / 128, O / 128]. A token has one for each 128 inputs."""

    def __init__(self, weight: QuantizedWeight, bias: Tensor | None, card: Card) -> None:
        GaudiLinear.__init__(self, weight, bias, card, codes=weight.codes, scales=weight.scales.float().T)
        self.rows = self.group = FP8_BLOCK

    @staticmethod
    def takes(weight: QuantizedWeight) -> bool:
        return weight.rows == weight.group == FP8_BLOCK and not any(size % FP8_BLOCK for size in weight.shape)

    def scale_grid(self) -> Tensor:
        return self.scales.T

    def widen_from(self, stored: dict[str, Tensor]) -> Tensor:
        codes, groups = stored["codes"], self.in_features // FP8_BLOCK
        blocks = codes.view(-1, FP8_BLOCK, groups, FP8_BLOCK).to(self.card.dtype)
        scales = stored["scales"].transpose(-1, -2).reshape(-1, 1, groups, 1).to(self.card.dtype)
        return (blocks * scales).view(codes.shape)

    def round_tokens(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        cast = torch.ops.hpu.cast_to_fp8_just_in_time
        rounded, scales = cast(tokens, [1, FP8_BLOCK], out_dtype=E4M3, scale_dtype=tokens.dtype)
        return rounded, scales


class PaddedBlockFp8Linear(BlockFp8Linear):
    """Zeros fill its last block of outputs, as for the 576 of DeepSeek's `kv_a_proj_with_mqa`."""

    def __init__(self, weight: QuantizedWeight, bias: Tensor | None, card: Card) -> None:
        outputs = weight.shape[0]
        codes = F.pad(weight.codes.view(torch.uint8), (0, 0, 0, -outputs % FP8_BLOCK)).view(E4M3)
        super().__init__(replace(weight, codes=codes), bias, card)
        self.out_features = outputs

    @staticmethod
    def takes(weight: QuantizedWeight) -> bool:
        """Widening would round no activation, so this is only for a checkpoint that asks for that."""
        outputs, inputs = weight.shape
        has_blocks = weight.rows == weight.group == FP8_BLOCK and inputs % FP8_BLOCK == 0
        return has_blocks and outputs >= FEWEST_PADDED_OUTPUTS and weight.rounds_inputs

    def widen_from(self, stored: dict[str, Tensor]) -> Tensor:
        return super().widen_from(stored)[..., : self.out_features, :]

    def _product(self, tokens: Tensor) -> Tensor:
        return super()._product(tokens)[:, : self.out_features]


def own_linear(weight: QuantizedWeight, bias: Tensor | None, card: Card) -> GaudiLinear | None:
    """None where no operator takes this weight."""
    if card.name not in LARGEST_FP8:
        return None
    if weight.bits == 4 and Uint4Linear.takes(weight):
        return Uint4Linear(weight, bias, card)
    # Release 1.21 has the operator, but reads a byte's halves the other way round.
    if weight.bits == 4 and _has("dequantize_nf4") and card.release >= (1, 22) and Nf4Linear.takes(weight):
        return Nf4Linear(weight, bias, card)
    if weight.bits == 4 and Mxfp4Linear.takes(weight):
        return Mxfp4Linear(weight, bias, card)
    if weight.codes.dtype == E4M3 and card.dtype == torch.bfloat16 and _is_symmetric(weight):
        if weight.scales.shape[1] == 1:
            return Fp8Linear(within_range(weight, card), bias, card)
        if _has("cast_to_fp8_just_in_time") and BlockFp8Linear.takes(weight):
            return BlockFp8Linear(within_range(weight, card), bias, card)
        if _has("cast_to_fp8_just_in_time") and PaddedBlockFp8Linear.takes(weight):
            return PaddedBlockFp8Linear(within_range(weight, card), bias, card)
    return None


def is_quantized(layer: nn.Module) -> bool:
    return isinstance(layer, (GaudiLinear, DequantizingLinear))  # torch 2.7 cannot compile a union


def plain_weight(layer: Any, dtype: torch.dtype) -> Tensor:
    """[O, I], of a plain layer or a quantized one."""
    if isinstance(layer, GaudiLinear):
        return layer.widen().T if layer.is_transposed else layer.widen()
    return layer.quantized().dequantize(dtype) if isinstance(layer, DequantizingLinear) else layer.weight


def within_range(weight: QuantizedWeight, card: Card) -> QuantizedWeight:
    """The same weight in codes that this card can read. Checkpoints reach 448, and Gaudi 2 ends at 240.

    In bfloat16 the codes are halved, which moves only 8 magnitudes, all below 0.03. In float32 they are looked up.
    """
    if weight.codes.dtype != E4M3:
        return weight
    values, codes = torch.arange(256, dtype=torch.uint8).view(E4M3).float(), weight.codes.view(torch.uint8)
    if card.name in LARGEST_FP8 and values[int((codes & 127).max())] <= LARGEST_FP8[card.name]:
        return weight
    if card.name not in LARGEST_FP8 or card.dtype != torch.bfloat16:
        return replace(weight, codes=codes.view(torch.int8), table=values)
    halves = (values / 2).to(E4M3).view(torch.uint8)
    codes = halves.index_select(0, codes.flatten().int()).view(E4M3).view(codes.shape)
    return replace(weight, codes=codes, scales=weight.scales.float() * 2)


def _is_symmetric(weight: QuantizedWeight) -> bool:
    return not torch.as_tensor(weight.zeros).any()


def _has(operator: str) -> bool:
    return hasattr(torch.ops.hpu, operator)
