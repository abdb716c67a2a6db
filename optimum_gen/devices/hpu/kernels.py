"""Gaudi's fused kernels. Their `apply` takes arguments by position only."""

from typing import Any

import torch
from habana_frameworks.torch.hpex.kernels import FusedSDPA, RotaryPosEmbeddingMode, apply_rotary_pos_emb
from habana_frameworks.torch.hpex.normalization import FusedRMSNorm
from torch import Tensor, nn

from optimum_gen.devices.hpu import FUSED_ACTIVATIONS
from optimum_gen.devices.hpu.quantized import GaudiLinear
from optimum_gen.devices.kernels import Kernels
from optimum_gen.devices.quantized import DequantizingLinear
from optimum_gen.options import Options

WIDENED_AT_ONCE = 8  # quantized experts, for one call of the fused op


class HpuKernels(Kernels):
    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.keeps_shapes_static = True
        # Plain products would build a prompt's whole score matrix, and so would the kernel without recomputing.
        self.fuses_prompts = options.use_flash_attention is None and not options.attn_softmax_bf16
        self.recomputes = self.recomputes or self.fuses_prompts

    def rms_norm(self, hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
        return FusedRMSNorm.apply(hidden.to(weight.dtype), weight, eps).to(hidden.dtype)

    def rotate(self, heads: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
        # The form with tables gathered per token, which is the only one known to do both modes.
        mode = RotaryPosEmbeddingMode.PAIRWISE if interleaved else RotaryPosEmbeddingMode.BLOCKWISE
        rotated = apply_rotary_pos_emb(heads.flatten(0, 1), cos.flatten(0, 1), sin.flatten(0, 1), None, 0, mode)
        return rotated.reshape(heads.shape)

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
        # Only the first 11 arguments, which every release takes.
        return FusedSDPA.apply(query, key, value, mask, 0.0, mask is None, scale, softmax_mode, recompute, None, "None")

    def experts(self, block: Any, hidden: Tensor, routing: Tensor, weights: Tensor) -> Tensor:
        own = [block.experts[index] for index in range(block.experts_min, block.experts_max + 1)]
        linears = [linear for expert in own for linear in (expert.w1, expert.w2, expert.w3)]
        if not all(map(_has_plain_weight, linears)) or block.activation not in FUSED_ACTIVATIONS:
            return super().experts(block, hidden, routing, weights)
        at_once = len(own) if all(type(linear) is nn.Linear for linear in linears) else WIDENED_AT_ONCE
        parts = [
            _fused_experts(block, own[first : first + at_once], block.experts_min + first, hidden, routing, weights)
            for first in range(0, len(own), at_once)
        ]
        return sum(parts[1:], parts[0])


def _fused_experts(block: Any, own: list[Any], first: int, hidden: Tensor, routing: Tensor, weights: Tensor) -> Tensor:
    return torch.ops.hpu.mixture_of_experts(
        hidden_states=hidden,
        expert_routing_table=routing,
        router_weights=weights,
        w1=[_plain_weight(expert.w1, hidden.dtype) for expert in own],
        w2=[_plain_weight(expert.w3, hidden.dtype) for expert in own],  # the op's order is gate, up, down
        w3=[_plain_weight(expert.w2, hidden.dtype) for expert in own],
        permuted_weights=True,
        activation=block.activation,
        experts_min=first,
        experts_max=first + len(own) - 1,
    )


def _has_plain_weight(linear: nn.Module) -> bool:
    """The fused op takes weights, not layers. So it would pass by an observer, an adapter or a reordering of inputs."""
    return type(linear) is nn.Linear or (isinstance(linear, GaudiLinear | DequantizingLinear) and linear.order is None)


def _plain_weight(linear: Any, dtype: torch.dtype) -> Tensor:
    if isinstance(linear, GaudiLinear):
        return linear.widen().T if linear.is_transposed else linear.widen()
    return linear.quantized().dequantize(dtype) if isinstance(linear, DequantizingLinear) else linear.weight
