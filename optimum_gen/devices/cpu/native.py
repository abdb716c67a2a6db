"""The engine's kernels, by the compiled library."""

import ctypes
from functools import partial
from typing import Any

import torch
from torch import Tensor

from optimum_gen.devices.cpu import instruction_sets
from optimum_gen.devices.cpu.activations import SILU, activate
from optimum_gen.devices.cpu.attention import Pool, attend
from optimum_gen.devices.cpu.experts import PackedExperts, linears_of
from optimum_gen.devices.cpu.heads import PackedHeads
from optimum_gen.devices.cpu.launcher import Launcher
from optimum_gen.devices.cpu.linear import PackedLinear
from optimum_gen.devices.cpu.operations import Operation, by_rows, dense
from optimum_gen.devices.cpu.packing import Packer
from optimum_gen.devices.cpu.recurrence import advance_states, convolve
from optimum_gen.devices.cpu.sampling import NativeSampling
from optimum_gen.devices.kernels import Kernels
from optimum_gen.devices.quantized import QuantizedWeight
from optimum_gen.options import Options


class NativeKernels(Kernels):
    def __init__(self, options: Options, library: ctypes.CDLL) -> None:
        super().__init__(options)
        self.fuses_attention = self.takes_sinks_and_latents = True
        self.launcher, self.instruction_set = Launcher(library), instruction_sets.chosen()
        self.sampling, self.advance_states = NativeSampling(self.launcher), partial(advance_states, self.launcher)
        self.rounds = options.precision == "bfloat16" and not options.float32_activations
        self._packer = Packer(
            self.launcher,
            rounds_to_bfloat16=self.rounds and self.instruction_set == "avx512_bf16",
            rounds_to_int8=self.rounds and self.instruction_set != "portable",
        )

    def linear(self, weight: Tensor | QuantizedWeight, bias: Tensor | None) -> PackedLinear:
        matrix = (
            self._packer.plain(weight, bias) if isinstance(weight, Tensor) else self._packer.quantized(weight, bias)
        )
        return PackedLinear(matrix, self.launcher, self._packer)

    def pack_heads(self, weights: Tensor) -> PackedHeads:
        return PackedHeads([self.linear(weight, None) for weight in weights], self.launcher)

    def experts(self, block: Any, hidden: Tensor, routing: Tensor, weights: Tensor) -> Tensor:
        packed = getattr(block, "packed_experts", None)
        if packed is None or packed.linears != linears_of(block):
            packed = block.packed_experts = PackedExperts(block, self.launcher)
        if packed.are_packed:
            return packed.mix(hidden, routing, weights)
        output, by_modules = torch.empty_like(hidden), super().experts
        self.launcher.run_whole(lambda: output.copy_(by_modules(block, hidden, routing, weights)))
        return output

    def add_adapters(
        self, output: Tensor, hidden: Tensor, down: Tensor, up: Tensor, owners: Tensor, rows: Tensor
    ) -> Tensor:
        (ranks, inputs), outputs, width = down.shape, output.shape[-1], hidden.shape[:-1].numel() // len(rows)
        tokens, shapes = len(rows) * width, (up.shape, owners.shape, hidden.numel(), output.numel())
        if shapes != ((ranks, outputs), (ranks,), tokens * inputs, tokens * outputs):
            raise ValueError(f"the adapters do not fit {len(rows)} rows of {hidden.shape} and {output.shape}")
        output, sizes = dense(output), (len(rows), width, ranks, inputs, outputs, down.dtype == torch.bfloat16)
        arguments = (dense(hidden), down, up, owners, rows.contiguous(), output, *sizes)
        self.launcher.run(Operation("add_adapters", arguments, (output,), None, tokens * ranks * inputs))
        return output

    def convolve(self, window: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return convolve(self.launcher, window, weight, bias)

    def silu(self, hidden: Tensor) -> Tensor:
        return activate(self.launcher, *SILU, hidden)

    def rms_norm(self, hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
        if weight.shape != hidden.shape[-1:]:
            return super().rms_norm(hidden, weight, eps)
        output = self.launcher.empty(hidden.shape)
        self.launcher.run(by_rows("rms_norm", output, dense(hidden), dense(weight), output, float(eps), output=output))
        return output

    def rotate(self, heads: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
        rows, width, count, size = heads.shape
        if size % 2 or not cos.shape == sin.shape == (rows, width, 1, size):
            return super().rotate(heads, cos, sin, interleaved)
        output = self.launcher.empty(heads.shape)
        arguments = (rows * width, size, dense(heads), dense(cos), dense(sin), output, count, interleaved)
        self.launcher.run(Operation("rotate", arguments, (output,), rows * width, 4 * output.numel()))
        return output

    def attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None,
        scale: float,
        softmax_mode: str,
        recompute: bool,
        sinks: Tensor | None = None,
        cap: float | None = None,
    ) -> Tensor:
        return attend(self.launcher, query, Pool(key, value), mask, scale, sinks, cap, self.rounds)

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
        pool = Pool(keys.unflatten(0, step.grid), values.unflatten(0, step.grid), step.page_table, step.positions)
        mask = step.mask if step.mask.stride(-1) else None  # one zero, expanded, hides nothing: see `empty_mask`
        return attend(self.launcher, query, pool, mask, scale, sinks, cap, self.rounds)
