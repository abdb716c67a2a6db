"""The paged cache on real models: it changes what is read, and no answer."""

import contextlib
import dataclasses
import functools
import random

import pytest

from optimum_gen import GenerationError, InputError, SamplingParams
from optimum_gen.devices.cpu.device import CpuDevice
from optimum_gen.diagnostics import tiny
from optimum_gen.engine.shapes import Shape
from optimum_gen.model import registry
from support.checker import check_drafts_and_beams, check_pages, random_prompts, tiny_model
from support.plain import Generator
from support.traffic import mixed_traffic

MODES = {"walked": {"use_hpu_graphs": True}, "listed": {}, "a card's ladders": {"use_flash_attention": True}}


@pytest.fixture(params=MODES)
def mode(request, monkeypatch):
    if request.param == "a card's ladders":
        monkeypatch.setattr(CpuDevice, "builds_per_shape", True)
        monkeypatch.setattr(CpuDevice, "read_interval", 8)
    return MODES[request.param]


@pytest.mark.parametrize(("model_type", "variant"), tiny.tiny_variants())
@pytest.mark.parametrize("graphs", [False, pytest.param(True, marks=pytest.mark.quick)], ids=["listed", "walked"])
def test_every_family_equals_transformers(model_type, variant, graphs):
    check_pages(model_type, variant, use_hpu_graphs=graphs)


@pytest.mark.parametrize(("model_type", "variant"), tiny.tiny_variants())
def test_every_family_equals_transformers_in_place(model_type, variant, monkeypatch):
    monkeypatch.setattr(CpuDevice, "builds_per_shape", True)
    built = check_pages(model_type, variant).engine.runner.programs.built
    assert all(key.in_place for key in built if isinstance(key, Shape) and key.decodes)


@pytest.mark.parametrize("model_type", registry.model_types())
def test_every_family_drafts_and_searches_in_place(model_type, monkeypatch):
    monkeypatch.setattr(CpuDevice, "builds_per_shape", True)
    built = check_drafts_and_beams(model_type).engine.runner.programs.built
    assert any(key.in_place and key.shared_len for key in built if isinstance(key, Shape))


@pytest.mark.parametrize("drafts", [0, 3])
def test_sequences_that_are_preempted_come_out_the_same(mode, drafts):
    model = tiny.tiny_model("llama", vocab_size=6)
    generator = Generator(model, batch_size=4, page_size=4, cache_tokens=72, prompt_lookup_num_tokens=drafts, **mode)
    (tokens, numbers), expected = mixed_traffic(generator), mixed_traffic(Generator(model))
    assert tokens == expected[0]
    assert numbers == pytest.approx(expected[1], abs=1e-4)
    stats = generator.session.stats()
    assert (stats.preempted > 0, stats.accepted > 0, stats.pages_held) == (True, drafts > 0, 0)


def test_windowed_layers_in_a_smaller_pool_change_no_answer(monkeypatch):
    model = tiny.tiny_model("gemma2", vocab_size=6)
    expected_tokens, expected_numbers = mixed_traffic(Generator(model))
    monkeypatch.setattr(CpuDevice, "builds_per_shape", True)
    generator = Generator(model, batch_size=4, page_size=2, max_length=48, prompt_lookup_num_tokens=2)
    for _ in range(2):  # the second time with whatever prefixes are left
        assert mixed_traffic(generator) == (expected_tokens, pytest.approx(expected_numbers, abs=1e-4))
    main, windowed = (pool.cache.grid.pages for pool in generator.engine.runner.pools)
    assert windowed < main and generator.session.stats().window_pages_held == 0


@pytest.mark.parametrize("model_type", ["gemma2", "granitemoehybrid"])
def test_streams_that_stop_late_or_are_cancelled_leave_sound_pages(model_type, monkeypatch):
    model, chance = tiny_model(model_type, vocab_size=6), random.Random(0)
    alone = Generator(model)
    monkeypatch.setattr(CpuDevice, "builds_per_shape", True)
    monkeypatch.setattr(CpuDevice, "read_interval", 8)
    generator = Generator(model, batch_size=4, page_size=2, max_length=64, cache_tokens=80)
    session, texts, finished = generator.session, random_prompts([9], vocab_size=6), []

    def receive(params, output):
        if output.is_last:
            [completion] = output.result
            finished.append((params, completion))
            texts.append(completion.prompt_token_ids + completion.token_ids)

    for seed in range(30):
        prompt = [*chance.choice(texts)[: chance.randint(0, 30)], chance.randrange(6)]
        params = SamplingParams(max_new_tokens=20, do_sample=True, temperature=3.0, seed=seed, logprobs=True)
        request = generator.processor.request(prompt, params)
        request = dataclasses.replace(request, streams=chance.random() < 0.5)  # there is no tokenizer to stream with
        session.submit(request, functools.partial(receive, params))
        for _ in range(chance.randint(0, 6)):
            session.step()
        if (running := generator.engine.scheduler.running) and chance.random() < 0.2:
            session.cancel(chance.choice(running).id)
    while not generator.engine.scheduler.idle:
        session.step()
    assert any(completion.finish_reason == "eos" and completion.cached_tokens for _, completion in finished)
    assert session.stats().pages_held == session.stats().window_pages_held == 0
    for params, completion in finished:
        [expected] = alone.generate([completion.prompt_token_ids], params)
        assert completion.token_ids == expected.token_ids
        assert completion.logprobs == pytest.approx(expected.logprobs, abs=1e-4)


def test_keys_that_depend_on_the_length_are_read_again_as_they_were(mode):
    rope = {"rope_scaling": {"rope_type": "dynamic", "factor": 4.0}, "max_position_embeddings": 16}
    for model in (tiny.tiny_model("llama", **rope), tiny_model("phi3", "longrope")):
        generator = Generator(model, batch_size=3, page_size=4, cache_tokens=80, **mode)
        job = random_prompts([5, 18, 3]), SamplingParams(max_new_tokens=36, ignore_eos=True, logprobs=True)
        for ours, expected in zip(generator.generate(*job), Generator(model).generate(*job), strict=True):
            assert ours.logprobs == pytest.approx(expected.logprobs, abs=1e-4)
        assert generator.session.stats().preempted > 0
        assert generator.generate(*job)[1].cached_tokens == 0


def test_a_nan_reaches_neither_its_neighbours_nor_those_who_get_its_pages(mode):
    model, params = tiny.tiny_model("llama"), SamplingParams(max_new_tokens=7, ignore_eos=True)
    model.model.embed_tokens.weight[77] = float("nan")
    generator, sound = Generator(model, batch_size=2, page_size=4, cache_tokens=40, **mode), [5, 6, 7, 8, 9, 10]
    [expected] = Generator(model).generate([sound], params)
    for prompts in ([[*sound, 77], sound], [[77] * 33, sound]):
        with pytest.raises(GenerationError) as raised:
            generator.generate(prompts, params)
        assert raised.value.completions == [None, expected]
    assert generator.session.stats().pages_held == 0


@pytest.mark.parametrize("side", [0, 1], ids=["key", "value"])
def test_a_nan_in_a_shared_page_reaches_its_readers_and_one_in_an_idle_page_nobody(side, monkeypatch):
    monkeypatch.setattr(CpuDevice, "builds_per_shape", True)
    model, params = tiny_model("llama"), SamplingParams(max_new_tokens=5, ignore_eos=True)
    generator = Generator(model, batch_size=3, page_size=4, cache_tokens=96)
    shared, other = random_prompts([8, 6])
    generator.generate([[*shared, 1], [9] * 20], params)
    [pool] = generator.engine.runner.pools
    [first] = (node.page for node in generator.engine.scheduler.pages._roots if node.key[1] == tuple(shared[:4]))
    steps = generator.steps(generator.processor.requests([[*shared, 2], [*shared, 3], other], params))
    while len(generator.engine.scheduler.running) < 3 or any(
        request.prefill_span() for request in generator.engine.scheduler.running
    ):
        next(steps)
    held = {page for request in generator.engine.scheduler.running for page in request.table.pages}
    for page in {first, *set(range(25)) - held}:
        pool.cache.pairs[0][side][pool.placement.place(page), 0, 1, 0] = float("nan")
    requests = list(generator.engine.scheduler.running)
    with contextlib.suppress(GenerationError):
        list(steps)
    assert [request.error is not None for request in requests] == [True, True, False]
    assert requests[2].token_ids == Generator(model).generate([other], params)[0].token_ids


def test_beams_of_many_prompts_gather_their_pages(monkeypatch):
    monkeypatch.setattr(CpuDevice, "builds_per_shape", True)
    job = random_prompts([50] * 4), SamplingParams(max_new_tokens=12, num_beams=2, ignore_eos=True)
    generator = Generator(tiny_model("gpt_oss"), batch_size=4, page_size=4)
    assert generator.generate(*job) == Generator(tiny_model("gpt_oss")).generate(*job)
    assert any(
        isinstance(key, Shape) and key.decodes and not key.in_place for key in generator.engine.runner.programs.built
    )


def test_a_chat_reads_only_its_new_turn_unless_salted_or_told_not_to():
    def cached(salt=None, **options):
        generator, params = Generator(tiny_model("llama"), page_size=8, **options), {"max_new_tokens": 5}
        [first] = generator.generate(random_prompts([21]), SamplingParams(ignore_eos=True, **params))
        history = first.prompt_token_ids + first.token_ids + [5, 6]
        return generator.generate([history], SamplingParams(cache_salt=salt, **params))[0].cached_tokens

    assert (cached(), cached("mine"), cached(prefix_caching=False)) == (25, 0, 0)


def test_the_pool_grows_without_losing_a_prefix_and_beams_rebuild_it_once():
    generator, [prompt] = Generator(tiny_model("llama"), page_size=8, use_hpu_graphs=True), random_prompts([150])
    plain, beams = (SamplingParams(max_new_tokens=3, num_beams=count, ignore_eos=True) for count in (1, 2))
    generator.generate([prompt[:20]], plain)
    [longer] = generator.generate([prompt], plain)
    assert (longer.cached_tokens, [longer]) == (20, Generator(tiny_model("llama")).generate([prompt], plain))
    counts = [generator.generate([prompt], params) and generator.graphs_built for params in (beams, plain) * 2]
    assert counts[1] == counts[3]


def test_beams_that_join_a_running_batch_may_list_more_pages_than_it_can(mode):
    model, [prompt] = tiny_model("llama"), random_prompts([50])
    generator, params = Generator(model, batch_size=5, page_size=4, cache_tokens=72, **mode), {"ignore_eos": True}
    generator.session.submit(
        generator.processor.request([5], SamplingParams(max_new_tokens=4, **params)), lambda _: None
    )
    generator.session.step()
    job = [prompt], SamplingParams(max_new_tokens=3, num_beams=4, **params)
    assert generator.generate(*job) == Generator(model).generate(*job)


def test_an_abandoned_run_and_a_failed_step_give_back_every_page():
    generator, job = Generator(tiny_model("llama"), batch_size=2, page_size=4), (random_prompts([9, 14, 5]), None)
    expected, steps = generator.generate(*job), generator.steps(generator.processor.requests(*job))
    next(steps)
    assert generator.session.stats().pages_held > 0
    steps.close()
    assert generator.session.stats().pages_held == 0
    hook = generator.engine.decoder.layers[1].register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        generator.generate(*job)
    hook.remove()
    assert generator.session.stats().pages_held == 0
    assert generator.generate(*job) == expected


def test_a_request_that_can_never_fit_is_refused_before_any_work():
    generator = Generator(tiny_model("llama"), page_size=4, cache_tokens=40)
    with pytest.raises(InputError, match=r"(?s)pool holds 40"):
        generator.generate([[1], [1] * 9], SamplingParams(max_new_tokens=20, num_beams=3))
    assert not generator.engine.runner.programs.built
