"""Collectives inside HPU graphs, on the group that hccl.py made."""

import habana_frameworks.torch.core as htcore
import torch
import torch.distributed as dist
from gaudi_standin import stats
from habana_frameworks.torch import hpu
from pytest import raises


def case_collectives_replay():
    @hpu.wrap_in_hpu_graph_func
    def step(x):
        total, gathered = x * 2, x.new_empty(2)
        htcore.mark_step()
        dist.all_reduce(total)
        dist.all_gather_into_tensor(gathered, x)
        return gathered + total

    for scale in (1.0, 10.0):
        with stats.counting() as added:
            result = step(torch.tensor([scale * (dist.get_rank() + 1)], device="hpu"))
        assert (result.tolist(), added["collectives"]) == ([7 * scale, 8 * scale], 2)
    assert added["replays"] == 1


def case_a_collective_needs_a_cut_after_compute_ops():
    for collective in (dist.all_reduce, lambda tensor: dist.broadcast(tensor, 0)):
        tensor = torch.ones(2, device="hpu")
        with raises(RuntimeError, match="needs a mark_step"):
            collective(tensor)
        htcore.mark_step()
        collective(tensor)


def case_a_graph_keeps_a_collectives_result_even_without_the_tensor_cache():
    def step(x):
        partial = x * 2
        htcore.mark_step()
        dist.all_reduce(partial)
        return partial.sum()

    with stats.counting() as added:
        hpu.wrap_in_hpu_graph_func(step, disable_tensor_cache=True)(torch.ones(1000, device="hpu"))
    assert added["graph_bytes"] == 4000 + 4
