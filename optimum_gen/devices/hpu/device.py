"""Gaudi, in lazy mode with HPU graphs or in eager mode with torch.compile."""

import functools
import importlib.metadata
import logging
import os
import re
from collections import Counter
from typing import Any, cast

import torch
from torch import Tensor, nn

from optimum_gen.devices.base import Device, Function, Memory
from optimum_gen.devices.hpu.capture_rule import is_worth_a_graph
from optimum_gen.devices.hpu.clearances import UNKNOWN_RELEASE
from optimum_gen.devices.hpu.environment import torch_allows_lazy_mode
from optimum_gen.devices.hpu.operators import Operators
from optimum_gen.devices.hpu.quantized import Card, own_linear, within_range
from optimum_gen.devices.kernels import KernelSizes
from optimum_gen.devices.quantized import QuantizedWeight
from optimum_gen.errors import InputError, first_line
from optimum_gen.options import Options
from optimum_gen.parallel.group import QUEUE_CUTS, Group

try:
    import habana_frameworks.torch.core as htcore
    from habana_frameworks.torch import hpu
    from habana_frameworks.torch.hpu.metrics import metric_global
    from habana_frameworks.torch.utils.internal import is_lazy

    from optimum_gen.devices.hpu import proofs
    from optimum_gen.devices.hpu.experts import arrange_experts, prove_without_weights
    from optimum_gen.devices.hpu.graph import Graph
    from optimum_gen.devices.hpu.kernels import ATTENTION, HpuKernels
    from optimum_gen.devices.hpu.projections import join_projections
except (AssertionError, ImportError, OSError) as error:
    raise InputError(
        f"Intel's Gaudi software does not load with torch {torch.__version__} ({first_line(error)}). "
        "If pip replaced Intel's torch, reinstall that; or use --device cpu."
    ) from error

logger = logging.getLogger(__name__)

CACHE_VARIABLE = "PT_HPUGRAPH_DISABLE_TENSOR_CACHE"  # it beats the argument
OUT_OF_MEMORY = re.compile(r"allocation failed|out of (device )?memory|PT_DEVMEM", re.IGNORECASE)


class HpuDevice(Device):
    name = "hpu"
    collective_backend = "hccl"
    kernels: HpuKernels
    _keeps_layers = False  # as they were loaded, for Neural Compressor to find

    @classmethod
    def require_hardware(cls) -> None:
        if not hpu.is_available():
            raise InputError(
                "Intel's Gaudi software is installed, but finds no card. Check hl-smi, or use --device cpu."
            )

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.is_lazy: bool = is_lazy()
        if self.is_lazy and options.torch_compile:
            raise InputError("torch_compile needs eager mode. Unset PT_HPU_LAZY_MODE, or use use_hpu_graphs instead.")
        self.operators = Operators(self)
        self.kernels = HpuKernels(options, self.operators)
        self.captures = self.is_lazy and options.wants_graphs
        self.compiles = not self.is_lazy and options.wants_graphs
        if self.is_lazy:
            QUEUE_CUTS[self.collective_backend] = htcore.mark_step
        if options.habana_defaults and not options.wants_graphs:  # elsewhere the user has turned them off
            logger.warning("Without graphs, the host issues every op of every step. Add --use_hpu_graphs for speed.")
        if self.captures and os.environ.get(CACHE_VARIABLE, "1") != "1":
            logger.warning("%s is not 1, so graphs keep every layer's output, which no plan counts.", CACHE_VARIABLE)
        if self.compiles:
            self._configure_dynamo()
        if self.compiles and options.use_hpu_graphs and not options.torch_compile:
            cause = "the bridge runs in eager mode" if torch_allows_lazy_mode() else "this is not Intel's PyTorch build"
            logger.warning("HPU graphs need lazy mode, but %s. Compiling with hpu_backend instead.", cause)

    def quantized_linear(self, weight: QuantizedWeight, bias: Tensor | None) -> nn.Module:
        card = self._card
        layer = own_linear(weight, bias, card) if self.operators.allows(proofs.product_name(weight)) else None
        if layer is not None and proofs.prove_product(self.operators, layer, weight, bias):
            return layer
        return super().quantized_linear(within_range(weight, card), bias)

    @functools.cached_property
    def _card(self) -> Card:
        release = tuple(map(int, re.findall(r"\d+", self.describe()["Gaudi software"])[:2]))
        return Card(hpu.get_device_name(), release, self.is_lazy, self.dtype)

    def tune(self, model: nn.Module) -> None:
        if self._keeps_layers:
            return
        for module in model.modules():
            if join_projections(module, self.operators):
                self.flush()  # which frees the separate weights
        for block in _expert_blocks(model):
            self.arrange_experts(block)

    def arrange_experts(self, block: Any) -> None:
        """Choose how a block's experts run, and lay their weights out for that."""
        arrange_experts(block, self.dtype, self.operators, self.is_lazy or self.compiles, self._keeps_layers)
        self.flush()  # which frees the weights that were paired or stacked

    def prove_untuned(self, model: nn.Module) -> None:
        if self.is_lazy or self.compiles:
            for block in _expert_blocks(model)[:1]:  # all have the same widths
                prove_without_weights(block, self.dtype, self.operators)

    def prove_kernels(self, sizes: KernelSizes) -> None:
        for norm in sizes.norms:
            proofs.prove_norm(self.kernels, norm)
        for rotary in sizes.rotaries:
            proofs.prove_rotary(self.kernels, rotary)
        for attention in sizes.attentions:
            proofs.prove_attention(self.kernels, attention)

    def agree_on_operators(self, group: Group) -> bool:
        has_new_failure = self.operators.agree(group)
        if not self.operators.allows(ATTENTION):
            self.kernels.fuses_attention = self.kernels.fuses_prompts = False
        return has_new_failure

    def failed_operators(self) -> dict[str, str]:
        return self.operators.failures

    def before_fp8(self) -> None:
        self._keeps_layers = self.kernels.keeps_one_attention = True
        (getattr(htcore, "hpu_set_inference_env", None) or htcore.hpu_set_env)()  # the newer name first

    def after_fp8(self, model: nn.Module) -> None:
        initialize = getattr(htcore, "hpu_inference_initialize", None) or htcore.hpu_initialize
        initialize(model, mark_only_scales_as_const=True)

    def should_capture(self, is_decode: bool, tokens: int = 0) -> bool:
        ranks = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
        return self.captures and is_worth_a_graph(self.options, ranks, is_decode, tokens)

    def capture(self, function: Function) -> Function:
        return cast(Function, Graph(function))

    def compile(self, function: Function) -> Function:
        if not self.compiles:
            return function
        settings = {"keep_input_mutations": True, "force_static_compile": self.options.force_static_compile}
        compiled = torch.compile(function, backend="hpu_backend", dynamic=False, options=settings)  # type: ignore[arg-type]
        if (limit := self.options.cache_size_limit) is None:
            return cast(Function, compiled)

        def within_limit(*arguments: Any) -> Any:
            try:
                return compiled(*arguments)
            except Exception as error:
                if not type(error).__name__.endswith("LimitHit"):  # the class is private to torch
                    raise
                raise InputError(f"--cache_size_limit {limit} is too low for this job. Raise or drop it.") from error

        return cast(Function, within_limit)

    def expect_compilations(self, count: int) -> None:
        if self.compiles and self.options.cache_size_limit is None:
            torch._dynamo.config.cache_size_limit += count
            torch._dynamo.config.accumulated_cache_size_limit += count

    def flush(self) -> None:
        if self.is_lazy:
            htcore.mark_step()

    def synchronize(self) -> None:
        hpu.synchronize()

    def memory(self) -> Memory:
        stats = hpu.memory_stats()
        return Memory(stats["InUse"], stats["MaxInUse"], stats["Limit"])

    def describe(self) -> dict[str, str]:
        try:
            software = importlib.metadata.version("habana-torch-plugin")
        except importlib.metadata.PackageNotFoundError:
            software = UNKNOWN_RELEASE
        fast_path = ", HPU graphs" if self.captures else ", hpu_backend" if self.compiles else ""
        mode = ("lazy" if self.is_lazy else "eager") + fast_path
        return {"device": hpu.get_device_name(), "Gaudi software": software, "mode": mode}

    def cpu_fallbacks(self) -> Counter[str]:
        return Counter(dict(metric_global("cpu_fallback").stats())["FallbackOps"])

    def profiler_activities(self) -> list[torch.profiler.ProfilerActivity]:
        return [*super().profiler_activities(), torch.profiler.ProfilerActivity.HPU]

    def is_out_of_memory(self, error: Exception) -> bool:
        return super().is_out_of_memory(error) or bool(OUT_OF_MEMORY.search(str(error)))

    def _configure_dynamo(self) -> None:
        import torch._dynamo

        config = torch._dynamo.config
        config.allow_unspec_int_on_nn_module = True
        config.specialize_float = config.specialize_float or self.options.dynamo_specialize_float
        config.fail_on_cache_limit_hit = True  # past the limit, dynamo would quietly run uncompiled
        if limit := self.options.cache_size_limit:
            config.cache_size_limit = limit
            config.accumulated_cache_size_limit = max(config.accumulated_cache_size_limit, limit)


def _expert_blocks(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if hasattr(module, "experts_range")]
