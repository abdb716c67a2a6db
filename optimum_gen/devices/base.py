"""What the engine asks of hardware."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from optimum_gen.config import RunConfig
from optimum_gen.devices.kernels import Kernels, KernelSizes
from optimum_gen.devices.quantized import DequantizingLinear, QuantizedWeight
from optimum_gen.errors import DeviceMemoryError, first_line
from optimum_gen.options import Options
from optimum_gen.parallel.group import Group

Function = TypeVar("Function", bound=Callable[..., Any])


class Memory(NamedTuple):
    """In bytes."""

    in_use: int
    peak: int
    total: int


class Device(ABC):
    name: str
    collective_backend: str
    read_interval = 8  # steps between reads of the new tokens, each of which makes the host wait
    step_overhead = 150  # reading the weights once takes as long as the arithmetic for about this many tokens
    default_prefill_chunk = 2048
    default_page_size = 128
    builds_per_shape = True  # so steps are padded to few shapes
    walks_pages = False  # whether its kernels have `walk_pages`
    hides_later_keys = False  # whether that kernel stops at each token's position, whatever the mask says
    captures = False  # whether `capture` does anything
    compiles = False  # whether `compile` does
    discards = False  # whether `discard` does

    def __init__(self, options: Options) -> None:
        self.options = options
        self.kernels = Kernels(options)
        self.weight_dtype: torch.dtype = getattr(torch, options.precision)
        self.dtype = self.weight_dtype  # of activations
        if options.sdp_on_bf16:
            torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)  # the switch of every device's math path

    def configure(self, config: RunConfig) -> None:
        """Take the settled options, before any weight is loaded. Settling them needed an open device."""
        self.options = config.options
        self.kernels.has_pages = self.options.page_size is not None
        if self.options.page_size is not None:  # with slots, it is the user's choice
            self.kernels.uses_causal_mode = True
        if config.streams_weights:  # a graph holds the addresses of its weights
            self.captures = self.compiles = False

    @classmethod  # noqa: B027
    def require_hardware(cls) -> None:
        """Raise an `InputError` if this machine has no such device."""

    @property
    def torch_device(self) -> torch.device:
        return torch.device(self.name)

    @property
    def cache_dtype(self) -> torch.dtype:
        """Of keys and values."""
        return self.dtype

    def quantized_linear(self, weight: QuantizedWeight, bias: Tensor | None) -> nn.Module:
        """A linear layer on this device, from tensors on the host. It keeps the weight small."""
        return DequantizingLinear(weight, bias, self.torch_device)

    def tune(self, model: nn.Module) -> None:  # noqa: B027
        """Rearrange loaded weights for this device's kernels."""

    def prove_untuned(self, model: nn.Module) -> None:  # noqa: B027
        """In place of `tune`, while the linear layers wait for their weights: prove the kernels that they will use."""

    def prove_kernels(self, sizes: KernelSizes) -> None:  # noqa: B027
        """Compare the fused kernels with plain ops at a model's sizes, and turn off any that differs."""

    def agree_on_operators(self, group: Group) -> bool:
        """Turn off on every rank what is off on any. Returns whether an operator has failed since the last call."""
        return False

    def failed_operators(self) -> dict[str, str]:
        """Why each fused operator that differed from plain ops was turned off."""
        return {}

    def before_fp8(self) -> None:  # noqa: B027
        """Called in a run that measures or quantizes, before anything is on the device."""

    def after_fp8(self, model: nn.Module) -> None:  # noqa: B027
        """Called once `model` has its observers or its scales."""

    def should_capture(self, is_decode: bool, tokens: int = 0) -> bool:
        """Whether a step of this kind, with `tokens` in all its rows, is worth a graph."""
        return self.captures and (is_decode or not self.options.limit_hpu_graphs)

    def capture(self, function: Function) -> Function:
        """`function` as a graph. Every call passes the same tensors, and may return the same tensors refilled."""
        return function

    def capture_if_repeated(self, function: Function) -> Function:
        """For a step that is not worth a graph at once. Anything but `function` itself may hold tensors as one does."""
        return function

    def compile(self, function: Function) -> Function:
        """`function` compiled once per shape. It gets a part of a step, such as one layer."""
        return function

    def expect_compilations(self, count: int) -> None:  # noqa: B027
        """Make room for this many more versions of a compiled function."""

    def flush(self) -> None:  # noqa: B027
        """Send queued work to the device, without waiting for it."""

    def synchronize(self) -> None:  # noqa: B027
        """Wait for the device."""

    def discard(self, tensor: Tensor) -> None:  # noqa: B027
        """Free a tensor's memory, and so lose its values, while it keeps the address that graphs hold."""

    def trim_memory(self) -> None:  # noqa: B027
        """Let other processes have the memory of tensors that were freed."""

    @abstractmethod
    def memory(self) -> Memory: ...

    @abstractmethod
    def describe(self) -> dict[str, str]:
        """The hardware, its software and the mode in use, for reports."""

    def cpu_fallbacks(self) -> Counter[str]:
        """How often each op has run on the host for lack of a kernel, in this process."""
        return Counter()

    def profiler_activities(self) -> list[torch.profiler.ProfilerActivity]:
        return [torch.profiler.ProfilerActivity.CPU]

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, (torch.OutOfMemoryError, MemoryError)) or "can't allocate memory" in str(error)

    @contextmanager
    def explaining_memory(self, doing: str, remedy: str) -> Iterator[None]:
        """Turn an allocation failure into a message that says what to change."""
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if isinstance(error, DeviceMemoryError) or not self.is_out_of_memory(error):
                raise
            message = f"Out of {self.name} memory while {doing}. {remedy} ({first_line(error)})"
            raise DeviceMemoryError(message) from error
