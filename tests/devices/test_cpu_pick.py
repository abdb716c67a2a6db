"""The CPU's sampler against the one in torch, which is held to transformers."""

import random

import pytest
import torch

from optimum_gen import SamplingParams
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
    return kernels.pick(logits, numbers, integers, seen, banned, is_eos, halves, *codes).tolist(), expected.tolist()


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
