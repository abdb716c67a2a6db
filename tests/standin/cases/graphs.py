"""HPU graphs."""

import dataclasses
import gc
import os
import types
from unittest import mock

import habana_frameworks.torch.core as htcore
import torch
from gaudi_standin import stats
from habana_frameworks.torch import hpu
from habana_frameworks.torch.hpex.kernels import RotaryPosEmbeddingHelperV2
from pytest import raises

graphed = hpu.wrap_in_hpu_graph_func
gc.disable()  # a wrapped module is a cycle, and collecting one case's would ruin another's capture


def vector(*values):
    return torch.tensor(values, dtype=torch.float32, device="hpu")


class Scaler(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.factor, self.offset, self.calls = 2.0, vector(0), 0

    def forward(self, x):
        self.calls += 1
        self.scaled = x * self.factor
        return self.scaled + self.offset


def case_python_values_and_rebound_attributes_are_frozen():
    module = hpu.wrap_in_hpu_graph(Scaler())
    module(vector(1))
    module.offset.fill_(1)
    module.factor, module.offset = 100.0, vector(100)
    assert (module(vector(3)).item(), module.calls) == (7, 1)


def case_uploads_and_tensors_in_opaque_objects_are_frozen():
    class Holder:
        tensor, host = vector(1), torch.tensor([10.0])

    holder = Holder()
    add = graphed(lambda holder: holder.tensor + holder.host.to("hpu"))
    add(holder)
    holder.tensor = vector(2)
    holder.host.fill_(20)
    assert add(holder).item() == 11


def case_a_kept_output_goes_stale():
    double = graphed(lambda x: x * 2)
    first = double(vector(1))
    assert double(vector(5)) is first
    assert first.item() == 10


def case_a_tuple_replayed_for_a_list_is_refused():
    add = graphed(lambda pair: pair[0] + pair[1])
    add([vector(1), vector(2)])
    with raises(AssertionError, match=r"list.*tuple"):
        add((vector(1), vector(2)))
    with raises(AssertionError, match="Parameter"):
        add([torch.nn.Parameter(vector(1)), vector(2)])


def case_a_changed_dtype_or_a_host_argument_is_refused():
    double = graphed(lambda x: x * 2)
    double(vector(1))
    with raises(RuntimeError, match="bfloat16"):
        double(vector(1).bfloat16())
    with raises(RuntimeError, match="CPU tensor"):
        double(torch.ones(1))


def case_the_key_holds_shapes_ints_keyword_order_and_slices():
    function, row = graphed(lambda x, a=0, b=0: x + a + b), vector(1, 2, 3)
    for new_graphs, call in (
        (1, lambda: function(vector(1), a=1, b=2)),
        (0, lambda: function(vector(9), a=1, b=2)),
        (1, lambda: function(vector(9, 9), a=1, b=2)),
        (1, lambda: function(vector(9), a=3, b=2)),
        (1, lambda: function(vector(9), b=2, a=1)),
        (1, lambda: function(row[:1])),
        (1, lambda: function(row[1:2])),
        (0, lambda: function(row[1:2])),
        (1, lambda: function(row, -1)),
        (0, lambda: function(row, -2)),
    ):
        with stats.counting() as added:
            call()
        assert (added["graphs"], added["replays"]) == (new_graphs, 1 - new_graphs), call
    with raises(TypeError, match="unhashable"):
        function(dataclasses.make_dataclass("Step", ["tokens"])(row))


def case_replay_copies_into_the_first_arguments_and_not_back():
    bump = graphed(lambda cache: cache.add_(1))
    first, second = vector(0, 0), vector(10, 10)
    bump(first)
    with stats.counting() as same:
        bump(first)
    with stats.counting() as other:
        bump(second)
    assert (same["replay_bytes_copied"], same["ops"], other["replay_bytes_copied"]) == (0, 1, 8)
    assert (first.tolist(), second.tolist()) == ([11, 11], [10, 10])


def case_bypass_max_graphs_warmup_and_clear_cache():
    module = hpu.wrap_in_hpu_graph(Scaler(), max_graphs=1)
    with stats.counting() as added:
        module(vector(1), bypass_hpu_graphs=True)
        module(vector(1))
        assert module(vector(7), warmup_mode=True).item() == 2
        module(vector(1, 2))
        module(vector(1, 2))
        module.clear_cache()
        module(vector(1))
    assert (added["graphs"], added["replays"], module.calls) == (2, 0, 5)


def case_without_the_tensor_cache_writes_reach_the_caller():
    module = types.SimpleNamespace(forward=lambda pair: pair[0].add_(pair[1]) * 2)
    hpu.wrap_in_hpu_graph(module, disable_tensor_cache=True)
    first, second, third, step = vector(0), vector(10), vector(20), vector(1)
    module.forward([first, step])
    assert module.forward((second, step)).item() == 22
    assert (first.item(), second.item()) == (1, 11)
    module.clear_inputs()
    with raises(RuntimeError, match="no storage"):
        second.cpu()
    assert module.forward([third, step]).item() == 42


def case_without_the_tensor_cache_unreturned_tensors_are_unusable():
    for argument, variable, freed in ((True, {}, True), (False, "1", True), (True, "true", False)):
        with mock.patch.dict(os.environ, variable and {"PT_HPUGRAPH_DISABLE_TENSOR_CACHE": variable}):
            module = hpu.wrap_in_hpu_graph(Scaler(), disable_tensor_cache=argument)
            assert module(vector(1)).item() == 2
        if freed:
            with raises(RuntimeError, match="no storage"):
                module.scaled.cpu()
        else:
            assert module.scaled.item() == 2


def case_a_capture_refuses_what_cannot_be_replayed():
    inner = graphed(lambda x: x + 1)
    for message, body in (
        ("host sync", lambda x: x.sum().item()),
        ("host sync", lambda x: x.cpu()),
        ("host sync", lambda x: x[x > 0]),
        ("CPU fallback", lambda x: x.sort(stable=True)),
        ("already in progress", inner),
    ):
        with raises(RuntimeError, match=message):
            graphed(body)(vector(1, 2))
    inner(vector(1))
    with raises(RuntimeError, match="cannot replay"):
        graphed(inner)(vector(1))


def case_writes_through_views_in_a_graph_are_counted():
    write, cache = graphed(lambda cache: cache[:1].add_(1)), vector(0, 0)
    with stats.counting() as added:
        write(cache)
        write(cache)
    assert (added["graph_view_writes"], cache.tolist()) == (2, [2, 0])


def case_replays_redraw_random_numbers_and_repeat_value_checks():
    draw = graphed(lambda: torch.rand(4, device="hpu"))
    assert draw().tolist() != draw().tolist()
    p, table = torch.ones(1, 1, 1, 2, device="hpu"), torch.ones(1, 1, 4, 2, device="hpu")
    rotate = graphed(lambda positions: RotaryPosEmbeddingHelperV2.apply(p, table, table, positions))
    rotate(torch.tensor([[3]], device="hpu"))
    with raises(RuntimeError, match="out of range"):
        rotate(torch.tensor([[4]], device="hpu"))


def case_a_graph_holds_its_memory_until_cleared():
    module = hpu.wrap_in_hpu_graph(Scaler())
    x = torch.ones(1000, device="hpu")
    before = hpu.memory_allocated()
    module(x)
    del module.scaled
    assert hpu.memory_allocated() == before + 8000
    module.clear_cache()
    assert hpu.memory_allocated() == before


def case_a_graph_is_charged_for_what_crosses_its_cuts():
    def step(x):
        crossing, viewed = (x + 1) * 2, (x[:100] + 1).view(10, 10)
        htcore.mark_step()
        return (crossing + 1).sum() + viewed.sum()

    x = torch.ones(1000, device="hpu")
    for disabled, expected in ((False, 4000 + 400 + 4), (True, 400 + 4)):
        function = graphed(step, disable_tensor_cache=disabled)
        before = hpu.memory_allocated()
        with stats.counting() as added:
            assert function(x).item() == function(x).item() == 5200
        assert added["graph_bytes"] == hpu.memory_allocated() - before == expected


def case_without_the_tensor_cache_state_takes_only_a_plain_copy():
    total = vector(0, 0)
    graphed(lambda x: total.copy_(x + 1), disable_tensor_cache=True)(vector(1, 2))
    assert total.tolist() == [2, 3]
    for source in (vector(1), vector(1, 2).bfloat16()):
        graphed(total.copy_)(source)
        with raises(RuntimeError, match="needs that dtype and shape"):
            graphed(total.copy_, disable_tensor_cache=True)(source)


def case_freeing_or_resetting_any_graph_ruins_the_capture_in_progress():
    others = [graphed(lambda x: x + 1)]
    others[0](vector(1))
    spare = hpu.HPUGraph()
    for ruin in (others.clear, spare.reset):
        with raises(RuntimeError, match="freed or reset during this capture"):
            graphed(lambda x, ruin=ruin: ruin() or x + 1)(vector(1))


def case_a_low_level_capture_runs_unless_it_is_dry():
    for dry_run in (False, True):
        graph, total = hpu.HPUGraph(), vector(0)
        with hpu.graph(graph, dry_run=dry_run):
            total.add_(1)
            htcore.mark_step()
            total.add_(1)
        graph.replay()
        assert total.item() == (2 if dry_run else 4)
    with raises(RuntimeError, match="already captured"):
        graph.capture_begin()
    with raises(TypeError):
        hpu.graph(hpu.HPUGraph(), pool=None)
