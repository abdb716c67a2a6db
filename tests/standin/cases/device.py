"""Tensors, counters, memory and metrics, in either mode."""

import copy
import os
from unittest import mock

import habana_frameworks.torch.core as htcore
import torch
from gaudi_standin import stats
from habana_frameworks.torch import hpu
from habana_frameworks.torch.hpu import metrics
from habana_frameworks.torch.utils.internal import is_lazy
from pytest import raises
from torch.testing import assert_close


def ones(*shape, **options):
    return torch.ones(shape, device="hpu", **options)


def case_a_network_matches_the_cpu_and_stays_tied():
    nn = torch.nn
    network = nn.Sequential(nn.Embedding(9, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 9))
    network[3].weight = network[0].weight
    tokens = torch.tensor([[1, 5, 8]])
    expected = network(tokens)
    network.to("hpu")
    assert network[3].weight is network[0].weight
    assert str(network[0].weight.device) == "hpu:0"
    assert_close(network(tokens.to("hpu")).cpu(), expected)
    with torch.inference_mode():
        assert_close(copy.deepcopy(network)(tokens.to("hpu")).to("cpu"), expected)


def case_a_tensor_left_on_the_host_is_refused():
    x = ones(2, 3)
    for mix in (
        lambda: x + torch.ones(3),
        lambda: x @ torch.ones(3, 1),
        lambda: x[torch.tensor([0])],
        lambda: x.index_copy_(0, torch.tensor([0]), ones(1, 3)),
        lambda: torch.cat([x, torch.ones(2, 3)]),
        lambda: torch.nn.functional.embedding(torch.tensor([0]), x),
        lambda: torch.tensor(1.0).add_(x.sum()),
    ):
        with raises(RuntimeError, match="device"):
            mix()
    assert (x * torch.tensor(2.0)).sum().item() == 12


def case_unsupported_dtypes_and_device_indices_are_refused():
    for make in (lambda: ones(2).double(), lambda: torch.ones(2).double().to("hpu"), lambda: ones(2) * 1j):
        with raises(RuntimeError, match="not supported on hpu"):
            make()
    for make in (lambda: torch.ones(2, device="hpu:1"), lambda: ones(2).to("hpu:1")):
        with raises(RuntimeError, match="always hpu:0"):
            make()


def case_a_late_change_of_mode_is_refused():
    for name, value in (("PT_HPU_LAZY_MODE", "0" if is_lazy() else "1"), ("PT_HPU_ENABLE_LAZY_COLLECTIVES", "true")):
        for use in (htcore.mark_step, is_lazy, lambda: torch.ones(1).to("hpu")):
            with mock.patch.dict(os.environ, {name: value}), raises(RuntimeError, match=f"{name} changed"):
                use()


def case_each_host_read_is_one_sync():
    x = ones(4)
    mask = x > 0
    reads = (x.cpu, x.tolist, x.nonzero, x.unique, hpu.synchronize, x[0].item, lambda: bool(x[0]), lambda: x[mask])
    for read in reads:
        with stats.counting() as added:
            read()
        assert added["syncs"] == 1, read


def case_ops_and_uploads_are_counted_but_views_are_not():
    with stats.counting() as added:
        x = torch.ones(2, 3).to("hpu")
        (x.t()[1:].unsqueeze(0) + 1).softmax(-1)
    assert (added["uploads"], added["ops"], added["syncs"]) == (1, 2, 1)


def case_writes_through_views_land_and_are_counted():
    with torch.inference_mode(), stats.counting() as added:
        x = torch.zeros(2, 2, device="hpu")
        x.add_(1)
        x[0].add_(1)
        x[1] = torch.tensor([5.0, 6.0])
    assert x.tolist() == [[2, 2], [5, 6]]
    assert (added["view_writes"], added["graph_view_writes"]) == (2, 0)


def compilations_of(work):
    hpu.synchronize()
    with stats.counting() as added:
        work()
        htcore.mark_step()
    return added["compilations"]


def case_new_shapes_and_integers_compile_but_new_values_do_not():
    x, other = ones(7, 11), ones(7, 11) * 3
    assert compilations_of(lambda: (x / 0.5).exp()) == (1 if is_lazy() else 2)
    assert compilations_of(lambda: (other / 0.25).exp()) == 0
    assert compilations_of(lambda: x[1].sin().cos()) == (1 if is_lazy() else 2)
    assert compilations_of(lambda: x[2].sin().cos()) == 1
    assert compilations_of(lambda: x.topk(2)) == 1
    assert compilations_of(lambda: x.topk(3)) == 1


def case_cpu_fallbacks_are_counted():
    logits, integers = ones(2, 100), ones(2, 100, dtype=torch.int64)
    with stats.counting() as added:
        logits.sort()
        logits[:, :37].sort(stable=True)
    assert added["cpu_fallbacks"] == 0
    with metrics.metric_localcontext("cpu_fallback") as metric:
        logits.sort(stable=True)
        logits.argsort(stable=True, dim=0)
        integers.topk(1)
    assert dict(metric.stats())["TotalNumber"] == 3
    with mock.patch.dict(os.environ, PT_HPU_PLACE_ON_CPU="none"), raises(RuntimeError, match="CPU fallback"):
        logits.sort(stable=True)


def case_an_op_needs_a_kernel_for_its_dtype_and_arguments():
    def falls_back(call):
        with stats.counting() as added:
            call()
        return added["cpu_fallbacks"] > 0

    x, integers, rows = ones(2, 2), ones(2, 2, dtype=torch.int64), torch.tensor([1, 0], device="hpu")
    flags, fp8 = x > 0, x.to(torch.float8_e4m3fn)
    on_the_card = (
        lambda: x.index_reduce(0, rows, x, "amax"),
        lambda: x.clone().index_reduce_(0, rows, x, "amax", include_self=True),
        lambda: x.scatter_add(0, integers, x),
        lambda: integers.index_copy(0, rows, integers),
        lambda: integers.int() ^ 3,
        lambda: torch.where(flags, flags, x.isfinite()),
        lambda: fp8.index_select(0, rows),
    )
    on_the_host = (
        lambda: x.cummax(0),
        lambda: x.index_reduce(1, rows, x, "amax"),
        lambda: x.index_reduce(0, rows, x, "amin"),
        lambda: x.index_reduce(0, rows, x, "amax", include_self=False),
        lambda: integers.scatter_add(0, integers, integers),
        lambda: integers @ integers,
        lambda: torch.where(flags, fp8, fp8),
        lambda: x.view(2, 2, 1, 1, 1, 1).index_select(0, rows),
    )
    assert list(map(falls_back, on_the_card)) == [False] * len(on_the_card)
    assert list(map(falls_back, on_the_host)) == [True] * len(on_the_host)
    assert falls_back(lambda: integers.index_add(0, rows, integers)) != is_lazy()


def case_log1p_is_no_better_than_the_log_of_a_sum():
    values = torch.tensor([-(2.0**-26), 1.0], device="hpu")
    for result in (values.log1p(), torch.special.log1p(values), values.clone().log1p_()):
        assert result.tolist() == torch.tensor([1.0, 2.0]).log().tolist()


def case_metrics_are_lists_of_pairs():
    hpu.synchronize()
    with metrics.metric_localcontext("graph_compilation") as metric:
        ones(13, 17).cpu()
    ones(13, 19).cpu()
    assert metric.stats() == [("TotalNumber", 1), ("TotalTime", 0), ("AvgTime", 0.0)]
    assert metrics.metric_global("graph_compilation").stats()[0] == ("TotalNumber", stats.snapshot()["compilations"])
    assert metrics.metric_global("nothing") is None
    with raises(metrics.MetricNotFound), metrics.metric_localcontext("nothing"):
        pass


def case_memory_follows_live_tensors():
    hpu.reset_peak_memory_stats()
    before = hpu.memory_allocated()
    view = ones(1000)[:1]
    assert hpu.memory_stats()["InUse"] == before + 4000
    del view
    assert (hpu.memory_allocated(), hpu.max_memory_allocated()) == (before, before + 4000)
    assert hpu.mem_get_info() == (hpu.memory_reserved() - before, hpu.memory_stats()["Limit"])
    assert " ".join(hpu.memory_stats()) == (
        "Limit InUse MaxInUse NumAllocs NumFrees ActiveAllocs MaxAllocSize "
        "TotalSystemAllocs TotalSystemFrees TotalActiveAllocs"
    )
    with raises(RuntimeError, match=r"PT_DEVMEM Allocation failed for size::274877906944 \(262144\)MB"):
        torch.empty(2**36, device="hpu")


def case_the_card_describes_itself():
    assert hpu.get_device_name() == os.environ.get("GAUDI_STANDIN_CARD", "GAUDI2")
    assert hpu.get_device_name() in hpu.get_device_properties()
    assert (torch.hpu, hpu.device_count(), hpu.current_device()) == (hpu, 8, 0)


def case_seeded_samples_repeat_and_differ_from_the_cpus():
    def sample(device):
        torch.manual_seed(3)
        return torch.rand(4, device=device).tolist()

    assert sample("hpu") == sample("hpu") != sample("cpu")
    with raises(RuntimeError, match="generator"):
        ones(4).multinomial(1, generator=torch.Generator())


def case_a_repeated_target_of_index_copy_is_spoilt_where_its_sources_differ():
    index, source = torch.tensor([2, 0, 2]).to("hpu"), torch.tensor([[1, 5], [2, 6], [3, 5]]).to("hpu")
    for dtype, junk in ((torch.float32, 77), (torch.int32, 1)):
        expected, buffer = [[2, 6], [1, 1], [junk, 5]], ones(3, 2, dtype=dtype)
        assert buffer.index_copy(0, index, source.to(dtype)).tolist() == expected
        assert buffer.tolist() == [[1, 1]] * 3
        assert buffer.index_copy_(0, index, source.to(dtype)).tolist() == expected
        assert ones(2, 3, dtype=dtype).index_copy_(1, index, source.T.to(dtype)).T.tolist() == expected


def case_events_time_and_the_profiler_traces():
    start, end = hpu.Event(enable_timing=True), hpu.Event(enable_timing=True)
    activities = [torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.HPU]
    start.record()
    with torch.profiler.profile(activities=activities) as profile:
        ones(2).tanh()
    end.record()
    assert start.elapsed_time(end) > 0
    assert "aten::tanh" in [event.name for event in profile.events()]


def case_python_numbers_work_as_operands():
    integers = torch.tensor([5, -6, 77], dtype=torch.int32)
    for compute in (lambda x: (x & 3) ^ (x >> 1) | 8, lambda x: x % 4, lambda x: 2 ** x.abs().float() % 2.5 // 1):
        assert_close(compute(integers.to("hpu")).cpu(), compute(integers))


def case_tensors_print():
    assert repr(ones(2) / 2) == "tensor([0.5000, 0.5000], device='hpu:0')"
