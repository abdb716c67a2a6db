"""Where every layer has a window, the tuned CPU path leaves the keys behind it out of a prompt's steps."""

import pytest
import torch

from optimum_gen import Generator, SamplingParams
from optimum_gen.diagnostics.verify import record_logits
from optimum_gen.engine.shapes import Shapes
from support.checker import TOLERANCE, check_prompts, plain_greedy, plain_logits, random_prompts, tiny_model

CACHES = [{"reuse_cache": True}, {"page_size": 32}, {"page_size": 24}]


def windowed(window):
    return tiny_model("mistral", sliding_window=window, max_position_embeddings=2048)


def tuned(model, **options):
    return Generator(model, device="cpu", use_hpu_graphs=True, batch_size=3, prefill_chunk=96, **options)


@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize("window", [5, 129])
def test_long_prompts_get_transformers_logits_from_steps_of_bounded_reach(cache, window):
    generator = tuned(windowed(window), **cache)
    check_prompts(generator, windowed(window), random_prompts([1180, 500, 596]), 3)
    shapes = [key for key in generator.engine.runner.programs.built if getattr(key, "kind", "") == "prefill"]
    assert max(shape.context_len for shape in shapes if shape.query_len > 16) <= 640


@pytest.mark.parametrize("cache", CACHES[:2])
def test_long_continuations_get_transformers_scores(cache):
    model, (context, continuation) = windowed(40), random_prompts([300, 400])
    [score] = tuned(model, **cache).score([(context, continuation)])
    expected = plain_logits(model, context, continuation).log_softmax(-1)[range(400), continuation]
    torch.testing.assert_close(torch.tensor(score.token_logprobs), expected, atol=TOLERANCE, rtol=0)


@pytest.mark.parametrize("cache", CACHES[:2])
def test_leaving_keys_out_changes_no_bit_in_bfloat16(cache, monkeypatch):
    def logits():
        model = tiny_model.__wrapped__("mistral", sliding_window=40, max_position_embeddings=2048)
        generator = tuned(model, dtype="bfloat16", **cache)
        requests = generator.processor.requests(random_prompts([700]), SamplingParams(max_new_tokens=2))
        return record_logits(generator, requests)[0].logits

    skipping = logits()
    monkeypatch.setattr(Shapes, "first_key", lambda *_: 0)
    monkeypatch.setattr(Shapes, "skips_keys", lambda *_: False)
    assert torch.equal(skipping, logits())


@pytest.mark.parametrize("cache", CACHES[:2])
def test_a_draft_model_with_another_window_changes_nothing(cache):
    model, prompts, params = windowed(129), random_prompts([400]), SamplingParams(max_new_tokens=8, ignore_eos=True)
    [drafted] = tuned(model, assistant_model=windowed(5), **cache).generate(prompts, params)
    assert drafted.token_ids == plain_greedy(model, prompts[0], 8)
