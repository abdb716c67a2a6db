"""Images on two ranks. Runs on the stand-in, in a child process for each."""

import os

from optimum_gen.devices import open_device
from optimum_gen.options import Options

FAST = {"use_hpu_graphs": True, "parallel_strategy": "tp"}
open_device(Options(**FAST))  # before torch is imported, as a command does it

import habana_frameworks.torch.distributed.hccl  # noqa: E402, F401
import torch.distributed as dist  # noqa: E402

from support.images import VISION_TYPES, check_chats, generator_of, mixed_chats  # noqa: E402

dist.init_process_group("hccl", os.environ["INIT_METHOD"], rank=int(os.environ["RANK"]), world_size=2)


def case_every_family_reads_images():
    for family in VISION_TYPES:
        generator = generator_of(family, dtype="float32", batch_size=2, page_size=16, prefill_chunk=32, **FAST)
        assert generator.group.size == 2
        check_chats(generator, family, mixed_chats()[1:3], new_tokens=2)
