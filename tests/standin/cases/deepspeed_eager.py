"""Real DeepSpeed on two ranks, and collectives inside hpu_backend graphs."""

import os

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from gaudi_standin import stats

RANK = int(os.environ["RANK"])
deepspeed.init_distributed(
    dist_backend="hccl", init_method=os.environ["INIT_METHOD"], rank=RANK, world_size=2, auto_mpi_discovery=False
)


def case_deepspeed_finds_the_cards():
    accelerator = get_accelerator()
    assert (accelerator.device_name(), accelerator.device_count(), dist.get_backend()) == ("hpu", 8, "hccl")


def case_deepspeed_all_reduces():
    total = torch.tensor([RANK + 1.0], device="hpu")
    deepspeed.comm.inference_all_reduce(total)
    assert total.item() == 3


def case_collectives_compile_into_one_graph():
    def step(x):
        first, second, gathered = x * 2, x * 4, x.new_empty(2)
        dist.all_reduce(first)
        deepspeed.comm.inference_all_reduce(second)
        dist.all_gather_into_tensor(gathered, x)
        return gathered + first + second

    for mode in (torch.no_grad, torch.inference_mode):
        torch._dynamo.reset()
        fast = torch.compile(step, backend="hpu_backend", dynamic=False, fullgraph=True)
        for scale, compilations in ((1.0, 1), (10.0, 0)):
            with mode():
                values = torch.tensor([scale * (RANK + 1)], device="hpu")
                with stats.counting() as added:
                    result = fast(values)
            assert result.tolist() == [19 * scale, 20 * scale]
            assert (added["collectives"], added["compilations"], added["syncs"]) == (3, compilations, 0)
