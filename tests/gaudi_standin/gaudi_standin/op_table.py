"""Which ops make the host wait, and which cannot be part of a compiled graph."""

import torch

_SYNC_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_INDEXING = {"index", "index_put", "_index_put_impl"}
ONLY_IN_GRAPHS = {"convert_from_uint4"}
_OUTSIDE_COMPILED_GRAPHS = {"index", "nonzero", "_unique2", "unique_dim", "bincount", "addcmul"}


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


def sync_rule(name, tags):
    if name in _INDEXING:
        return _has_boolean_index
    if name == "repeat_interleave":
        return _lacks_output_size
    return always if _SYNC_TAGS.intersection(tags) else never


def leaves_compiled_graph_rule(name):
    if name == "_index_put_impl":
        return _skips_an_axis
    return always if name in _OUTSIDE_COMPILED_GRAPHS else never
