"""Gives torch the device "hpu" and its kernels, for the rest of the process."""

import functools
import math

import torch

from gaudi_standin import settings, transfers
from gaudi_standin.backend import DEVICE, DISPATCH_KEY, register
from gaudi_standin.dispatch import DeviceOp, check_device, new_tensor
from gaudi_standin.dynamo import hide_from_dynamo
from gaudi_standin.memory import pool
from gaudi_standin.tensors import (
    CPU_KEYS,
    allocation_of,
    device_storage,
    host_alias,
)

aten = torch.ops.aten
_METADATA_OPS = (
    aten.as_strided.default,
    aten.view.default,
    aten._reshape_alias.default,
    aten.unfold.default,
    aten.set_.source_Storage,
    aten.set_.source_Storage_storage_offset,
    aten.set_.source_Tensor,
    aten.is_set_to.default,
)
# torch would split these into several ops, with writes through views and syncs that a card does not have.
_WHOLE_OPS = (
    aten.linear.default,
    aten.matmul.default,
    aten.embedding.default,
    aten.index.Tensor,
    aten.constant_pad_nd.default,
    aten.repeat.default,
    aten.native_layer_norm.default,
    aten.slice_scatter.default,
    aten.select_scatter.default,
    aten.logsumexp.default,
)
# torch runs these as an allocation and an out= op. That makes replays fast, and without replays one call is faster.
_WHOLE_OPS_IN_EAGER_MODE = (
    aten.add.Tensor,
    aten.sub.Tensor,
    aten.mul.Tensor,
    aten.div.Tensor,
    aten.cat.default,
    aten.clone.default,
    aten.silu.default,
    aten.gelu.default,
    aten._softmax.default,
)

# A Library unregisters its kernels when it is collected.
_all_ops = torch.library.Library("_", "IMPL")
_aten_ops = torch.library.Library("aten", "IMPL")
_device_op = functools.cache(DeviceOp)


@hide_from_dynamo
def _run_any_op(op, *args, **kwargs):
    return _device_op(op)(*args, **kwargs)


@hide_from_dynamo
def _run_metadata_op(op, *args, **kwargs):
    return op.redispatch(CPU_KEYS, *args, **kwargs)


@hide_from_dynamo
def _allocate(make, size, *stride, dtype=None, device=None, memory_format=None, layout=None, pin_memory=None):
    check_device(device)
    dtype = dtype or torch.get_default_dtype()
    pool.check_room(math.prod(size) * dtype.itemsize)  # before the host is asked for more than it has
    options = {"memory_format": memory_format} if memory_format else {}
    host = make(size, *stride, dtype=dtype, device="cpu", **options)
    # Leftover bytes must not trip the int32 check when only a part of the tensor is written.
    return new_tensor(host.zero_() if dtype is torch.int64 and not settings.WEIGHTLESS else host)


@hide_from_dynamo
def _reshape_temporary(temporary, size):
    """torch ends some ops with this. The result is a tensor of its own, not a view."""
    result = aten.view.default.redispatch(CPU_KEYS, temporary, size)
    allocation_of(result).base = host_alias(result)
    return result


@hide_from_dynamo
def _constant(value, *args, **kwargs):
    return value


def _make_storages_cloneable():
    """The device has no C++ allocator, so deepcopy would crash the process."""
    clone = torch.UntypedStorage.clone

    def clone_storage(storage):
        if not hasattr(storage, "allocation"):
            return clone(storage)
        base = storage.allocation.base
        copy = clone(base.untyped_storage())
        return device_storage(base.new_empty(0).set_(copy, base.storage_offset(), base.shape, base.stride()))

    torch.UntypedStorage.clone = clone_storage


def _make_tensors_printable():
    """torch formats floats through float64, which the device refuses."""
    format_values = torch._tensor_str._tensor_str
    torch._tensor_str._tensor_str = lambda tensor, indent: format_values(
        tensor.cpu() if tensor.device == DEVICE else tensor, indent
    )


def install(device_module):
    register(device_module)
    _all_ops.fallback(_run_any_op, DISPATCH_KEY)
    _all_ops.fallback(torch.library.fallthrough_kernel, f"Autocast{DISPATCH_KEY}")
    kernels = {
        aten.empty.memory_format: functools.partial(_allocate, torch.empty),
        aten.empty_strided.default: functools.partial(_allocate, torch.empty_strided),
        aten._copy_from.default: transfers.copy_from,
        aten._to_copy.default: transfers.to_copy,
        aten._unsafe_view.default: _reshape_temporary,
        aten._fused_sdp_choice.default: functools.partial(_constant, 0),  # torch's own SDPA takes its math path
        # Lets Module.to move a parameter in place, which keeps tied weights tied.
        aten._has_compatible_shallow_copy_type.default: functools.partial(_constant, True),
        **{op: functools.partial(_run_metadata_op, op) for op in _METADATA_OPS},
        **{op: DeviceOp(op) for op in _WHOLE_OPS + (() if settings.LAZY else _WHOLE_OPS_IN_EAGER_MODE)},
    }
    for op, kernel in kernels.items():
        _aten_ops.impl(op, kernel, DISPATCH_KEY)
    _make_storages_cloneable()
    _make_tensors_printable()
