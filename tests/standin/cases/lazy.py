"""Lazy mode, apart from its graphs."""

import habana_frameworks.torch.core as htcore
import torch
import torch.distributed as dist
from gaudi_standin import stats
from habana_frameworks.torch import hpu
from pytest import raises


def case_where_the_steps_are_marked_decides_the_compilations():
    x = torch.ones(23, device="hpu")
    htcore.mark_step()
    with stats.counting() as added:
        for ops_before_the_mark in (1, 2, 2, 1, 0):
            for _ in range(ops_before_the_mark):
                x.neg()
            htcore.mark_step()
    assert (added["compilations"], added["mark_steps"], added["syncs"]) == (2, 5, 0)


def case_an_upload_is_a_sync_unless_it_does_not_block():
    host, target = torch.ones(2), torch.zeros(2, 2, device="hpu")
    for non_blocking in (False, True):
        with stats.counting() as added:
            host.to("hpu", non_blocking=non_blocking)
            target.copy_(host, non_blocking=non_blocking)
            target[1].copy_(host, non_blocking=non_blocking)
        assert (added["uploads"], added["syncs"]) == (3, 0 if non_blocking else 3)


def case_a_download_that_does_not_block_arrives_with_its_event():
    source, event = torch.ones(2, 2, device="hpu"), hpu.Event()
    with stats.counting() as added:
        first = source.to("cpu", non_blocking=True)
        event.record()
        second = (source @ source).to("cpu", non_blocking=True)
        assert not first.eq(1).any()
        event.synchronize()
    assert (added["syncs"], added["idle_syncs"]) == (1, 0)
    assert first.eq(1).all() and not second.eq(2).any()
    with stats.counting() as added:
        hpu.synchronize()
    assert second.eq(2).all() and added["idle_syncs"] == 1
    with raises(RuntimeError, match="int64"):
        source.long().to("cpu", non_blocking=True)


def case_a_host_tensor_must_not_change_while_it_is_sent():
    with torch.inference_mode():
        host = torch.tensor([1.0, float("nan")])
        host.to("hpu", non_blocking=True)
        hpu.synchronize()
        host[0] = 2
        host.to("hpu", non_blocking=True)
        host[0] = 3
        with raises(RuntimeError, match="changed while a non-blocking copy"):
            hpu.synchronize()


def case_integers_beyond_int32_are_refused():
    small = torch.tensor([2**20], device="hpu")
    square = hpu.wrap_in_hpu_graph_func(lambda x: x * x)
    square(torch.tensor([2], device="hpu"))
    for overflow in (lambda: torch.tensor([2**31]).to("hpu"), lambda: small & 0xFFFFFFFF, lambda: square(small)):
        with raises(RuntimeError, match="does not fit int32"):
            overflow()


def case_gaudi2_refuses_float8_scaled_for_448():
    data = torch.tensor([448.0]).to("hpu", torch.float8_e4m3fn)
    with raises(RuntimeError, match="ends at 240"):
        torch.ops.hpu.cast_from_fp8(data, None, torch.float32)


def case_a_captured_collective_needs_lazy_collectives():
    dist.init_process_group("hccl", store=dist.HashStore(), rank=0, world_size=1)
    with raises(RuntimeError, match="PT_HPU_ENABLE_LAZY_COLLECTIVES"):
        hpu.wrap_in_hpu_graph_func(dist.all_reduce)(torch.ones(2, device="hpu"))
    dist.destroy_process_group()


def case_torch_compile_is_refused():
    with raises(RuntimeError, match="not supported in lazy mode"):
        torch.compile(lambda x: x + 1, backend="hpu_backend")(torch.ones(2, device="hpu"))
