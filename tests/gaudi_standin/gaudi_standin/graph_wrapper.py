"""`wrap_in_hpu_graph`: one graph per key, with the arguments and outputs of the call that captured it.

What a graph keeps with the tensor cache disabled is from `HPUGraph::mark_user_outputs`, and `wrapped_hpugraph_forward`
in hpu/graphs.py. Using anything else that it made is refused. To be cautious, a tensor counts as a kept view if it
crosses a cut and is then read through a view, even one made later.
"""

import functools
import os

import torch

from gaudi_standin import stats
from gaudi_standin.graphs import HPUGraph, capturing
from gaudi_standin.tensors import allocation_of, host_alias, is_view, layout_of, tensors_in


def _key(value):
    if isinstance(value, torch.Tensor):
        if value.is_cpu:
            raise RuntimeError(f"an HPU graph was given a CPU tensor of shape {tuple(value.shape)}")
        return (allocation_of(value).base.shape, layout_of(value)) if is_view(value) else value.shape
    if isinstance(value, dict):
        return tuple((name, _key(item)) for name, item in value.items())
    if isinstance(value, (list, tuple)):
        return tuple(_key(item) for item in value)
    return hash(value)


def _changed_tensors(captured, given, same_types):
    """Pairs each tensor of the capture call with the other tensor that this call has in its place."""
    if same_types and type(captured) is not type(given):
        raise AssertionError(f"HPU graph captured with {type(captured)} but replayed with {type(given)}")
    if isinstance(captured, torch.Tensor):
        if (captured.dtype, captured.shape) != (given.dtype, given.shape):
            raise RuntimeError(
                f"HPU graph captured with {captured.dtype} {tuple(captured.shape)} "
                f"but replayed with {given.dtype} {tuple(given.shape)}"
            )
        if allocation_of(captured) is not allocation_of(given) or layout_of(captured) != layout_of(given):
            yield captured, given
    elif isinstance(captured, dict):
        if captured.keys() != given.keys():
            raise AssertionError(f"HPU graph captured with keys {list(captured)} but replayed with {list(given)}")
        for name, item in captured.items():
            yield from _changed_tensors(item, given[name], same_types)
    elif isinstance(captured, (list, tuple)):
        for old, new in zip(captured, given, strict=False):
            yield from _changed_tensors(old, new, same_types)


def _allocations(value):
    return {allocation_of(tensor) for tensor in tensors_in(value) if not tensor.is_cpu}


class CopyingGraph:
    """The default: later arguments are copied over the first call's, and nothing is copied back."""

    caches_tensors = True

    def __init__(self, function, args, kwargs, kept):
        self.graph, self.inputs = HPUGraph(), (args, kwargs)
        self.graph.caches_tensors = self.caches_tensors
        with capturing(self.graph):
            self.outputs = function(*args, **kwargs)

    def replay(self, inputs):
        for captured, given in _changed_tensors(self.inputs, inputs, same_types=True):
            with torch.no_grad():
                captured.copy_(given)
            stats.counts["replay_bytes_copied"] += given.nbytes
        self.graph.replay()

    def clear_inputs(self):
        """Acts only with the tensor cache disabled."""


class RebindingGraph(CopyingGraph):
    """With the tensor cache disabled, the graph works on each call's own tensors.

    Of what it made, it keeps its outputs, views that cross a cut and the results of collectives.
    """

    caches_tensors = False

    def __init__(self, function, args, kwargs, kept):
        super().__init__(function, args, kwargs, kept)
        self.latest_inputs = self.inputs
        self.returned = _allocations(self.outputs)
        recording = self.graph.recording
        recording.keep(self.returned | _allocations(kept))
        for allocation in set(recording.created) - recording.kept:
            allocation.release()

    def replay(self, inputs):
        # Recorded calls cannot be re-pointed, so the new values are lent to the old buffers and moved back.
        for allocation in self.returned:
            allocation.acquire()
        with torch.inference_mode():
            loans = [
                (allocation_of(captured), _alias_even_if_freed(captured), host_alias(given))
                for captured, given in _changed_tensors(self.inputs, inputs, same_types=False)
            ]
            saved = [(buffer.clone(), given.clone()) for _, buffer, given in loans]
            for (_, buffer, _), (_, new) in zip(loans, saved, strict=True):
                buffer.copy_(new)
            self.graph.replay()
            results = [
                (given, buffer.clone())
                for allocation, buffer, given in loans
                if allocation in self.graph.recording.written
            ]
            for (allocation, buffer, _), (old, _) in zip(loans, saved, strict=True):
                if allocation not in self.returned:
                    buffer.copy_(old)
            for given, result in results:
                given.copy_(result)
        self.latest_inputs = inputs

    def clear_inputs(self):
        for captured, latest in zip(tensors_in(self.inputs), tensors_in(self.latest_inputs), strict=False):
            if allocation_of(captured) in self.graph.recording.written:
                allocation_of(latest).release()


def _alias_even_if_freed(tensor):
    return allocation_of(tensor).base.view(tensor.dtype).as_strided(*layout_of(tensor))


def _graphed(function, graphs, disable_tensor_cache, max_graphs):
    @functools.wraps(function)
    def call(*args, bypass_hpu_graphs=False, warmup_mode=False, cache_tensors_list=None, **kwargs):
        if bypass_hpu_graphs:
            return function(*args, **kwargs)
        key = _key((args, kwargs)), torch.is_autocast_enabled("hpu")
        if key in graphs:
            if not warmup_mode:
                graphs[key].replay((args, kwargs))
        elif max_graphs is not None and len(graphs) >= max_graphs:
            return function(*args, **kwargs)
        else:
            override = os.environ.get("PT_HPUGRAPH_DISABLE_TENSOR_CACHE")
            rebinds = disable_tensor_cache if override is None else override == "1"
            graphs[key] = (RebindingGraph if rebinds else CopyingGraph)(function, args, kwargs, cache_tensors_list)
        return graphs[key].outputs

    return call


def wrap_in_hpu_graph_func(func, asynchronous=False, disable_tensor_cache=False, dry_run=False, max_graphs=None):
    return _graphed(func, {}, disable_tensor_cache, max_graphs)


def wrap_in_hpu_graph(module, asynchronous=False, disable_tensor_cache=False, dry_run=False, max_graphs=None):
    graphs = {}

    def clear_inputs():
        for captured in graphs.values():
            captured.clear_inputs()

    module.forward = _graphed(module.forward, graphs, disable_tensor_cache, max_graphs)
    module.clear_cache, module.clear_inputs = graphs.clear, clear_inputs
    return module
