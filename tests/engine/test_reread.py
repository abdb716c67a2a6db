"""Phi-3's longrope: a text that outgrows the original length is read again."""

import pytest

from optimum_gen import Generator, InputError, SamplingParams
from support.checker import check_generator, random_prompts, tiny_model

LENGTHS = (17, 20, 3, 21)  # around the tiny model's original length of 20


@pytest.mark.parametrize(
    "options",
    [
        {"bucket_size": 7},
        {"batch_size": 4, "bucket_size": 7},
        {"batch_size": 2, "prefill_chunk": 8, "use_hpu_graphs": True, "prompt_lookup_num_tokens": 3},
    ],
    ids=str,
)
@pytest.mark.parametrize("read_interval", [1, 8])
def test_logits_equal_transformers_and_warm_up_covers_the_second_reading(options, read_interval, monkeypatch):
    monkeypatch.setattr("optimum_gen.devices.cpu.device.CpuDevice.read_interval", read_interval)
    model = tiny_model("phi3", "longrope")
    generator = Generator(model, device="cpu", **options)
    generator.warm_up(random_prompts(LENGTHS), SamplingParams(max_new_tokens=7, ignore_eos=True))
    warmed = set(generator.engine.runner.programs.built)
    check_generator(generator, model, calls=[(LENGTHS, 7)])
    assert set(generator.engine.runner.programs.built) == warmed


def test_beams_may_reach_that_length_but_not_cross_it():
    generator, prompts = Generator(tiny_model("phi3", "longrope")), random_prompts([17])
    assert (
        len(generator.generate(prompts, SamplingParams(max_new_tokens=4, num_beams=2, ignore_eos=True))[0].token_ids)
        == 4
    )
    with pytest.raises(InputError, match="beam search cannot cross"):
        generator.generate(prompts, SamplingParams(max_new_tokens=5, num_beams=2))
