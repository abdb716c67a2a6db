"""With GAUDI_STANDIN_WEIGHTLESS=1, ops are checked and counted but compute nothing, so real sizes cost no time.

Tensors lie over memory that is never touched, and whatever the host reads from the device is zero.
"""

import math
import mmap
import types

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from gaudi_standin.tensors import tensors_in

LARGE = 2**18  # elements of a host tensor that is taken for a weight
routing = types.SimpleNamespace(experts=None)  # of the whole model, which the fused op cannot tell from its arguments
_results = {}


def chosen_share(tokens, top_k):
    """The expected share of experts that some token chooses, if all are equally likely."""
    if routing.experts is None:
        raise RuntimeError("without values, fused experts need weightless.routing.experts to be set")
    return 1 - (1 - top_k / routing.experts) ** tokens


def nothing(*args, **kwargs):
    """What a graph records in place of a kernel."""


def zeros_like(tensor):
    """What the host reads from a device tensor."""
    return torch.zeros(tensor.shape, dtype=tensor.dtype)


def run(op, args, kwargs):
    """Stands in for `op` on host tensors: the results have the right layouts, and no values."""
    if op is torch.ops.aten._local_scalar_dense.default:
        return zeros_like(args[0]).item()
    if op is torch.ops.aten.equal.default:
        return True
    result, resized = _on_meta(op, args, kwargs)
    for name, meta in resized.items():
        kwargs[name].set_(_untouched(meta))
    return result if op._schema.is_mutable else _map(_untouched, result)


def _on_meta(op, args, kwargs):
    """The result on the meta device, and the `out` arguments that it resized. Meta kernels are slow, so it is kept."""
    key = (op, _describe(args), _describe(tuple(kwargs.items())))
    if key not in _results:
        meta_kwargs = {name: _map(_to_meta, value) for name, value in kwargs.items()}
        if "device" in kwargs:
            meta_kwargs["device"] = torch.device("meta")
        result = op(*_map(_to_meta, args), **meta_kwargs)
        tensors = {name: value for name, value in meta_kwargs.items() if isinstance(value, torch.Tensor)}
        resized = {name: meta for name, meta in tensors.items() if meta.shape != kwargs[name].shape}
        _results[key] = result, resized
    return _results[key]


def _describe(value):
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, value.stride()
    if isinstance(value, (list, tuple)):
        return tuple(map(_describe, value))
    return type(value), value


def _map(function, value):
    if isinstance(value, (list, tuple)):
        return type(value)([_map(function, item) for item in value])
    return function(value) if isinstance(value, torch.Tensor) else value


def _to_meta(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _untouched(meta):
    return torch.empty_strided(meta.shape, meta.stride(), dtype=meta.dtype, device="cpu")


def _untouched_zeros(meta):
    memory = mmap.mmap(-1, meta.untyped_storage().nbytes(), flags=mmap.MAP_PRIVATE)
    return torch.frombuffer(memory, dtype=meta.dtype).as_strided(meta.shape, meta.stride())


class SkipHostWeights(TorchDispatchMode):
    """While a checkpoint of zeros loads, a host op from large tensors to a large tensor gives zeros at no cost."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op is torch.ops.aten.empty.memory_format and math.prod(args[0]) >= LARGE and _stays_on_host(args, kwargs):
            return _untouched_zeros(_on_meta(op, args, kwargs | {"device": None})[0])  # a copy into it will be skipped
        if op.is_view or not _works_on_weights(op, args, kwargs):
            return op(*args, **kwargs)
        result, _ = _on_meta(op, args, kwargs)
        if not isinstance(result, torch.Tensor) or result.numel() < LARGE or result.dtype is torch.bool:
            return op(*args, **kwargs)
        return kwargs.get("out", args[0]) if op._schema.is_mutable else _untouched_zeros(result)


def _works_on_weights(op, args, kwargs):
    is_large = any(tensor.numel() >= LARGE for tensor in tensors_in(args))
    return is_large and _stays_on_host(args, kwargs) and torch.Tag.dynamic_output_shape not in op.tags


def _stays_on_host(args, kwargs):
    return all(tensor.is_cpu for tensor in tensors_in(args)) and str(kwargs.get("device") or "cpu") == "cpu"
