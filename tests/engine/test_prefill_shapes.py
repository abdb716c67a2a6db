"""How prompts are cut and padded, mostly on the shapes alone."""

import random
import statistics

import pytest

from optimum_gen.devices.cpu.device import CpuDevice
from optimum_gen.diagnostics.tiny import tiny_model
from optimum_gen.engine.shapes import CardPageShapes, SlotShapes, Span
from support.checker import check_prompts, random_prompts
from support.plain import Generator

# FLOPs for a token, and for a pair of a query and a key.
LLAMA_8B = (14e9, 32 * 32 * 512)


def card(max_length, **fields):
    fields = {"max_rows": 16, "prefill_chunk": 2048, "page_size": 128} | fields
    return CardPageShapes(max_length=max_length, **fields)


def steps(shapes, length, start=0, is_brief=False):
    capacity = shapes.capacity(length + 1)
    while start < length:
        chunk = shapes.first_chunk(Span(start, length), is_brief)
        yield shapes.prefill_batch([chunk], capacity, is_brief)[0]
        start = chunk.stop


def prefill_shapes(shapes, length):
    listed = shapes.job_shapes([(length, 1)] * shapes.max_rows, shapes.capacity(length + 1))
    return {shape for shape in listed if shape.kind == "prefill"}


def flops_over_least(shapes, length, cached):
    per_token, per_pair = LLAMA_8B
    spent = 0
    for shape in steps(shapes, length, cached):
        pairs = shape.query_len * shape.context_len / (2 if shape.causal else 1)
        spent += shape.query_len * per_token + pairs * per_pair
    return spent / ((length - cached) * per_token + (length**2 - cached**2) / 2 * per_pair)


@pytest.mark.parametrize(("longest", "spacing"), [(2048, 1), (32_000, 97)])
def test_a_prompt_takes_few_more_flops_than_it_must(longest, spacing):
    ratios = [flops_over_least(card(32_768), length, 0) for length in range(129, longest, spacing)]
    assert max(ratios) <= 1.3
    assert statistics.mean(ratios) <= 1.15


def test_a_prompt_behind_a_cached_header_is_padded_as_little():
    ratios = [flops_over_least(card(4096), length + 20, 20) for length in range(129, 4000, 7)]
    assert max(ratios) <= 1.35
    assert statistics.mean(ratios) <= 1.16


def test_a_prompt_within_one_chunk_takes_at_most_two_steps():
    assert max(len(list(steps(card(4096), length))) for length in range(1, 2049)) == 2


def test_only_a_long_first_chunk_is_causal():
    assert [shape.causal for shape in steps(card(8192), 5000)] == [True, False, False]
    assert [shape.causal for shape in steps(card(8192), 2000, start=1)] == [False]


@pytest.mark.parametrize("model_type", ["llama", "gpt_oss", "deepseek_v3", "granitemoehybrid"])
def test_a_padded_causal_chunk_equals_transformers(model_type, monkeypatch):
    monkeypatch.setattr(CpuDevice, "builds_per_shape", True)
    model = tiny_model(model_type, max_position_embeddings=512)
    generator = Generator(model, page_size=16, prefill_chunk=512, use_flash_attention=True)
    check_prompts(generator, model, random_prompts([300]), 2)
    assert any(getattr(key, "causal", False) for key in generator.engine.runner.programs.built)


@pytest.mark.parametrize(("max_length", "most"), [(4096, 40), (32_768, 65)])
def test_prefill_takes_at_most_half_of_a_servers_graphs(max_length, most):
    assert len(prefill_shapes(card(max_length), max_length - 1)) <= most


@pytest.mark.parametrize("seed", range(12))
def test_every_chunk_is_warmed_up_and_within_its_budget(seed):
    chance = random.Random(seed)
    longest = chance.choice([300, 1100, 5000, 40_000])
    chunk = chance.choice([100, 192, 768, 2048, 3000, 8192])
    shapes = card(longest + 1, prefill_chunk=chunk, page_size=chance.choice([16, 100, 128, 256]))
    warmed = prefill_shapes(shapes, longest)
    for _ in range(60):
        length = chance.randint(1, longest)
        start, is_brief = chance.choice([0, chance.randrange(length)]), chance.random() < 0.2
        for shape in steps(shapes, length, start, is_brief):
            assert shape in warmed
            assert shape.query_len <= (max(chunk // 4, 32) if is_brief else chunk)


@pytest.mark.parametrize("itemsize", [2, 4])
@pytest.mark.parametrize(("chunk", "length"), [(8192, 70_000), (4096, 140_000), (2048, 600_000), (32_768, 40_000)])
def test_no_mask_reaches_2_gib(chunk, length, itemsize):
    fields = {"max_rows": 1, "prefill_chunk": chunk, "mask_itemsize": itemsize}
    for shapes in (card(2**20, **fields), SlotShapes(max_length=2**20, **fields)):
        warmed = prefill_shapes(shapes, length)
        assert set(steps(shapes, length)) <= warmed
        assert 2**29 <= max(shape.query_len * shape.context_len * itemsize for shape in warmed) < 2**31
