"""A request with no right answer fails with the cause, and its neighbours get what they would get alone."""

import functools
import gc
import weakref

import pytest

from optimum_gen import GenerationError, InputError, SamplingParams
from optimum_gen.devices.cpu.device import CpuDevice
from optimum_gen.diagnostics.tiny import tiny_model
from support.plain import Generator

POISON, SOUND = 77, [5, 6, 7]
KINDS = [{}, {"do_sample": True, "seed": 1}, {"do_sample": True, "seed": 1, "top_k": 0, "top_p": 0.9}, {"num_beams": 2}]


@functools.cache
def poisoned(junk=float("nan")):
    model = tiny_model("llama")
    model.model.embed_tokens.weight[POISON] = junk
    return model


def only(*allowed):
    return [[token] for token in range(131) if token not in allowed]


@pytest.mark.parametrize("kind", KINDS, ids=str)
@pytest.mark.parametrize("options", [{}, {"use_hpu_graphs": True, "prompt_lookup_num_tokens": 2}], ids=str)
@pytest.mark.parametrize("read_interval", [1, 8])
def test_nan_fails_its_own_request_alone(kind, options, read_interval, monkeypatch):
    monkeypatch.setattr(CpuDevice, "read_interval", read_interval)
    generator = Generator(poisoned(), batch_size=2, **options)
    params = SamplingParams(max_new_tokens=6, ignore_eos=True, **kind)
    with pytest.raises(GenerationError, match="NaN") as raised:
        generator.generate([SOUND, [*SOUND, POISON], SOUND], params)
    first, spoiled, last = raised.value.completions
    assert spoiled is None
    with pytest.raises(GenerationError) as raised:
        generator.generate([[POISON], SOUND], params)
    assert raised.value.completions == [None, first]
    assert first.token_ids == last.token_ids == Generator(poisoned()).generate([SOUND], params)[0].token_ids


@pytest.mark.parametrize("junk", [float("nan"), float("inf")])
def test_a_score_is_never_nan(junk):
    with pytest.raises(GenerationError, match="NaN"):
        Generator(poisoned(junk)).score([(SOUND, [POISON, 5])])


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_running_out_of_allowed_tokens_is_an_error(kind):
    generator, bans = Generator(tiny_model("llama")), {"bad_words": only(10, 11), "no_repeat_ngram_size": 1}
    [completion] = generator.generate([SOUND], SamplingParams(max_new_tokens=2, **bans, **kind))
    assert sorted(completion.token_ids) == [10, 11]
    with pytest.raises(InputError, match="Every token is banned"):
        generator.generate([SOUND], SamplingParams(max_new_tokens=3, **bans, **kind))


def test_beams_return_only_allowed_texts():
    generator, search = Generator(tiny_model("llama")), {"max_new_tokens": 1, "num_beams": 4, "bad_words": only(10, 11)}
    found = generator.generate([SOUND], SamplingParams(num_return_sequences=2, **search))
    assert sorted(completion.token_ids for completion in found) == [[10], [11]]
    with pytest.raises(InputError, match="leave 2 texts"):
        generator.generate([SOUND], SamplingParams(num_return_sequences=3, **search))


def test_a_dropped_generator_frees_its_graphs_without_the_collector():
    generator = Generator(tiny_model("llama"), use_hpu_graphs=True)
    generator.generate([SOUND], SamplingParams(max_new_tokens=3, do_sample=True, ignore_eos=True))
    programs = weakref.ref(generator.engine.runner.programs)
    gc.disable()
    try:
        del generator
        assert programs() is None
    finally:
        gc.enable()
