"""Priorities and turns on real models: they change when a request runs, and never its text."""

import asyncio
import dataclasses

import pytest

from optimum_gen import InputError, SamplingParams
from optimum_gen.devices.cpu.device import CpuDevice
from optimum_gen.fair_queue import Ticket
from optimum_gen.jobs.settings import is_setting
from optimum_gen.model import registry
from support.checker import tiny_model
from support.checkpoints import byte_tokenizer
from support.hybrids import long_memory
from support.plain import Generator
from support.pooling import save_model
from support.traffic import interrupted

TOKENIZER = byte_tokenizer()
BRIEF = SamplingParams(max_new_tokens=2, ignore_eos=True)
SAMPLED = SamplingParams(max_new_tokens=12, do_sample=True, top_k=0, seed=3)
KINDS = [
    SAMPLED.updated(ignore_eos=True, repetition_penalty=1.5, frequency_penalty=1.0),
    SAMPLED.updated(regex="(ab[cdé]){3}"),
    SamplingParams(max_new_tokens=9, ignore_eos=True, num_beams=2),
    SamplingParams(max_new_tokens=12, ignore_eos=True, no_repeat_ngram_size=2),
]


def small():
    return tiny_model("llama", vocab_size=len(TOKENIZER), num_hidden_layers=1)


@pytest.mark.parametrize("kind", ["plain", "late reads", "hybrid", "lookup", "draft model", "no prefix cache"])
def test_a_request_that_is_preempted_for_another_keeps_its_text(kind, monkeypatch):
    model = long_memory("granitemoehybrid", vocab_size=len(TOKENIZER)) if kind == "hybrid" else small()
    options = {
        "lookup": {"prompt_lookup_num_tokens": 2},
        "draft model": {"assistant_model": model, "num_assistant_tokens": 1},
        "no prefix cache": {"prefix_caching": False},
    }.get(kind, {})
    reference = Generator(model, TOKENIZER, device="cpu")
    if kind == "late reads":
        monkeypatch.setattr(CpuDevice, "read_interval", 8)
    generator = Generator(model, TOKENIZER, device="cpu", batch_size=1, page_size=4, **options)
    for params in KINDS:
        before = generator.session.stats().preempted
        requests = generator.processor.requests(["abcabcab"] * 2, params)
        tokens = interrupted(generator.session, requests, generator.processor.request("x", BRIEF))
        assert tokens == [reference.generate(["abcabcab"], params)[0].token_ids] * 2
        assert generator.session.stats().preempted > before and not generator.session.stats().pages_held


@pytest.mark.parametrize("engine", ["slots", "pages", "no family"])
def test_the_prompts_of_a_call_run_by_priority_and_come_back_in_order(engine, monkeypatch):
    model, priorities = small(), [2, -1, 2, 0, -7]
    if engine == "no family":
        monkeypatch.setattr(registry, "model_types", list)
    generator = Generator(model, TOKENIZER, device="cpu", batch_size=1, page_size=4 if engine == "pages" else None)
    each = [BRIEF.updated(priority=priority) for priority in priorities]
    steps = generator.steps(generator.processor.requests(list("abcde"), each))
    assert [index for outputs in steps for index, output in outputs if output.is_last] == [4, 1, 3, 0, 2]
    assert generator.generate(list("abcde"), each) == generator.generate(list("abcde"), BRIEF)


def test_an_asyncio_call_does_not_wait_for_a_large_one():
    generator, finished = Generator(small(), TOKENIZER, device="cpu", batch_size=1), []
    step, large = generator.engine.step, generator.processor.requests(["a"] * 10, BRIEF)

    def recorded_step():
        outputs = step()
        finished.extend(output.id for output in outputs if output.is_last)
        return outputs

    async def both():
        loop = generator.aio._loop
        loop.submit(large, lambda index, output: None)  # nothing steps until the second call comes
        await generator.aio.generate(["b"], BRIEF)
        await generator.aio.generate(["c"] * 10, BRIEF)

    generator.engine.step = recorded_step
    asyncio.run(both())
    assert finished[:2] == [0, 10]


def test_a_text_to_embed_passes_a_large_call_even_in_another_width(tmp_path):
    save_model(tmp_path, "bert", 1)
    generator = Generator.from_pretrained(tmp_path, device="cpu", prefill_chunk=64)
    short, long = generator.processor.pair_requests([("w0", "w1"), ("w0", "w1 " * 40)], False)
    for number in range(300):
        generator.engine.submit(number, short)
    generator.engine.submit(300, dataclasses.replace(long, ticket=Ticket(call=1)))
    assert 300 in [output.id for _ in range(2) for output in generator.engine.step()]


@pytest.mark.parametrize("priority", [1.5, "1", True, None, 2**63])
def test_a_priority_is_a_whole_number(priority):
    with pytest.raises(InputError, match="priority"):
        SamplingParams(priority=priority)


def test_a_column_named_priority_stays_data():
    assert not is_setting("priority", {})
