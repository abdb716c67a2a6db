"""Collectives on two ranks, in either mode."""

import os

import habana_frameworks.torch.core as htcore
import habana_frameworks.torch.distributed.hccl as hccl
import torch
import torch.distributed as dist
from gaudi_standin import stats
from habana_frameworks.torch.utils.internal import is_lazy
from pytest import raises

WORLD_SIZE, RANK, _ = hccl.initialize_distributed_hpu()
if not dist.is_initialized():
    dist.init_process_group("hccl", os.environ["INIT_METHOD"], rank=RANK, world_size=WORLD_SIZE)


def mine():
    return torch.tensor([RANK + 1.0], device="hpu")


def case_each_rank_has_its_own_card_called_hpu_0():
    assert (os.environ["HLS_MODULE_ID"], str(mine().device)) == (str(RANK), "hpu:0")


def case_all_reduce_and_broadcast():
    total, largest, sent = mine().bfloat16(), mine(), mine()
    htcore.mark_step()
    with stats.counting() as added:
        dist.all_reduce(total)
        dist.all_reduce(largest, dist.ReduceOp.MAX, async_op=True).wait()
        dist.broadcast(sent, 1)
    assert (total.item(), largest.item(), sent.item()) == (3, 2, 2)
    assert (added["collectives"], added["syncs"]) == (3, 0)
    assert added["collective_bytes"] == 2 + 4 + 4


def case_all_gather():
    parts, stacked = [mine(), mine()], torch.empty(2, 1, device="hpu")
    dist.all_gather(parts, mine())
    dist.all_gather_into_tensor(stacked, mine())
    assert [part.tolist() for part in parts] == stacked.tolist() == [[1], [2]]


def case_objects_and_barrier():
    objects = [{"seed": RANK}]
    # On the device, torch joins the pickles right before it sends them, with no cut between.
    dist.broadcast_object_list(objects, 1, dist.new_group(backend="gloo") if is_lazy() else None)
    with stats.counting() as added:
        dist.barrier()
    assert (objects, added["syncs"]) == ([{"seed": 1}], 1)


def case_host_and_strided_tensors_are_refused():
    with raises(RuntimeError, match="cpu"):
        dist.all_reduce(torch.ones(1))
    with raises(RuntimeError, match="contiguous"):
        dist.all_reduce(torch.ones(2, 2, device="hpu")[:, 0])
