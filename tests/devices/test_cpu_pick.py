"""The CPU's sampler against the one in torch, which is held to transformers."""

import math
import random

import pytest
import torch

from optimum_gen import SamplingParams
from optimum_gen.params import MAX_TOP_LOGPROBS
from optimum_gen.sampling import faults, functions, noise
from support.native import native_kernels  # noqa: F401

ROWS = 200


def random_settings(size):
    rng, rows = random.Random(size), {}
    for row in range(ROWS):
        choices = {
            "temperature": [1e-30, 0.3, 1.0, 40.0],
            "top_k": [0, 0, 1, 5, 70, 9999],
            "top_p": [1.0, 1.0, 0.9, 0.01],
            "min_p": [0.0, 0.0, 0.1, 1.0],
        }
        drawn = {name: rng.choice(values) for name, values in choices.items()} if row % 8 else {}
        shared = {"repetition_penalty": rng.choice([1.0, 1.7, 0.6]), "min_new_tokens": rng.choice([0, 1])}
        params = SamplingParams(max_new_tokens=1, do_sample=bool(drawn), seed=row, **shared, **drawn)
        rows[row] = functions.RowSettings(params, 0)
    return functions.pack_settings(rows, ROWS, size)


def both(kernels, logits, banned):
    size = logits.shape[1]
    (numbers, integers), halves = random_settings(size), noise.token_halves(size)
    seen, is_eos = torch.rand(ROWS, size) < 0.3, torch.arange(size) % 3 == 2
    expected = functions.pick(logits, functions.Settings.unpack(numbers, integers), seen, is_eos, halves, size, banned)
    codes = faults.NOT_FINITE, faults.ALL_BANNED
    return kernels.sampling.pick(
        logits, numbers, integers, seen, banned, is_eos, halves, *codes
    ).tolist(), expected.tolist()


@pytest.mark.parametrize("size", [1, 3, 37, 1001])
@pytest.mark.parametrize("has_ties", [False, True])
def test_it_picks_the_same_tokens(kernels, size, has_ties):
    torch.manual_seed(size)
    logits = torch.randn(ROWS, size) * 3
    picked, expected = both(kernels, logits.round() if has_ties else logits, torch.rand(ROWS, size) < 0.2)
    assert picked == expected
    assert len(set(picked)) >= min(size, 30)


def test_faulty_rows_get_their_codes(kernels):
    logits, banned = torch.randn(ROWS, 37), torch.zeros(ROWS, 37, dtype=torch.bool)
    logits[1, 36], logits[2, 0], logits[3], logits[5, 1:], banned[4] = (
        torch.nan,
        torch.inf,
        -torch.inf,
        -torch.inf,
        True,
    )
    picked, expected = both(kernels, logits, banned)
    assert picked == expected
    assert picked[1:6] == [faults.NOT_FINITE] * 3 + [faults.ALL_BANNED, 0]


def test_a_tensor_of_another_size_is_refused(kernels):
    with pytest.raises(ValueError, match="the sampler needs"):
        both(kernels, torch.randn(ROWS, 37), torch.zeros(1, 37, dtype=torch.bool))


@pytest.mark.parametrize("size", [1, 19, 37, 3001])
def test_it_describes_tokens_as_torch_does(kernels, size):
    logits, tokens = torch.randn(9, size) * 5, torch.randint(size, (9,))
    logits[1], tokens[2] = logits[1].sort().values, logits[2].argmax()
    described = kernels.sampling.describe(logits, tokens, MAX_TOP_LOGPROBS)
    torch.testing.assert_close(described, functions.describe(logits, tokens), atol=4e-6, rtol=0)


def test_a_description_names_the_first_of_equals_and_keeps_a_fault(kernels):
    logits = torch.full((3, 300), -torch.inf)
    logits[:, [7, 250]] = 1
    logits[1, 0], logits[2, 299] = torch.nan, torch.inf
    described = kernels.sampling.describe(logits, torch.tensor([250, 7, 7]), 3)
    assert described[0].tolist() == pytest.approx([-math.log(2), 0, 7, 250, 0, -math.log(2), -math.log(2), -math.inf])
    assert described[1:, 0].isnan().all()
    with pytest.raises(IndexError, match="describe"):
        kernels.sampling.describe(logits, torch.tensor([0, 300, 0]), 3)


@pytest.mark.parametrize("size", [3, 37, 1001])
def test_the_likeliest_allowed_token_is_torchs(kernels, size):
    logits, banned = (torch.randn(ROWS, size) * 2).round(), torch.rand(ROWS, size) < 0.5
    logits[1, 2], logits[2, 0], logits[3], banned[4] = torch.nan, torch.inf, -torch.inf, True
    picked = kernels.sampling.likeliest_allowed(logits, banned, faults.NOT_FINITE, faults.ALL_BANNED)
    assert torch.equal(picked, functions.likeliest_allowed(logits, banned))


@pytest.mark.parametrize("size", [3, 37, 1001])
def test_penalties_have_torchs_bits(kernels, size):
    logits, numbers, table_rows = torch.randn(6, size), torch.rand(6, 3) + 0.5, torch.randint(4, (6,))
    tables = torch.rand(4, size) < 0.3, torch.randint(3, (4, size)).int(), torch.randn(4, size)
    before, expected = logits.clone(), logits.clone()
    functions.apply_penalties(expected, numbers, table_rows, *tables)
    assert torch.equal(kernels.sampling.apply_penalties(logits, numbers, table_rows, *tables), before)
    assert torch.equal(logits, expected)
