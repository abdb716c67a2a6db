"""Whether a run has pages, and how many, is settled before its weights load."""

import pytest
from transformers import AutoConfig

from optimum_gen import InputError, SamplingParams
from optimum_gen.devices.base import Memory
from optimum_gen.devices.cpu.device import CpuDevice
from optimum_gen.diagnostics.tiny import DIMENSIONS, random_model
from optimum_gen.options import Options
from optimum_gen.parallel.group import Group
from optimum_gen.startup.local import open_run
from optimum_gen.startup.resolve import with_page_size
from support.checker import tiny_model
from support.plain import PLAIN, Generator

MODEL = tiny_model("llama")
WEIGHTS, PER_TOKEN = sum(each.nbytes for each in MODEL.parameters()), 2 * 2 * 16 * 4
SLOTS = {"bucket_size": 8, "bucket_internal": True}


def start(group=None, **options):
    return open_run(Options(device="cpu", **PLAIN | options), MODEL, group=group)


@pytest.fixture
def small_host(monkeypatch):
    monkeypatch.setattr(CpuDevice, "memory", lambda _: Memory(0, 0, WEIGHTS + 1000 * PER_TOKEN))


@pytest.mark.parametrize(
    ("options", "size"),
    [
        ({}, None),
        ({"prefix_caching": False}, None),
        ({"page_size": 4}, 4),
        ({"cache_tokens": 64}, 32),
        ({"prefix_caching": True}, 32),
        ({"pages_by_default": True, "prefix_caching": False}, 32),
        ({"pages_by_default": True, **SLOTS}, None),
    ],
)
def test_the_page_size(options, size):
    startup = start(**options)
    assert startup.options.page_size == startup.device.options.page_size == size
    assert with_page_size(Options(**options), 32, measures=True).page_size is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"page_size": 4, **SLOTS}, "page_size asks for .* bucket_internal"),
        ({"cache_tokens": 64, "max_length": 65}, "cache_tokens is 64, too few for one text of max_length 65"),
        ({"cache_tokens": 4096}, r"pool of 4096 tokens need 1\.\d+ MiB, but the device has \d+\.\d+ KiB"),
        ({"page_size": 4, "max_length": 256}, r"leave a pool of \d+ tokens, too few for one text of 256"),
    ],
)
def test_a_pool_that_cannot_serve_is_refused(small_host, options, message):
    with pytest.raises(InputError, match=message):
        start(**options)


def test_a_pool_takes_its_share_of_memory_and_limits_the_length(small_host):
    generator = Generator(MODEL, page_size=4, batch_size=4, max_length_cap=4096)
    tokens = generator.options.max_length
    generator.generate([[5] * (tokens - 2)] * 2, SamplingParams(max_new_tokens=2))
    assert 50 < generator.session.stats().pages * 4 == tokens < 500
    with pytest.raises(InputError, match=f"pool holds {tokens} tokens"):
        generator.generate([[5] * tokens], SamplingParams(max_new_tokens=2))


def test_a_pool_that_crowds_out_activations_is_announced(small_host, caplog):
    start(cache_tokens=64)
    assert "for activations" not in caplog.text
    start(cache_tokens=320)
    assert "A pool of 320 tokens leaves little" in caplog.text


def test_the_tuned_path_counts_its_cache_in_the_type_that_it_keeps():
    tuned = {"page_size": 4, "dtype": "bfloat16", "use_hpu_graphs": True}
    narrow, wide = (start(**tuned, float32_activations=exact).config.pool.tokens for exact in (False, True))
    assert narrow / wide == pytest.approx(2, rel=0.01)


def test_ranks_of_unequal_size_get_one_pool():
    groups = [Group() for _ in range(3)]
    for rank, group in enumerate(groups):
        group.rank, group.size = rank, 3
    assert len({start(group, page_size=4).config.pool.tokens for group in groups}) == 1


def test_a_model_without_a_family_has_no_pages():
    model = random_model(AutoConfig.for_model("olmo", **DIMENSIONS))
    generator = Generator(model, pages_by_default=True)
    assert generator.options.page_size is None
    assert generator.generate([[5]], SamplingParams(max_new_tokens=2, ignore_eos=True))[0].finish_reason == "length"
