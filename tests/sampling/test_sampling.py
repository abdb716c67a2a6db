"""The sampler against transformers' logits processors, and its noise against the distribution it should have."""

import copy
import random

import pytest
import torch
from transformers import GenerationConfig, MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from optimum_gen import InputError, SamplingParams
from optimum_gen.sampling import functions, noise
from optimum_gen.sampling.candidates import DRAWS, candidates_needed
from support.checker import plain_logits, random_prompts, tiny_model
from support.plain import Generator


def draw(logits, count, candidates=None, same_seed=False, **settings):
    """`count` draws from one row of logits: one seed each, or successive tokens of one seed."""
    size, sequences = len(logits), {}
    for row in range(count):
        params = SamplingParams(max_new_tokens=1, do_sample=True, seed=0 if same_seed else row, **settings)
        sequences[row] = functions.RowSettings(params, row if same_seed else 0)
    packed = functions.Settings.unpack(*functions.pack_settings(sequences, count, size))
    nothing, candidates = torch.zeros(size, dtype=torch.bool), candidates or candidates_needed([params], size)
    return functions.pick(logits.expand(count, size), packed, nothing, nothing, noise.token_halves(size), candidates)


@pytest.mark.parametrize("same_seed", [False, True])
def test_frequencies_follow_the_probabilities(same_seed):
    chances = torch.tensor([0.7, 0.2, 0.1, 0.0])
    shares = draw(chances.log(), 20_000, same_seed=same_seed).bincount(minlength=4) / 20_000
    torch.testing.assert_close(shares, chances, atol=0.01, rtol=0)
    assert shares[3] == 0


def test_a_wide_distribution_is_sampled_without_bias():
    logits = torch.randn(200, generator=torch.Generator().manual_seed(0))
    expected = 20_000 * (logits / 1.5).softmax(-1)
    counts = draw(logits, 20_000, temperature=1.5).bincount(minlength=200)
    assert ((counts - expected) ** 2 / expected).sum() < 266  # chi-square's 0.999 quantile for 199 degrees of freedom


def test_noise_belongs_to_the_token_id_whatever_the_vocabulary():
    keys = torch.tensor([noise.round_keys(2**70, 3)], dtype=torch.int32)
    small, large = noise.gumbel(noise.token_halves(50), keys), noise.gumbel(noise.token_halves(200_000), keys)
    torch.testing.assert_close(small, large[:, :50])
    assert large.isfinite().all()
    assert large.mean().item() == pytest.approx(0.5772, abs=0.01)
    assert large.var().item() == pytest.approx(1.6449, abs=0.03)


@pytest.mark.parametrize(
    ("settings", "warpers"),
    [
        ({"top_k": 5}, [TopKLogitsWarper(5)]),
        ({"top_k": 70, "temperature": 5.0}, [TopKLogitsWarper(70)]),
        ({"top_p": 0.6}, [TopPLogitsWarper(0.6)]),
        ({"top_p": 1e-9}, [TopPLogitsWarper(1e-9)]),
        ({"min_p": 0.2}, [MinPLogitsWarper(0.2)]),
        ({"top_k": 12, "top_p": 0.7, "temperature": 2.0}, [TopKLogitsWarper(12), TopPLogitsWarper(0.7)]),
    ],
)
def test_exactly_the_tokens_that_transformers_keeps_are_drawn(settings, warpers):
    logits = torch.randn(100, generator=torch.Generator().manual_seed(1))
    kept = logits[None] / settings.get("temperature", 1.0)
    for warper in warpers:
        kept = warper(None, kept)
    drawn = draw(logits, 2000, **settings)
    assert drawn.unique().tolist() == kept[0].isfinite().nonzero().flatten().tolist()
    assert torch.equal(drawn, draw(logits, 2000, candidates=100, **settings)), (
        "a neighbour's wider search changed a draw"
    )


@pytest.mark.parametrize("seed", range(40))
def test_the_search_for_a_cutoff_keeps_what_a_sort_keeps(seed):
    chance, size = random.Random(seed), 3000
    logits = torch.randn(size, generator=torch.Generator().manual_seed(seed)) * chance.choice([0.1, 3, 10])
    logits[: chance.choice([0, 500])] = -torch.inf
    top_k, top_p = chance.choice([(0, 0.3), (0, 0.95), (65, 1.0), (700, 0.8)])
    temperature = chance.choice([0.5, 1.0, 1e6])
    params = SamplingParams(max_new_tokens=1, do_sample=True, top_k=top_k, top_p=top_p, temperature=temperature)
    sequences = {0: functions.RowSettings(params, 0)}
    scaled = (logits - logits.max())[None] / temperature
    kept = scaled >= functions._cutoff(
        scaled, scaled, functions.Settings.unpack(*functions.pack_settings(sequences, 1, size)), size
    )
    expected = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or size)(None, scaled.double()))
    can_win = scaled > functions.HOPELESS
    # Where the mass meets top_p to the last digit, as among equal tokens, rounding decides one token.
    assert ((kept != expected.isfinite()) & can_win).sum() <= (temperature == 1e6 and top_p < 1)


@pytest.mark.parametrize("seed", range(20))
def test_top_p_alone_draws_the_same_tokens_as_a_search_of_the_whole_vocabulary(seed):
    chance, size = random.Random(seed), 3000 if seed % 2 else DRAWS + 1
    logits = torch.randn(size, generator=torch.Generator().manual_seed(seed)) * chance.choice([0.1, 3, 10])
    logits[: chance.choice([0, 200, size - 3])] = -torch.inf
    settings = {"top_p": chance.choice([0.1, 0.5, 0.95]), "min_p": chance.choice([0.0, 0.0, 0.3])}
    assert candidates_needed([SamplingParams(do_sample=True, **settings)], size) == DRAWS
    assert torch.equal(draw(logits, 100, **settings), draw(logits, 100, candidates=size, **settings))


@pytest.mark.parametrize("settings", [{}, {"top_k": 5}, {"top_k": 40, "top_p": 0.5}], ids=str)
def test_a_neighbour_with_top_p_alone_changes_no_draw(settings):
    logits = torch.randn(1000, generator=torch.Generator().manual_seed(0))
    assert torch.equal(draw(logits, 100, **settings), draw(logits, 100, candidates=DRAWS, **settings))


@pytest.mark.parametrize("temperature", [1e-45, 1e-300])
def test_a_tiny_temperature_gives_the_likeliest_token(temperature):
    assert draw(torch.tensor([30.0, 31.0, -5.0]), 20, temperature=temperature).tolist() == [1] * 20


def test_the_penalty_lowers_seen_tokens_of_either_sign():
    logits, seen = torch.tensor([[2.0, -2.0, 2.0]]), torch.tensor([[True, True, False]])
    assert functions.penalize(logits, seen, torch.tensor([[2.0]])).tolist() == [[1.0, -4.0, 2.0]]


@pytest.mark.parametrize("extra", [{}, {"logprobs": True}, {"do_sample": True, "top_k": 1}], ids=str)
def test_the_penalty_equals_transformers_and_never_counts_padding(extra):
    model, prompts = tiny_model("llama"), random_prompts([3, 11, 6])
    generator = Generator(model, batch_size=2, bucket_size=16, bucket_internal=True, use_hpu_graphs=True)
    settings = {"max_new_tokens": 40, "min_new_tokens": 40, "repetition_penalty": 1.8}
    for completion in generator.generate(prompts, SamplingParams(**settings, **extra)):
        prompt = torch.tensor([completion.prompt_token_ids])
        expected = model.generate(prompt, attention_mask=torch.ones_like(prompt), pad_token_id=0, **settings)
        assert completion.token_ids == expected[0, prompt.shape[1] :].tolist()


def test_logprobs_are_the_models_own():
    model, [prompt] = tiny_model("llama"), random_prompts([5])
    params = SamplingParams(max_new_tokens=6, do_sample=True, temperature=3.0, seed=0, logprobs=True, top_logprobs=2)
    [completion] = Generator(model).generate([prompt], params)
    expected = plain_logits(model, prompt, completion.token_ids).log_softmax(-1)
    assert completion.logprobs == pytest.approx(expected[range(6), completion.token_ids].tolist(), abs=1e-4)
    assert [list(best) for best in completion.top_logprobs] == expected.topk(2).indices.tolist()


def test_unset_fields_take_the_checkpoints_generation_config():
    model = copy.deepcopy(tiny_model("llama"))
    stored = {"temperature": 0.3, "top_p": 0.8, "repetition_penalty": 1.2, "max_new_tokens": 7}
    model.generation_config = GenerationConfig(do_sample=True, **stored)
    processor = Generator(model).processor
    params = processor.request([1], SamplingParams(do_sample=True, top_p=0.5)).params
    assert (params.temperature, params.top_p, params.repetition_penalty, params.top_k) == (0.3, 0.5, 1.2, 50)
    params = processor.request([1], SamplingParams()).params
    assert (params.max_new_tokens, params.repetition_penalty, params.do_sample) == (7, 1.2, False)


def test_without_a_seed_samples_differ():
    params = SamplingParams(do_sample=True, max_new_tokens=20, ignore_eos=True)
    first, second = Generator(tiny_model("llama"), batch_size=2).generate([[3], [3]], params)
    assert first.token_ids != second.token_ids


@pytest.mark.parametrize(
    "settings",
    [
        {"max_new_tokens": 0},
        {"max_new_tokens": 2.5},
        {"max_new_tokens": True},
        {"min_new_tokens": 5, "max_new_tokens": 4},
        {"temperature": 0, "do_sample": True},
        {"temperature": -1},
        {"temperature": float("nan")},
        {"temperature": "1"},
        {"top_k": -1},
        {"top_p": 0},
        {"top_p": 1.5},
        {"min_p": 2},
        {"repetition_penalty": 0},
        {"repetition_penalty": float("inf")},
        {"seed": -1},
        {"end_strings": [""]},
        {"end_strings": [3]},
        {"top_logprobs": 21},
    ],
    ids=str,
)
def test_values_out_of_range_are_refused_by_name(settings):
    with pytest.raises(InputError, match=next(iter(settings))):
        SamplingParams(**settings)


def test_one_end_string_is_not_read_as_its_letters():
    assert SamplingParams(end_strings="stop").end_strings == ("stop",)
