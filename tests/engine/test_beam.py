"""Beam search and the other ways to decode, against transformers on each prompt alone."""

import copy

import pytest
import torch
from transformers import GenerationConfig

from optimum_gen import InputError, SamplingParams
from support.checker import random_prompts, tiny_model
from support.checkpoints import byte_tokenizer
from support.plain import Generator

# Enough EOS ids that beams end at many different lengths.
EOS_IDS = [5, 9, 17, 40, 77, 101]
PROMPTS = random_prompts([3, 11, 7])


@pytest.fixture(scope="module")
def model():
    model = copy.deepcopy(tiny_model("llama"))
    model.generation_config = GenerationConfig(eos_token_id=EOS_IDS, pad_token_id=0)
    return model


def transformers_tokens(model, prompt, **settings):
    if "bad_words" in settings:
        settings["bad_words_ids"] = settings.pop("bad_words")
    ids = torch.tensor([prompt])
    rows = model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **settings)[:, len(prompt) :]
    return [next((row[: at + 1] for at, token in enumerate(row) if token in EOS_IDS), row) for row in rows.tolist()]


def assert_matches_transformers(model, generator, **settings):
    completions = generator.generate(PROMPTS, SamplingParams(**settings))
    expected = [tokens for prompt in PROMPTS for tokens in transformers_tokens(model, prompt, **settings)]
    assert [completion.token_ids for completion in completions] == expected
    return completions


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 3, "bucket_size": 8, "reuse_cache": True},
        {"batch_size": 2, "bucket_size": 8},
        {"batch_size": 2, "bucket_size": 8, "bucket_internal": True, "use_hpu_graphs": True},
        {},
    ],
    ids=str,
)
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"length_penalty": 0.0},
        {"length_penalty": 2.0, "early_stopping": "never"},
        {"length_penalty": -1.0, "num_return_sequences": 2},
        {"early_stopping": True, "num_return_sequences": 3},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 1, "min_new_tokens": 6},
    ],
    ids=str,
)
def test_beams_on_unequal_prompts_equal_transformers_on_each_alone(model, options, settings):
    assert_matches_transformers(model, Generator(model, **options), num_beams=3, max_new_tokens=20, **settings)


def test_the_beam_cases_end_both_ways_and_differ_from_greedy(model):
    generator = Generator(model)
    beams = generator.generate(PROMPTS, SamplingParams(num_beams=3, max_new_tokens=20, num_return_sequences=3))
    greedy = generator.generate(PROMPTS, SamplingParams(max_new_tokens=20))
    assert {completion.finish_reason for completion in beams} == {"eos", "length"}
    assert [each.token_ids for each in beams[::3]] != [each.token_ids for each in greedy]


def test_beams_add_exactly_the_tokens_asked_for(model):
    completions = Generator(model).generate(PROMPTS, SamplingParams(num_beams=4, max_new_tokens=6, ignore_eos=True))
    assert [len(completion.token_ids) for completion in completions] == [6, 6, 6]


def test_beams_share_a_batch_with_other_requests(model):
    each = [
        SamplingParams(num_beams=2, max_new_tokens=9, logprobs=True),
        SamplingParams(do_sample=True, seed=3, max_new_tokens=14, repetition_penalty=1.4),
        SamplingParams(num_beams=4, max_new_tokens=12),
    ]
    together = Generator(model, batch_size=2, use_hpu_graphs=True).generate(PROMPTS, each)
    alone = [Generator(model).generate([prompt], params)[0] for prompt, params in zip(PROMPTS, each, strict=True)]
    assert [completion.token_ids for completion in together] == [completion.token_ids for completion in alone]
    [score] = Generator(model).score([(PROMPTS[0], together[0].token_ids)])
    assert together[0].logprobs == pytest.approx(score.token_logprobs, abs=1e-4)


def test_an_end_string_closes_a_beam():
    tokenizer = byte_tokenizer()
    generator = Generator(tiny_model("llama", vocab_size=len(tokenizer)), tokenizer)
    settings = {"num_beams": 3, "max_new_tokens": 30, "ignore_eos": True, "length_penalty": 0.0}
    [free] = generator.generate(["abc"], SamplingParams(**settings))
    letter = next(character for character in free.text if character.isascii())
    [stopped] = generator.generate(["abc"], SamplingParams(**settings, end_strings=[letter]))
    assert stopped.finish_reason == "end_string"
    assert letter not in stopped.text
    assert tokenizer.decode(stopped.token_ids[-1:]) == letter


@pytest.mark.parametrize("size", [1, 2])
def test_no_repeat_ngram_equals_transformers(model, size):
    generator, settings = (
        Generator(model, batch_size=2, use_hpu_graphs=True),
        {"max_new_tokens": 90, "min_new_tokens": 90},
    )
    limited = assert_matches_transformers(model, generator, no_repeat_ngram_size=size, **settings)
    assert limited != generator.generate(PROMPTS, SamplingParams(**settings))


def test_bad_words_equal_transformers_and_do_not_outlive_their_request(model):
    generator, settings = (
        Generator(model, batch_size=3, use_hpu_graphs=True),
        {"max_new_tokens": 10, "min_new_tokens": 10},
    )
    free = generator.generate(PROMPTS, SamplingParams(**settings))
    words = [free[0].token_ids[1:2], free[1].token_ids[2:4], [PROMPTS[2][-1], free[2].token_ids[0]]]
    limited = assert_matches_transformers(model, generator, bad_words=words, **settings)
    assert all(one.token_ids != other.token_ids for one, other in zip(free, limited, strict=True))
    assert generator.generate(PROMPTS, SamplingParams(**settings)) == free


def test_a_bad_word_given_as_text_is_never_produced():
    tokenizer = byte_tokenizer()
    generator = Generator(tiny_model("llama", vocab_size=len(tokenizer)), tokenizer)
    [free] = generator.generate(["abc"], SamplingParams(max_new_tokens=30, ignore_eos=True))
    letter = next(character for character in free.text if character.isalpha() and character.isascii())
    [limited] = generator.generate(["abc"], SamplingParams(max_new_tokens=30, ignore_eos=True, bad_words=[letter]))
    assert letter not in limited.text


def test_returned_samples_differ_and_do_not_depend_on_the_batch(model):
    params = SamplingParams(do_sample=True, seed=1, num_return_sequences=3, max_new_tokens=8, ignore_eos=True)
    completions = Generator(model, batch_size=4).generate(PROMPTS[:2], params)
    assert [completion.prompt_token_ids for completion in completions] == [PROMPTS[0]] * 3 + [PROMPTS[1]] * 3
    assert len({tuple(completion.token_ids) for completion in completions}) == 6
    assert completions == Generator(model).generate(PROMPTS[:2], params)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_return_sequences": 2}, "needs do_sample"),
        ({"num_beams": 2, "num_return_sequences": 3}, "as many num_beams"),
        ({"num_beams": 2, "do_sample": True}, "neither do_sample"),
        ({"num_beams": 100}, "half of the vocabulary"),
        ({"length_penalty": float("nan")}, "length_penalty"),
        ({"bad_words": [[]]}, "bad word is empty"),
        ({"bad_words": [[999]]}, "outside the vocabulary"),
    ],
)
def test_impossible_searches_are_refused(model, settings, message):
    with pytest.raises(InputError, match=message):
        Generator(model).generate(PROMPTS, SamplingParams(**settings))
