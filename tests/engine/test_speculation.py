"""Prompt lookup changes the number of steps, and nothing else."""

import pytest
import torch

from optimum_gen import SamplingParams
from optimum_gen.diagnostics.tiny import tiny_model as new_tiny_model
from optimum_gen.engine.speculative.prompt_lookup import Draft, PromptLookup, best_query_len
from support.checker import check_generator, plain_logits, random_prompts
from support.plain import Generator

VOCABULARY = 6  # so few tokens that text keeps repeating itself, and drafts are both kept and rejected
PROMPTS = random_prompts([30, 9, 17, 1], VOCABULARY)


@pytest.fixture(scope="module")
def model():
    return new_tiny_model("mistral", vocab_size=VOCABULARY)


def test_a_draft_continues_the_longest_earlier_match():
    lookup = PromptLookup([9, 1, 2, 3, 4, 5, 7, 2, 3, 8, 8])
    assert lookup.draft([1, 2, 3], most=3) == Draft([4, 5, 7], match=3)
    assert lookup.draft([1, 2, 3, 6], most=3).tokens == []


def test_a_draft_goes_round_a_loop():
    assert PromptLookup([9, 1, 2, 1]).draft([2], most=5) == Draft([1, 2, 1, 2, 1], match=2)


def test_wide_steps_are_for_long_matches_and_cheap_tokens():
    long, short, none = Draft([1] * 7, match=20), Draft([1] * 7, match=2), Draft([], 0)
    assert best_query_len([long], [2, 4, 8], max_rows=1, step_overhead=6) == 8
    assert best_query_len([short], [2, 4, 8], max_rows=1, step_overhead=6) < 8
    assert best_query_len([none], [2, 4, 8], max_rows=1, step_overhead=6) == 1
    assert best_query_len([long] + [none] * 7, [2, 4, 8], max_rows=8, step_overhead=6) == 1
    assert best_query_len([long] + [none] * 7, [2, 4, 8], max_rows=8, step_overhead=1000) == 8


@pytest.mark.parametrize(
    "options",
    [{}, {"bucket_size": 8}, {"batch_size": 2, "bucket_size": 8, "bucket_internal": True, "use_hpu_graphs": True}],
    ids=str,
)
def test_logits_stay_those_of_transformers(model, options):
    generator = Generator(model, prompt_lookup_num_tokens=5, **options)
    check_generator(generator, model, calls=[((30, 9, 17), 40), ((5,), 12)])
    assert 0 < generator.engine.drafter.accepted < generator.engine.drafter.drafted


@pytest.mark.parametrize(
    "settings",
    [
        {"ignore_eos": True},
        {"min_new_tokens": 15},
        {"ignore_eos": True, "do_sample": True, "seed": 4, "temperature": 0.6, "top_p": 0.9},
        {"ignore_eos": True, "repetition_penalty": 1.3, "no_repeat_ngram_size": 6},
    ],
    ids=str,
)
def test_output_is_unchanged_in_fewer_steps(model, settings):
    params = SamplingParams(max_new_tokens=60, **settings)
    plain, speculating = Generator(model), Generator(model, prompt_lookup_num_tokens=7)
    expected = plain.generate(PROMPTS, params)
    assert speculating.generate(PROMPTS, params) == expected
    assert speculating.engine.decode_steps < plain.engine.decode_steps
    assert Generator(model, batch_size=3, prompt_lookup_num_tokens=7).generate(PROMPTS, params) == expected


def test_sampling_keeps_the_models_distribution(model):
    """The third token's frequencies, against its exact marginal distribution under transformers."""
    prompt, draws = random_prompts([80], VOCABULARY)[0], 1500
    exact = torch.zeros(VOCABULARY)
    for first in range(VOCABULARY):
        for second in range(VOCABULARY):
            chances = plain_logits(model, prompt, [first, second, 0]).softmax(-1)
            exact += chances[0, first] * chances[1, second] * chances[2]
    generator = Generator(model, batch_size=2, prompt_lookup_num_tokens=2, use_hpu_graphs=True)
    each = [SamplingParams(max_new_tokens=3, do_sample=True, seed=seed, ignore_eos=True) for seed in range(draws)]
    thirds = torch.tensor([completion.token_ids[2] for completion in generator.generate([prompt] * draws, each)])
    assert generator.engine.drafter.accepted > draws / 20
    chi_square = ((thirds.bincount(minlength=VOCABULARY) - draws * exact) ** 2 / (draws * exact)).sum()
    assert chi_square < 20.5  # the 0.999 quantile for 5 degrees of freedom


def test_length_dependent_rope_is_not_disturbed():
    rope = {"rope_scaling": {"rope_type": "dynamic", "factor": 4.0}, "max_position_embeddings": 32}
    model = new_tiny_model("llama", vocab_size=VOCABULARY, **rope)
    generator = Generator(model, prompt_lookup_num_tokens=5)
    check_generator(generator, model, calls=[((12,), 50)])
    assert generator.engine.drafter.drafted > 0
