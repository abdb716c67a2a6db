"""Gaudi's fused kernels. Their `apply` takes arguments by position only."""

from typing import Any

import torch
from habana_frameworks.torch.hpex.kernels import FusedSDPA, RotaryPosEmbeddingMode, apply_rotary_pos_emb
from habana_frameworks.torch.hpex.normalization import FusedRMSNorm
from torch import Tensor, nn

from optimum_gen.devices.hpu import FUSED_ACTIVATIONS
from optimum_gen.devices.kernels import Kernels
from optimum_gen.options import Options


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
        # The fused op reads weights directly, which is wrong once a layer is being measured or is quantized.
        is_stock = all(type(linear) is nn.Linear for expert in own for linear in (expert.w1, expert.w2, expert.w3))
        if not is_stock or block.activation not in FUSED_ACTIVATIONS:
            return super().experts(block, hidden, routing, weights)
        return torch.ops.hpu.mixture_of_experts(
            hidden_states=hidden,
            expert_routing_table=routing,
            router_weights=weights,
            w1=[expert.w1.weight for expert in own],
            w2=[expert.w3.weight for expert in own],  # the op's order is gate, up, down
            w3=[expert.w2.weight for expert in own],
            permuted_weights=True,
            activation=block.activation,
            experts_min=block.experts_min,
            experts_max=block.experts_max,
        )
