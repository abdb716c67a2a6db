"""What a GPU does better than the plain operations, all through torch's own operators."""

import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from optimum_gen.devices.cuda import pages
from optimum_gen.devices.cuda.attention import fused_attention
from optimum_gen.devices.cuda.compiling import can_compile, compiled, varying
from optimum_gen.devices.cuda.experts import StackedExperts
from optimum_gen.devices.kernels import Kernels, normalize, rotate_heads
from optimum_gen.options import Options

NARROWEST_REAL_HEAD = 32  # models with narrower heads are toys, for which compiling would not pay
FEW_NORMS, WIDE_NORM = 128, 1024  # rows and features. For so few and so wide, torch's own kernel is slow


class CudaKernels(Kernels):
    def __init__(self, options: Options) -> None:
        super().__init__(options)
        # Plain products would build a prompt's whole score matrix.
        self.fuses_attention = self.fuses_attention or (
            options.use_flash_attention is None and not options.attn_softmax_bf16
        )
        self.uses_causal_mode = True
        self._stacks = weakref.WeakKeyDictionary[nn.Module, StackedExperts]()
        self._tasks: dict[tuple[int, ...], list[pages.Tasks]] = {}

    def rms_norm(self, hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
        if weight.dtype != hidden.dtype or weight.dim() != 1:
            return super().rms_norm(hidden, weight, eps)
        rows = hidden.flatten(0, -2)
        if len(rows) <= FEW_NORMS and len(weight) >= WIDE_NORM and can_compile():
            return compiled(normalize)(varying(rows, 0), weight, eps).view(hidden.shape)
        return F.rms_norm(hidden, weight.shape, weight, eps)

    def rotate(self, heads: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
        if heads.shape[-1] < NARROWEST_REAL_HEAD or not can_compile():
            return super().rotate(heads, cos, sin, interleaved)
        tables = (varying(table.flatten(0, 1), 0) for table in (cos, sin))
        return compiled(rotate_heads)(varying(heads.flatten(0, 1), 0, 1), *tables, interleaved).view(heads.shape)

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
        return fused_attention(query, key, value, mask, scale)

    def walk_pages(
        self,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        step: Any,
        scale: float,
        sinks: Tensor | None = None,
        cap: float | None = None,
    ) -> Tensor:
        """Attention over the flat pool, through each row's page table."""
        _, heads, _, key_size = query.shape
        kind = id(step.mask), step.grid.kv_heads, heads, key_size
        if kind not in self._tasks:  # planned once for all the layers of a kind, and forgotten with the step's mask
            self._tasks[kind] = pages.plan_tasks(step, heads, key_size)
            weakref.finalize(step.mask, self._tasks.pop, kind)
        return pages.attend(query, keys, values, self._tasks[kind], step.grid, scale, sinks, cap)

    def stack_experts(self, block: nn.Module, dtype: torch.dtype) -> None:
        if StackedExperts.can_hold(block):
            self._stacks[block] = StackedExperts(block, dtype)

    def experts(self, block: Any, hidden: Tensor, routing: Tensor, weights: Tensor) -> Tensor:
        stacked = self._stacks.get(block)
        if stacked is not None and stacked.serves(routing):
            return stacked.mix(hidden, routing, weights)
        return super().experts(block, hidden, routing, weights)
