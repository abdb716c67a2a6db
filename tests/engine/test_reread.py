"""Phi-3's longrope: a text that outgrows the original length is read again."""

import pytest
import torch

from optimum_gen import InputError, SamplingParams
from optimum_gen.diagnostics.verify import record_logits
from support.checker import TOLERANCE, plain_logits, random_prompts, tiny_model
from support.plain import Generator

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
    requests = generator.processor.requests(random_prompts(LENGTHS), SamplingParams(max_new_tokens=7, ignore_eos=True))
    for completion, logits in record_logits(generator, requests):
        # A fresh pass per token, which 5.x's generate equals. 4.55's drops its cache at the switch and reads one token.
        expected = [
            plain_logits(model, completion.prompt_token_ids, completion.token_ids[:count])[-1] for count in range(1, 8)
        ]
        torch.testing.assert_close(logits, torch.stack(expected), atol=TOLERANCE, rtol=0)
    assert set(generator.engine.runner.programs.built) == warmed


def test_beams_may_reach_that_length_but_not_cross_it():
    generator, prompts = Generator(tiny_model("phi3", "longrope")), random_prompts([17])
    assert (
        len(generator.generate(prompts, SamplingParams(max_new_tokens=4, num_beams=2, ignore_eos=True))[0].token_ids)
        == 4
    )
    with pytest.raises(InputError, match="beam search cannot cross"):
        generator.generate(prompts, SamplingParams(max_new_tokens=5, num_beams=2))
