"""Penalties and biases against a plain loop; stop tokens; special tokens in the text."""

import random

import pytest
import torch

from optimum_gen import InputError, SamplingParams
from optimum_gen.diagnostics.tiny import tiny_model
from support.plain import Generator
from support.scripted import scripted_model
from support.tokenizers import KINDS, make_tokenizer

VOCABULARY = 12  # so that tokens repeat


def plain(model, prompt, params):
    generated = []
    for _ in range(params.max_new_tokens):
        scores = model(torch.tensor([prompt + generated])).logits[0, -1].tolist()
        for token, score in enumerate(scores):
            score += params.logit_bias.get(token, 0)
            if token in prompt + generated:
                score = score * params.repetition_penalty if score < 0 else score / params.repetition_penalty
            count = generated.count(token)
            scores[token] = score - count * params.frequency_penalty - (count > 0) * params.presence_penalty
        generated.append(scores.index(max(scores)))
    return generated


def test_penalties_follow_the_formula_in_any_batch():
    model, rng = tiny_model("llama", vocab_size=VOCABULARY), random.Random(0)
    prompts = [rng.choices(range(VOCABULARY), k=3) * 2 for _ in range(9)]
    each = [
        SamplingParams(
            max_new_tokens=rng.randrange(12, 24),
            ignore_eos=True,
            presence_penalty=rng.choice([0, -0.5, 1.5]),
            frequency_penalty=rng.choice([0, -0.2, 0.7]),
            repetition_penalty=rng.choice([1.0, 1.0, 1.6]),
            logit_bias={rng.randrange(VOCABULARY): rng.uniform(-3, 3) for _ in range(rng.choice([0, 3]))},
            **rng.choice([{}, {}, {"do_sample": True, "top_k": 1}]),
        )
        for _ in prompts
    ]
    expected = [plain(model, prompt, params) for prompt, params in zip(prompts, each, strict=True)]
    tight = {"batch_size": 4, "page_size": 4, "cache_tokens": 48, "use_hpu_graphs": True}
    for options in ({}, tight, tight | {"prompt_lookup_num_tokens": 3}):
        generator = Generator(model, **options)
        assert [done.token_ids for done in generator.generate(prompts, each)] == expected
        assert bool(generator.session.stats().preempted) == bool(options)


def test_log_probabilities_stay_the_models_own():
    generator = Generator(tiny_model("llama"))
    [done] = generator.generate([[5]], SamplingParams(max_new_tokens=3, logit_bias='{"9": 100}', logprobs=True))
    assert done.token_ids == [9] * 3
    assert done.logprobs == pytest.approx(generator.score([([5], [9] * 3)])[0].token_logprobs, abs=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {"logit_bias": {1: 101}},
        {"logit_bias": {1: float("nan")}},
        {"logit_bias": {"one": 1}},
        {"logit_bias": {-1: 1}},
        {"logit_bias": {8: 1}},
        {"logit_bias": dict.fromkeys(range(1025), 1)},
        {"stop_token_ids": [8]},
        {"stop_token_ids": "1"},
        {"presence_penalty": 1, "num_beams": 2},
    ],
)
def test_bad_values_are_refused_by_name(settings):
    with pytest.raises(InputError, match=next(iter(settings))):
        Generator(scripted_model({}, 8)).generate([[3]], SamplingParams(**settings))


@pytest.mark.parametrize("kind", KINDS)
def test_stop_tokens_and_special_tokens_in_the_text(kind):
    tokenizer = make_tokenizer(kind)
    the, sky, cat = (tokenizer.encode(f"a {word}")[-1] for word in ("the", "sky", "cat"))
    generator = Generator(scripted_model({1: [sky, 3, cat, 1, the, 2]}, len(tokenizer)), tokenizer)
    for settings, text in [
        ({}, " sky cat the"),
        ({"stop_token_ids": [cat], "ignore_eos": True}, " sky"),
        ({"stop_token_ids": [cat], "include_end_string": True}, " sky cat"),
        ({"stop_token_ids": [3], "include_end_string": True}, " sky"),
        ({"keep_tokens": ["<user>", "other"]}, " sky<user> cat the"),
        ({"skip_special_tokens": False}, " sky<user> cat<s> the"),
        ({"skip_special_tokens": False, "include_end_string": True}, " sky<user> cat<s> the</s>"),
        ({"skip_special_tokens": False, "end_strings": ["<s>"]}, " sky<user> cat"),
    ]:
        params = SamplingParams(**settings)
        [done] = generator.generate([[the]], params)
        assert done.text == "".join(generator.stream([the], params)) == text
        assert done.finish_reason != "length"
    [done] = generator.generate([[the]], SamplingParams(stop_token_ids=[sky], min_new_tokens=1))
    assert sky not in done.token_ids
