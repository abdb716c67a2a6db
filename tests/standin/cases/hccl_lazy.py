"""Collectives inside HPU graphs, on the group that hccl.py made."""

import torch
import torch.distributed as dist
from gaudi_standin import stats
from habana_frameworks.torch import hpu


def case_collectives_replay():
    @hpu.wrap_in_hpu_graph_func
    def step(x):
        total, gathered = x * 2, x.new_empty(2)
        dist.all_reduce(total)
        dist.all_gather_into_tensor(gathered, x)
        return gathered + total

    for scale in (1.0, 10.0):
        with stats.counting() as added:
            result = step(torch.tensor([scale * (dist.get_rank() + 1)], device="hpu"))
        assert (result.tolist(), added["collectives"]) == ([7 * scale, 8 * scale], 2)
    assert added["replays"] == 1
