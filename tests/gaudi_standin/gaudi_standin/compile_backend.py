"""`hpu_backend` for torch.compile, and the refusal of every other way to compile for the device.

vllm-gaudi's ops/causal_conv1d_pytorch.py reports that `where` on integers is miscompiled. An op with a NaN constant
runs outside the compiled graph, according to the bridge's compile_backend/shared_layer.py.
"""

import itertools
import math

import torch

from gaudi_standin import in_place, recipes, settings
from gaudi_standin.dynamo import hide_from_dynamo
from gaudi_standin.execution import state

_DEFAULT_OPTIONS = {
    "keep_input_mutations": True,
    "force_static_compile": False,
    "use_eager_fallback": True,
    "use_graph_freezing": False,
}
_INTEGERS = (torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64)
_graph_numbers = itertools.count()


def _refuse_miscompiled(node):
    result = node.meta.get("example_value")
    if node.target in (torch.where, "where") and isinstance(result, torch.Tensor) and result.dtype in _INTEGERS:
        raise RuntimeError("hpu_backend is reported to miscompile where on integers")


def _has_nan_constant(node):
    return any(isinstance(value, float) and math.isnan(value) for value in (*node.args, *node.kwargs.values()))


def hpu_backend(graph_module, example_inputs, options=None):
    if settings.LAZY:
        raise RuntimeError("torch.compile is not supported in lazy mode")
    if unknown := sorted(set(options or ()) - set(_DEFAULT_OPTIONS)):
        raise AttributeError(f"hpu_backend has no option named {', '.join(unknown)}")
    options = {**_DEFAULT_OPTIONS, **(options or {})}
    for node in graph_module.graph.nodes:
        _refuse_miscompiled(node)
        if _has_nan_constant(node) and not options["use_eager_fallback"]:
            raise AssertionError(f"{node} would run eagerly for its NaN, and use_eager_fallback is off")
    in_place.check(graph_module, example_inputs, options["keep_input_mutations"])
    number = next(_graph_numbers)

    @hide_from_dynamo
    def run(*inputs):
        # One dynamo graph may have symbolic shapes, and the card still compiles each actual shape.
        shapes = tuple(value.shape if isinstance(value, torch.Tensor) else value for value in inputs)
        recipes.require((number, shapes), f"hpu_backend graph {number}")
        outer, state.compiled_options = state.compiled_options, options
        try:
            return graph_module.forward(*inputs)
        finally:
            state.compiled_options = outer

    return run


def _uses_device(graph_module):
    values = (node.meta.get("example_value") for node in graph_module.graph.nodes)
    return any(isinstance(value, torch.Tensor) and value.device.type == "hpu" for value in values)


def _guarded(compile_graph):
    def call(self, graph_module, *args, **kwargs):
        if _uses_device(graph_module):
            settings.refuse_late_changes()
            if settings.LAZY:
                raise RuntimeError("torch.compile is not supported in lazy mode")
            if self.compiler_name != "hpu_backend":
                raise RuntimeError(f"only hpu_backend compiles for hpu, not {self.compiler_name}")
            if self.dynamic:
                raise RuntimeError("torch.compile(dynamic=True) is not dependable on hpu")
        return compile_graph(self, graph_module, *args, **kwargs)

    return call


def install():
    """Refuses at the first call, not in torch.compile itself: libraries decorate functions that never run."""
    for wrapper in (torch._TorchCompileWrapper, torch._TorchCompileInductorWrapper):
        wrapper.__call__ = _guarded(wrapper.__call__)
