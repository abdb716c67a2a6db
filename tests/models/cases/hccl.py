"""Two stand-in cards, with the collectives inside HPU graphs."""

import os

import habana_frameworks.torch.distributed.hccl  # noqa: F401  (registers the back end)
import torch.distributed as dist
from gaudi_standin import stats

from support.checker import check_family

CALLS = (((7, 9), 4), ((5,), 3))

dist.init_process_group("hccl", init_method=os.environ["INIT_METHOD"], rank=int(os.environ["RANK"]), world_size=2)


def check(model_type, variant, strategy):
    options = {"use_hpu_graphs": True, "use_flash_attention": True, "batch_size": 2, "parallel_strategy": strategy}
    with stats.counting() as added:
        assert check_family(model_type, variant, CALLS, device="hpu", **options).group.size == 2
    assert added["collectives"] > added["replays"] > 0 == added["cpu_fallbacks"] == added["graph_view_writes"], added


def case_plain_torch_distributed():
    for model_type, variant in (("starcoder2", None), ("falcon", "alibi"), ("qwen2_moe", None)):
        check(model_type, variant, "tp")


def case_whole_experts_per_card():
    check("granitemoe", None, "ep")


def case_latents_sinks_and_biased_experts_split_both_ways():
    for model_type in ("deepseek_v3", "gpt_oss"):
        for strategy in ("tp", "ep"):
            check(model_type, None, strategy)
