"""The Python side of kernels.cpp."""

import ctypes
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils._python_dispatch import _disable_current_modes

from optimum_gen.devices.cpu.experts import mix_sorted
from optimum_gen.devices.kernels import Kernels
from optimum_gen.options import Options

Argument = Tensor | int | float | None
THIN_WIDTH = 16  # with more tokens a row than this, torch's blocked attention is faster than ours
PACKING_ELEMENTS = 1 << 20  # packed at a time, so that a large weight is never held twice
LINEAR_SIGNATURE = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4, *[ctypes.c_int64] * 5)


class NativeKernels(Kernels):
    def __init__(self, options: Options, library: ctypes.CDLL) -> None:
        super().__init__(options)
        self.fuses_attention = True
        self.library = library
        library.copy_rows.errcheck = library.attend.errcheck = _require_in_bounds
        self.panel_width: int = library.panel_width()
        self.recorder: Callable[[Callable[[], object], object], None] | None = None  # set while a tape records
        self._linear = LINEAR_SIGNATURE(("linear", library))  # takes plain integers, which is cheaper than `bind`

    def bind(self, name: str, *arguments: Argument) -> Callable[[], object]:
        """A call with its arguments converted. It holds addresses only: the caller keeps the tensors alive."""
        return partial(getattr(self.library, name), *map(_to_c, arguments))

    def launch(self, name: str, *arguments: Argument) -> None:
        call = self.bind(name, *arguments)
        call()
        if self.recorder is not None:
            self.recorder(call, arguments)

    def launch_whole(self, call: Callable[[], object]) -> None:
        """Run Python whose work depends on tensor values. A tape replays `call` itself, not what it did."""
        recorder, self.recorder = self.recorder, None
        if recorder is None:
            call()
            return
        try:
            with _disable_current_modes():
                call()
        finally:
            self.recorder = recorder
        recorder(call, None)

    def experts(self, block: Any, hidden: Tensor, routing: Tensor, weights: Tensor) -> Tensor:
        own = [block.experts[index] for index in block.experts_range]
        is_packed = all(type(linear) is PackedLinear for expert in own for linear in (expert.w1, expert.w2, expert.w3))
        mix = partial(mix_sorted, self._project) if is_packed else super().experts
        output = torch.empty_like(hidden)
        self.launch_whole(lambda: output.copy_(mix(block, hidden, routing, weights)))
        return output

    def _project(self, linear: "PackedLinear", source: int, target: int, rows: int) -> None:
        packed, sizes = linear.packed, (rows, linear.in_features, linear.out_features)
        self._linear(source, packed.data_ptr(), None, target, *sizes, packed.dtype == torch.bfloat16, _threads())

    def add_adapters(
        self, output: Tensor, hidden: Tensor, down: Tensor, up: Tensor, owners: Tensor, rows: Tensor
    ) -> Tensor:
        (ranks, inputs), outputs, width = down.shape, output.shape[-1], hidden.shape[:-1].numel() // len(rows)
        tokens, shapes = len(rows) * width, (up.shape, owners.shape, hidden.numel(), output.numel())
        if shapes != ((ranks, outputs), (ranks,), tokens * inputs, tokens * outputs):
            raise ValueError(f"the adapters do not fit {len(rows)} rows of {hidden.shape} and {output.shape}")
        output, sizes = _dense(output), (len(rows), width, ranks, inputs, outputs, down.dtype == torch.bfloat16)
        self.launch("add_adapters", _dense(hidden), down, up, owners, rows.contiguous(), output, *sizes, _threads())
        return output

    def rms_norm(self, hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
        hidden, size = _dense(hidden), hidden.shape[-1]
        output = torch.empty_like(hidden)
        self.launch("rms_norm", hidden, _dense(weight), output, hidden.numel() // size, size, float(eps), _threads())
        return output

    def rotate(self, heads: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
        if interleaved:
            return super().rotate(heads, cos, sin, interleaved)
        rows, width, count, size = heads.shape
        output = torch.empty(heads.shape, dtype=torch.float32)
        self.launch("rotate", _dense(heads), _dense(cos), _dense(sin), output, rows * width, count, size, _threads())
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
    ) -> Tensor:
        (rows, _, width, size), (_, kv_heads, prefix, _) = query.shape, key.shape
        if mask is None or width > THIN_WIDTH:
            return super().attention(query, key, value, mask, scale, softmax_mode, recompute)
        key, value = key.float(), value.float()  # before the strides are read, which a conversion changes
        stride = key.stride(1 if kv_heads > 1 else 0)
        layout = (kv_heads * stride, stride, size, 1)
        if any(n > 1 and x.stride(i) != layout[i] for x in (key, value) for i, n in enumerate(x.shape)):
            key, value, stride = key.contiguous(), value.contiguous(), prefix * size
        pool = (key, value, None, None, rows, kv_heads, prefix, stride)
        return self._attend(query, mask, scale, pool)

    def walk_pages(self, query: Tensor, keys: Tensor, values: Tensor, step: Any, scale: float) -> Tensor:
        """Attention over the flat pool, through each row's page table."""
        pages, kv_heads, size = step.grid
        indices = (step.page_table.contiguous(), step.positions.contiguous())
        pool = (keys, values, *indices, pages, kv_heads, size, size * keys.shape[1])
        return self._attend(query, step.mask, scale, pool)

    def _attend(self, query: Tensor, mask: Tensor, scale: float, pool: tuple[Argument, ...]) -> Tensor:
        rows, heads, width, size = query.shape
        output = torch.empty(rows, width, heads, size, dtype=torch.float32)
        sizes = (rows, width, heads, mask.shape[1], mask.shape[-1], size)
        self.launch(
            "attend", _dense(query.transpose(1, 2)), _dense(mask), output, *pool, *sizes, float(scale), _threads()
        )
        return output.transpose(1, 2)


class PackedLinear(nn.Module):
    """A linear layer whose weight lies in the order that the kernel reads it: [panels, inputs, panel width]."""

    def __init__(self, linear: nn.Linear, kernels: NativeKernels) -> None:
        super().__init__()
        self.kernels = kernels
        self.out_features, self.in_features = linear.weight.shape
        self.packed = nn.Parameter(_pack(linear.weight, kernels.panel_width), requires_grad=False)
        self.bias = linear.bias

    def forward(self, hidden: Tensor) -> Tensor:
        if hidden.shape[-1] != self.in_features:
            raise ValueError(f"expected {self.in_features} input features, got {hidden.shape[-1]}")
        output = torch.empty(*hidden.shape[:-1], self.out_features, dtype=torch.float32)
        if output.numel():
            sizes = (output.numel() // self.out_features, self.in_features, self.out_features)
            is_bfloat16, bias = self.packed.dtype == torch.bfloat16, None if self.bias is None else _dense(self.bias)
            self.kernels.launch("linear", _dense(hidden), self.packed, bias, output, *sizes, is_bfloat16, _threads())
        return output


def pack_weights(model: nn.Module, kernels: NativeKernels) -> None:
    """Matrices keep their dtype; everything that they meet becomes float32."""
    for path in [path for path, _ in model.named_modules()]:
        module = model.get_submodule(path)
        if isinstance(module, nn.Embedding):
            module.register_forward_hook(lambda _module, _inputs, output: output.float())
            continue
        if isinstance(module, nn.Linear):
            module = PackedLinear(module, kernels)
            model.set_submodule(path, module)
        for name, parameter in list(module.named_parameters(recurse=False)):
            if name != "packed":
                setattr(module, name, nn.Parameter(parameter.float(), requires_grad=False))


def _pack(weight: Tensor, panel: int) -> Tensor:
    outputs, inputs = weight.shape
    dtype = torch.bfloat16 if weight.dtype == torch.bfloat16 else torch.float32
    pair = 2 * panel  # the kernel takes two panels at a time
    packed = torch.empty(-(-outputs // pair) * 2, inputs, panel, dtype=dtype)
    stride = max(PACKING_ELEMENTS // max(inputs, 1) // pair, 1) * pair
    for start in range(0, outputs, stride):
        rows = weight[start : start + stride]
        rows = F.pad(rows, (0, 0, 0, -len(rows) % pair)) if len(rows) % pair else rows
        count = len(rows) // panel
        target, halves = packed[start // panel :][:count], rows.view(count, 2, panel // 2, inputs)
        if dtype == torch.bfloat16:  # each 32-bit word pairs a feature of the first half with one of the second
            target.view(count, inputs, panel // 2, 2).copy_(halves.permute(0, 3, 2, 1))
        else:
            target.view(count, inputs, 2, panel // 2).copy_(halves.permute(0, 3, 1, 2))
    return packed


def _require_in_bounds(status: Any, kernel: Any, _arguments: Any) -> Any:
    if status:
        raise IndexError(f"{kernel.__name__} was given an index outside its tensor")
    return status


def _dense(tensor: Tensor) -> Tensor:
    return tensor.float().contiguous()


def _threads() -> int:
    return torch.get_num_threads()


def _to_c(argument: Argument) -> object:
    if isinstance(argument, Tensor):
        return ctypes.c_void_p(argument.data_ptr())
    if argument is None:
        return ctypes.c_void_p()
    return ctypes.c_double(argument) if isinstance(argument, float) else ctypes.c_int64(argument)
