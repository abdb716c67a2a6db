"""A server's default batch is the largest that a card's pool holds."""

import pytest
from transformers import LlamaConfig

from optimum_gen import SamplingParams
from optimum_gen.cli import serve
from optimum_gen.loading.files import find_architecture
from optimum_gen.planning.cards import CARDS
from optimum_gen.startup.local import open_run
from optimum_gen.startup.plan import plan_run
from optimum_gen.startup.resolve import USUAL_SEQUENCE
from support.checker import tiny_model

GIB = 1 << 30


def served(*flags):
    return serve.read_options(serve.parse(["m", *map(str, flags)]))


def plan(memory, *flags):
    config = LlamaConfig(num_key_value_heads=8, max_position_embeddings=8192)
    card = CARDS["gaudi2"]._replace(memory=memory * GIB)
    run = {"card": card, "ranks": 1, "prompt_tokens": 1, "server": True}
    options = served("--dtype", "bfloat16", *flags)
    return plan_run(config, *find_architecture(config, False), options, SamplingParams(max_new_tokens=1), **run)


def test_the_batch_grows_with_the_card_and_always_fits():
    plans = [plan(memory) for memory in (17, 32, 96)]
    sizes = [each.options.batch_size for each in plans]
    assert sizes[0] == 8 < sizes[1] < sizes[2] == 128
    for each in plans[1:]:
        assert each.pool.refusal is None and each.options.max_length == 8192
        assert each.pool.tokens >= each.options.batch_size * USUAL_SEQUENCE
        assert each.headroom(each.footprints[0]) >= each.pool.activations
    doubled = plan(32, "--batch_size", 2 * sizes[1])
    assert doubled.pool.tokens < 2 * sizes[1] * USUAL_SEQUENCE


@pytest.mark.parametrize(
    ("flags", "size"),
    [
        (["--max-num-seqs", 8], 8),
        (["--bucket_internal"], 8),
        (["--cache_tokens", "32K"], 16),
        (["--cache_tokens", "32K", "--max_length", 512], 64),
    ],
)
def test_the_flags_bound_it(flags, size):
    assert plan(96, *flags).options.batch_size == size


def test_memory_utilization_is_a_smaller_card():
    assert plan(96, "--gpu-memory-utilization", 0.5).pool == plan(48).pool


def test_a_cpu_keeps_the_small_batch():
    options = served("--device", "cpu", "--no-use_hpu_graphs")
    assert open_run(options, tiny_model("llama")).options.batch_size == 8
