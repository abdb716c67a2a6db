"""Requests of every kind join and leave one running batch, and none changes another's answer."""

import functools
import gc
import random

import pytest

from optimum_gen import SamplingParams, Score
from optimum_gen.devices.cpu.device import CpuDevice
from optimum_gen.diagnostics.tiny import tiny_model
from optimum_gen.engine import core
from support.checkpoints import byte_tokenizer
from support.plain import Generator

KINDS = [
    {},
    {"do_sample": True, "seed": 1, "logprobs": True},
    {"repetition_penalty": 1.5},
    {"no_repeat_ngram_size": 2},
    {"end_strings": ["e", "A"]},
    {"num_beams": 2, "repetition_penalty": 1.2},
    {"num_beams": 3, "no_repeat_ngram_size": 2},
    None,  # scoring
]


@functools.cache
def text_model():
    return tiny_model("llama", vocab_size=len(byte_tokenizer())), byte_tokenizer()


def request_for(generator, number):
    chance = random.Random(number)
    prompt = [chance.randrange(40, 44) for _ in range(chance.randint(1, 25))]  # few tokens, so that drafts are found
    if (kind := KINDS[number % len(KINDS)]) is None:
        return generator.processor.score_requests([(prompt, [7, 8, 9]), (prompt, [5])])[0][0]
    params = SamplingParams(max_new_tokens=chance.randint(1, 20), **kind)
    return generator.processor.single(prompt, params, streams=params.beams == 1 and number % 3 == 0)


def answer(outputs):
    """It also checks that only the last output is marked so, and that the outputs join to the result."""
    assert [output.is_last for output in outputs] == [False] * (len(outputs) - 1) + [True]
    result = outputs[-1].unwrap()
    if isinstance(result[0], Score):
        return [score.logprob for score in result]
    [completion] = result
    assert "".join(output.text for output in outputs) == completion.text
    assert [token for output in outputs for token in output.token_ids] == completion.token_ids
    assert [value for output in outputs for value in output.logprobs] == (completion.logprobs or [])
    return completion.token_ids + (completion.logprobs or [])


@functools.cache
def alone(number):
    generator = Generator(*text_model())
    return answer([output for outputs in generator.steps([request_for(generator, number)]) for _, output in outputs])


@pytest.mark.parametrize("read_interval", [1, 8])
@pytest.mark.parametrize("drafts", [0, 4])
@pytest.mark.parametrize("cache", [{}, {"bucket_size": 3}, {"bucket_size": 4, "use_hpu_graphs": True}])
def test_requests_that_come_and_go_get_what_they_would_get_alone(cache, drafts, read_interval, monkeypatch):
    monkeypatch.setattr(CpuDevice, "read_interval", read_interval)  # a card reads its tokens late
    generator = Generator(*text_model(), batch_size=3, prefill_chunk=16, prompt_lookup_num_tokens=drafts, **cache)
    engine, chance = generator.engine, random.Random(f"{cache} {drafts} {read_interval}")
    numbers, kept = chance.sample(range(40), 24), {}
    while numbers or not engine.scheduler.idle:
        if numbers and chance.random() < 0.2:
            number = numbers.pop()
            outputs = []
            kept[generator.session.submit(request_for(generator, number), outputs.append)] = number, outputs
        if engine.scheduler.running and chance.random() < 0.03:
            generator.session.cancel(request_id := chance.choice(engine.scheduler.running).id)
            del kept[request_id]
        generator.session.step()
    assert len(kept) > 10
    for number, outputs in kept.values():
        assert answer(outputs) == pytest.approx(alone(number), abs=1e-4), number


def test_a_stream_that_is_collected_during_a_step_does_not_harm_the_batch(monkeypatch):
    generator, params = Generator(*text_model(), batch_size=2), SamplingParams(max_new_tokens=30, ignore_eos=True)
    expected = generator.generate(["other"], params)
    streams, decode = [generator.stream("left behind", params)], core.Runner.run
    next(streams[0])

    def decode_and_collect(*arguments):
        results = decode(*arguments)
        if streams:
            streams.clear()
            gc.collect()
        return results

    monkeypatch.setattr(core.Runner, "run", decode_and_collect)
    assert generator.generate(["other"], params) == expected
    assert generator.engine.scheduler.idle


def test_graphs_are_still_counted_when_beams_change_the_slots():
    generator, counts = Generator(*text_model(), use_hpu_graphs=True), []
    for beams in (1, 2, 1):
        generator.generate(["a"], SamplingParams(max_new_tokens=3, num_beams=beams, ignore_eos=True))
        counts.append(generator.graphs_built)
    assert 0 < counts[0] < counts[1] < counts[2]


def test_beams_can_be_tried_again_after_their_slots_did_not_fit(monkeypatch):
    def no_room(*_):
        raise MemoryError

    generator, params = Generator(*text_model()), SamplingParams(max_new_tokens=3, num_beams=2)
    with monkeypatch.context() as patch, pytest.raises(MemoryError, match="--batch_size"):
        patch.setattr(core, "Runner", no_room)
        generator.generate(["a"], params)
    assert generator.generate(["a"], params) == Generator(*text_model()).generate(["a"], params)


@pytest.mark.parametrize("cache", [{"reuse_cache": True}, {"page_size": 4}])
def test_a_smaller_job_runs_after_a_warm_up_that_did_not_fit(cache, monkeypatch):
    def no_room(*_):
        raise MemoryError

    monkeypatch.setattr(CpuDevice, "builds_per_shape", True)
    generator, params = Generator(*text_model(), **cache), SamplingParams(max_new_tokens=3)
    expected = Generator(*text_model()).generate(["abcdef"], params)
    for _ in ("the first allocation", "growth"):
        with monkeypatch.context() as patch, pytest.raises(MemoryError, match="--batch_size"):
            patch.setattr("optimum_gen.cache.pool.Cache._new_buffer", no_room)
            generator.warm_up(["a" * 200], params)
        assert generator.generate(["abcdef"], params) == expected


def test_ctrl_c_just_as_a_request_finishes_stays_a_ctrl_c(monkeypatch):
    generator = Generator(*text_model())
    step = generator.engine.step

    def interrupted_before_delivery():
        if any(output.is_last for output in step()):
            raise KeyboardInterrupt
        return []

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(generator.engine, "step", interrupted_before_delivery)
        generator.generate([[40, 41]], SamplingParams(max_new_tokens=1))
    assert len(generator.generate([[40, 41]], SamplingParams(max_new_tokens=1))[0].token_ids) == 1
