"""Gaudi's fused kernels. Their `apply` takes arguments by position only."""

import habana_frameworks.torch.core as htcore
from habana_frameworks.torch.hpex.kernels import FusedSDPA, RotaryPosEmbeddingMode, apply_rotary_pos_emb
from habana_frameworks.torch.hpex.normalization import FusedRMSNorm
from torch import Tensor

from optimum_gen.devices.kernels import Kernels
from optimum_gen.options import Options


class HpuKernels(Kernels):
    def __init__(self, options: Options, is_lazy: bool) -> None:
        super().__init__(options)
        self.is_lazy = is_lazy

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

    def cut_queue(self) -> None:
        if self.is_lazy:
            htcore.mark_step()
