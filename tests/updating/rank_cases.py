"""Updates and sleep on two ranks: on the CPU, or on two stand-in cards under HPU graphs."""

import os
from unittest import mock

import pytest

from optimum_gen import Generator, InputError
from optimum_gen.devices import open_device
from optimum_gen.options import Options

RANKS = {"device": os.environ["DEVICE"], "use_hpu_graphs": True, "parallel_strategy": "tp"}
BACKEND = open_device(Options(**RANKS)).collective_backend  # before torch is imported, as a command does it

if BACKEND == "hccl":
    import habana_frameworks.torch.distributed.hccl  # noqa: F401

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402

from optimum_gen.cache.pool import Cache  # noqa: E402
from optimum_gen.parallel import join  # noqa: E402
from support.checker import check_generator  # noqa: E402
from support.updating import PAGES, answers, check_update, old_and_new, variants_of  # noqa: E402

RANK = int(os.environ["RANK"])
dist.init_process_group(BACKEND, os.environ["INIT_METHOD"], rank=RANK, world_size=2)
GROUP = join.join(BACKEND, use_deepspeed=False)


def family_case(model_type, variant):
    return lambda: check_update(*old_and_new.__wrapped__(model_type, variant), **RANKS)


for name, variant in variants_of(os.environ.get("FAMILIES")):
    globals()[f"case_{name}_{variant}"] = family_case(name, variant)


def case_a_tied_head_from_an_iterator():
    old, new = old_and_new("qwen2", tie_word_embeddings=True)
    generator = check_update(old, new, iter(new.state_dict().items()), **RANKS, **PAGES)
    assert generator.group.size == 2
    check_generator(generator, new, calls=[((9,), 3)])


def case_whole_experts_on_each_rank():
    old, new = old_and_new("gpt_oss")
    check_update(old, new, new.named_parameters(), **RANKS | {"parallel_strategy": "ep"})


def case_what_one_rank_refuses_changes_neither():
    old, new = old_and_new("llama")
    generator = Generator(old, **RANKS)
    before = answers(generator)

    def gathered():
        """As a sharded trainer's does, it waits for the other rank at each tensor."""
        for index, (name, tensor) in enumerate(new.named_parameters()):
            GROUP.barrier()
            yield name, tensor * torch.nan if (RANK, index) == (1, 2) else tensor

    with pytest.raises(InputError, match="NaN"):
        generator.update_weights(gathered())
    with pytest.raises(InputError, match="different names"):
        generator.update_weights(list(new.named_parameters())[RANK:])
    assert answers(generator) == before


def case_an_open_stream_ends_on_both_and_they_sleep():
    old, new = old_and_new("llama")
    generator = Generator(old, **RANKS, **PAGES)
    answers(generator)
    steps = generator.steps(generator.processor.requests([[5, 6, 7]], None))
    next(steps)
    generator.sleep()
    assert [output for outputs in steps for _, output in outputs][-1].unwrap()
    generator.update_weights(new.state_dict())
    if not generator.device.discards:
        allocate = mock.Mock(side_effect=MemoryError) if RANK else Cache.allocate
        with mock.patch.object(Cache, "allocate", allocate), pytest.raises(MemoryError, match="still asleep"):
            generator.wake()
    generator.wake()
    assert answers(generator) == answers(Generator(new, **RANKS, **PAGES))
