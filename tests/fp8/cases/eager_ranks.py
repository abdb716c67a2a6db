"""FP8 on two stand-in cards in eager mode, where the bridge's own loop over experts ignores a rank's share."""

import os

import habana_frameworks.torch.core  # noqa: F401
import torch.distributed as dist
from fp8.workflow import PROMPTS, check_quantized, measure, scratch_folder

from support.checker import plain_greedy, tiny_model

dist.init_process_group("hccl", init_method=os.environ["INIT_METHOD"], rank=int(os.environ["RANK"]), world_size=2)


@scratch_folder()
def case_whole_experts_on_each_rank_are_measured_and_quantized_without_graphs():
    model, options = tiny_model("mixtral"), {"device": "hpu", "use_hpu_graphs": False, "parallel_strategy": "ep"}
    tokens = measure(model, **options)
    assert tokens[1] == plain_greedy(model, PROMPTS[1], len(tokens[1]))
    check_quantized(model, **options)
