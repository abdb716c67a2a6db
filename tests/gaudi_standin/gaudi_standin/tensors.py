"""Device tensors are plain tensors whose storage is labelled hpu and lies over host memory."""

import torch

from gaudi_standin.backend import DEVICE, empty_tensor
from gaudi_standin.memory import Allocation

CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_set_storage = torch.ops.aten.set_.source_Storage_storage_offset.redispatch


def device_storage(host):
    allocation = Allocation(host)
    storage = torch._C._construct_storage_from_data_pointer(host.untyped_storage().data_ptr(), DEVICE, allocation.size)
    storage.allocation = allocation  # torch keeps the Python object, and so this, as long as the storage
    return storage


def point_at(tensor, host):
    """Give a device tensor the memory and layout of a CPU tensor."""
    _set_storage(CPU_KEYS, tensor, device_storage(host), host.storage_offset(), host.shape, host.stride())
    return tensor


def on_device(host):
    return point_at(empty_tensor(host.dtype), host)


def allocation_of(tensor):
    return tensor.untyped_storage().allocation


def layout_of(tensor):
    return tensor.shape, tensor.stride(), tensor.storage_offset()


def host_alias(tensor, layout=None):
    """A CPU tensor over the same bytes."""
    allocation = tensor.untyped_storage().allocation
    if not allocation.live:
        raise RuntimeError(
            "this tensor has no storage: an HPU graph with the tensor cache disabled freed it. "
            "Return it from the graph, or name it in cache_tensors_list."
        )
    shape, stride, offset = layout or layout_of(tensor)
    base = allocation.base
    if base.dtype is tensor.dtype:
        return base.as_strided(shape, stride, offset)
    return base.new_empty(0, dtype=tensor.dtype).set_(base.untyped_storage(), offset, shape, stride)


def is_view(tensor):
    """Judged by layout, because inference mode does not track `_base`."""
    return layout_of(tensor) != layout_of(allocation_of(tensor).base)


def tensors_in(value):
    """The tensors in nested lists, tuples and dicts. Other objects are not entered."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, (list, tuple, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)
