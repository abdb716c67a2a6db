"""Refuses a compiled graph in which a card would copy a whole buffer in order to write a part of it.

hpu_backend makes a graph functional with AOTAutograd. It turns `index_copy` back into a write in place only if the
buffer is no view and has no other use, and the result feeds nothing outside the device's graph (the bridge 1.19,
pass_reinplace_index_copy_ops and pass_eagerize_leaf_views in dynamo/compile_backend/passes.py).
"""

import operator

import torch

from gaudi_standin import op_table

aten = torch.ops.aten
_PARTIAL_WRITES = {"index_copy", "index_put", "slice_scatter", "select_scatter"}
_passed = set()


def check(graph_module, example_inputs, keeps_mutations):
    """Tracing is slow, so graphs that differ only in their sizes are traced once, and those without a write never."""
    nodes = graph_module.graph.nodes
    outline = (keeps_mutations, *((node.target, *map(str, node.all_input_nodes)) for node in nodes))
    if outline in _passed or not any(map(_may_write, nodes)):
        return
    from torch._dynamo.backends.common import aot_autograd

    def inspect(functional, inputs):
        for write_back in functional.graph.find_nodes(op="call_function", target=aten.copy_.default):
            if fault := _fault(write_back, keeps_mutations):
                raise RuntimeError(f"a card would copy a whole buffer on every call of this graph: {fault}")
        return functional

    aot_autograd(fw_compiler=inspect, keep_inference_input_mutations=True)(graph_module, example_inputs)
    _passed.add(outline)


def _name(node):
    return getattr(node.target, "__name__", node.target).partition(".")[0]


def _may_write(node):
    return node.op.startswith("call") and (node.target is operator.setitem or _name(node).endswith("_"))


def _is_view(node):
    return node.target is operator.getitem or getattr(node.target, "is_view", False)


def _fault(write_back, keeps_mutations):
    buffer, write = write_back.args[:2]
    while _is_view(write):
        write = write.args[0]
    if _name(write) not in _PARTIAL_WRITES:
        return None
    if _name(write) != "index_copy" or write.args[0] is not buffer:
        return "only one index_copy_ into the buffer itself, not a view, is done in place"
    if not keeps_mutations:
        return "keep_input_mutations is off"
    if len(buffer.users) != 2:
        return "the buffer is also read before it is written"
    return "the written buffer feeds an op outside the device's graph" if _leaves_graph(write) else None


def _leaves_graph(node):
    return any(
        _leaves_graph(user)
        if _is_view(user)
        else user.op == "output" or op_table.leaves_compiled_graph_rule(_name(user))(user.args, user.kwargs)
        for user in node.users
    )
