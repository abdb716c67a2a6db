"""Where a card treats an op differently from a CPU."""

import torch

from gaudi_standin import settings

_SYNC_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_INDEXING = {"index", "index_put", "_index_put_impl"}
_WITHOUT_FP16 = {"silu", "tril", "triu", "max", "_index_put_impl", "exponential"}
_OUTSIDE_COMPILED_GRAPHS = {"index", "nonzero", "_unique2", "unique_dim", "bincount", "addcmul"}
_LONGEST_STABLE_SORT = 37


def never(args, kwargs):
    return False


def always(args, kwargs):
    return True


def _has_boolean_index(args, kwargs):
    return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])


def _skips_an_axis(args, kwargs):
    return any(index is None for index in args[1])


def _lacks_output_size(args, kwargs):
    return kwargs.get("output_size") is None


def _is_integer(args, kwargs):
    return args[0].dtype in (torch.int32, torch.int64)


def _is_fp16(args, kwargs):
    return args[0].dtype == torch.float16


def _is_unsupported_sort(args, kwargs):
    values = args[0]
    if not kwargs.get("stable") or not values.dim():
        return _is_integer(args, kwargs)
    axis = kwargs.get("dim", -1) % values.dim()
    return _is_integer(args, kwargs) or axis == 0 or values.shape[axis] > _LONGEST_STABLE_SORT


def sync_rule(name, tags):
    if name in _INDEXING:
        return _has_boolean_index
    if name == "repeat_interleave":
        return _lacks_output_size
    return always if _SYNC_TAGS.intersection(tags) else never


def cpu_fallback_rule(name):
    if name in _WITHOUT_FP16 and settings.RELEASE <= (1, 19):
        return _is_fp16
    return {"sort": _is_unsupported_sort, "topk": _is_integer}.get(name, never)


def leaves_compiled_graph_rule(name):
    if name == "_index_put_impl":
        return _skips_an_axis
    return always if name in _OUTSIDE_COMPILED_GRAPHS else never
