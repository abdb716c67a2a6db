"""Gaudi's fused kernels. Their `apply` takes arguments by position only."""

from typing import Any

import torch
from habana_frameworks.torch.hpex.kernels import FusedSDPA, RotaryPosEmbeddingMode, apply_rotary_pos_emb
from habana_frameworks.torch.hpex.normalization import FusedRMSNorm
from habana_frameworks.torch.utils.internal import is_lazy
from torch import Tensor

from optimum_gen.devices.hpu.experts import mix_experts
from optimum_gen.devices.hpu.operators import Operators
from optimum_gen.devices.kernels import Kernels
from optimum_gen.options import Options

NORM, ROTARY, ATTENTION = "FusedRMSNorm", "fused rotary embedding", "FusedSDPA"
FLOAT32_PRODUCT, FLOAT32_SOFTMAX = "product with a float32 result", "FusedSDPA with a float32 softmax"


class HpuKernels(Kernels):
    def __init__(self, options: Options, operators: Operators) -> None:
        super().__init__(options)
        self.operators = operators
        self.keeps_shapes_static, self.is_lazy = True, is_lazy()
        # Plain products would build a prompt's whole score matrix, and so would the kernel without recomputing.
        self.fuses_prompts = options.use_flash_attention is None and not options.attn_softmax_bf16
        self.recomputes = self.recomputes or self.fuses_prompts
        self._would_round_scores = options.precision == "bfloat16" and self.softmax_in_float32

    @property
    def has_float32_product(self) -> bool:
        return self._may_widen_scores and self.operators.allows(FLOAT32_PRODUCT)

    @property
    def has_float32_softmax(self) -> bool:
        return self._may_widen_scores and not self.fast_softmax and self.operators.allows(FLOAT32_SOFTMAX)

    @property
    def _may_widen_scores(self) -> bool:
        """Not under FP8, whose modules fix the dtypes of their results."""
        return self._would_round_scores and not self.keeps_one_attention

    def rms_norm(self, hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
        if not self.operators.allows(NORM):
            return super().rms_norm(hidden, weight, eps)
        return FusedRMSNorm.apply(hidden.to(weight.dtype), weight, eps).to(hidden.dtype)

    def rotate(self, heads: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
        if not self.operators.allows(ROTARY):
            return super().rotate(heads, cos, sin, interleaved)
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
        in_graph = self.is_lazy or torch.compiler.is_compiling()
        mixed = mix_experts(block, hidden, routing, weights, self.operators, in_graph)
        return super().experts(block, hidden, routing, weights) if mixed is None else mixed
