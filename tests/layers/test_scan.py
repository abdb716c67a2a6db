"""The recurrence in blocks against its definition, token by token in float64."""

import pytest
import torch
from torch.nn import functional as F

from optimum_gen.layers.scan import Terms, scan


def by_definition(terms, state, corrects):
    outputs, state = [], state.double()
    for query, key, value, rate, log_decay in zip(*(each.double().unbind(1) for each in terms), strict=True):
        state = state * log_decay.exp()[:, None]
        update = rate * (value - torch.einsum("nk,nkv->nv", key, state) * corrects)
        state = state + torch.einsum("nk,nv->nkv", key, update)
        outputs.append(torch.einsum("nk,nkv->nv", query, state))
    return torch.stack(outputs, 1).float(), state.float()


@pytest.mark.parametrize("corrects", [False, True], ids=["mamba2", "delta_net"])
@pytest.mark.parametrize("width", [1, 2, 5, 64, 150])
@pytest.mark.parametrize("spread", [1.0, 0.01], ids=["random_keys", "alike_keys"])
def test_blocks_equal_single_tokens(corrects, width, spread):
    torch.manual_seed(width)
    keys = F.normalize(torch.randn(3, 1, 8) + spread * torch.randn(3, width, 8), dim=-1)
    # A head that never forgets, one that does slowly, and one whose running sum of decays grows huge.
    log_decays = -(torch.rand(3, width, 1) ** 8) * torch.tensor([0.0, 0.5, 3000.0])[:, None, None]
    terms = Terms(torch.randn(3, width, 8), keys, torch.randn(3, width, 6), 1 - torch.rand(3, width, 1) / 4, log_decays)
    state = torch.randn(3, 8, 6)
    torch.testing.assert_close(
        scan(terms, state, corrects), by_definition(terms, state, corrects), atol=3e-5, rtol=1e-5
    )
