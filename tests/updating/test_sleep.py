"""`sleep` and `wake` on a CPU, and the way of a card there too."""

import asyncio
import gc
import itertools
import weakref

import psutil
import pytest

from optimum_gen import Generator, InputError, SamplingParams
from optimum_gen.cache.pool import Cache
from optimum_gen.devices.cpu.device import CpuDevice
from optimum_gen.diagnostics.tiny import ascii_tokenizer, tiny_model
from support.drafts import CONSTANT, save_with_head
from support.updating import NO_DRAFTS, PAGES, answers, old_and_new


@pytest.fixture(params=["discarding", "as a card"])
def either_way(request, monkeypatch):
    monkeypatch.setattr(CpuDevice, "discards", request.param == "discarding")


@pytest.fixture
def as_a_card(monkeypatch):
    """The cache's tensors are freed, and its graphs with them."""
    monkeypatch.setattr(CpuDevice, "discards", False)


def check_sleep(generator):
    before = answers(generator)
    for _ in range(2):
        generator.sleep()
    assert generator.is_asleep
    assert generator.past_key_values is None
    for _ in range(2):
        generator.wake()
    assert not generator.is_asleep
    graphs = generator.graphs_built
    assert answers(generator) == before
    assert generator.graphs_built == graphs


@pytest.mark.parametrize(
    "cache", [PAGES, {"batch_size": 2}, {"use_hpu_graphs": False}], ids=["pages", "slots", "plain"]
)
@pytest.mark.parametrize("model_type", ["llama", "deepseek_v3", "granitemoehybrid"])
def test_answers_are_the_same_afterwards(either_way, model_type, cache):
    check_sleep(Generator(old_and_new(model_type)[0], device="cpu", **NO_DRAFTS, **cache))


def test_with_drafts(either_way, tmp_path):
    old, new = old_and_new("llama")
    check_sleep(Generator(old, device="cpu", assistant_model=new, **CONSTANT, **PAGES))
    save_with_head(tmp_path, "deepseek_v3")
    check_sleep(Generator.from_pretrained(tmp_path, device="cpu", use_mtp=True, **CONSTANT, **PAGES))


def test_before_any_request(either_way):
    old, _ = old_and_new("llama")
    generator = Generator(old, device="cpu")
    generator.wake()
    generator.sleep()
    generator.wake()
    assert answers(generator) == answers(Generator(old, device="cpu"))


def test_updating_while_asleep(either_way):
    old, new = old_and_new("llama")
    generator = Generator(old, device="cpu", **PAGES)
    answers(generator)
    generator.sleep()
    generator.update_weights(new.state_dict())
    assert generator.is_asleep
    generator.wake()
    assert answers(generator) == answers(Generator(new, device="cpu", **PAGES))


def test_no_request_runs_while_asleep():
    generator = Generator(old_and_new("llama")[0], ascii_tokenizer(), device="cpu")
    generator.sleep()
    for call in (
        lambda: generator.generate(["a"]),
        lambda: list(generator.stream("a")),
        lambda: generator.score([("a", "b")]),
        lambda: generator.warm_up(["a"]),
        lambda: asyncio.run(generator.aio.generate(["a"])),
    ):
        with pytest.raises(InputError, match=r"asleep.*Call wake\(\)"):
            call()


def test_a_cpu_gives_the_memory_back_and_keeps_its_graphs():
    model = tiny_model("llama", num_key_value_heads=8, head_dim=128, max_position_embeddings=512)
    generator = Generator(model, device="cpu", batch_size=8, max_length=512, **NO_DRAFTS)
    before = answers(generator)
    size = sum(tensor.nbytes for tensor in itertools.chain(*generator.past_key_values))
    assert size == 64 << 20
    gc.collect()
    graphs, in_use = generator.graphs_built, psutil.Process().memory_info().rss
    generator.sleep()
    assert in_use - psutil.Process().memory_info().rss > 0.95 * size
    generator.wake()
    assert answers(generator) == before
    assert generator.graphs_built == graphs > 0


def test_nothing_holds_a_freed_cache(as_a_card):
    generator = Generator(old_and_new("llama")[0], device="cpu")
    answers(generator)
    kept_by_the_caller = generator.past_key_values
    buffers = [weakref.ref(buffer) for buffer in itertools.chain(*generator.engine.runner.buffers)]
    generator.sleep()
    assert not any(buffer() is not None for buffer in buffers)
    generator.wake()
    assert generator.past_key_values is kept_by_the_caller


def test_a_wake_without_memory_can_be_tried_again(as_a_card, monkeypatch):
    generator = Generator(old_and_new("llama")[0], device="cpu", **PAGES)
    before = answers(generator)
    generator.sleep()

    def fail(cache):
        raise MemoryError("the trainer has it")

    with monkeypatch.context() as patch:
        patch.setattr(Cache, "allocate", fail)
        with pytest.raises(MemoryError, match=r"still asleep.*call wake\(\) again"):
            generator.wake()
    assert generator.is_asleep
    generator.wake()
    assert answers(generator) == before


def test_waking_counts_no_expert_load(as_a_card):
    generator = Generator(old_and_new("mixtral")[0], device="cpu", count_expert_load=True)
    generator.generate([[5, 6, 7]], SamplingParams(max_new_tokens=3, ignore_eos=True))
    load = generator.engine.decoder.expert_load()
    generator.sleep()
    generator.wake()
    assert generator.engine.decoder.expert_load() == load
