"""The recurrence of gated delta nets and Mamba-2, in float32 and at static shapes.

Each head has a matrix S [K, V]. A token decays it, adds k uᵀ, and reads Sᵀq. In Mamba-2, u is the value times the
token's rate. A delta net first takes from the value what S already answers to k.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

BLOCK = 64  # tokens whose effects on each other are one matrix


class Terms(NamedTuple):
    """Of N heads and T tokens. A token whose rate and log decay are zero leaves the state as it is."""

    queries: Tensor  # [N, T, K]
    keys: Tensor  # [N, T, K]
    values: Tensor  # [N, T, V]
    rates: Tensor  # [N, T, 1]
    log_decays: Tensor  # [N, T, 1]


def scan(terms: Terms, state: Tensor, corrects: bool) -> tuple[Tensor, Tensor]:
    """The outputs [N, T, V], and the state after the last token. A delta net `corrects`."""
    return (_one_token if terms.keys.shape[1] == 1 else _blocks)(terms, state, corrects)


def _one_token(terms: Terms, state: Tensor, corrects: bool) -> tuple[Tensor, Tensor]:
    queries, keys, values, rates, log_decays = terms
    decays = log_decays.exp()
    # One product reads the old state for both, so the new one is only written.
    answers = decays * ((torch.cat((queries, keys), dim=1) if corrects else queries) @ state)
    updates = rates * (values - answers[:, 1:] if corrects else values)
    outputs = answers[:, :1] + (queries * keys).sum(-1, keepdim=True) * updates
    return outputs, state * decays + keys.mT * updates


def _blocks(terms: Terms, state: Tensor, corrects: bool) -> tuple[Tensor, Tensor]:
    """All that does not depend on the state is worked out for every block at once."""
    heads, query_len, _ = terms.keys.shape
    size = min(BLOCK, 1 << (query_len - 1).bit_length())
    queries, keys, values, rates, log_decays = [
        F.pad(each, (0, 0, 0, -query_len % size)).reshape(heads, -1, size, each.shape[2]) for each in terms
    ]
    places = torch.arange(size, device=state.device)
    earlier = (places[:, None] > places).float()
    # From token j to token i. Summed for each pair, since a difference of two running sums would lose precision.
    between = (log_decays * earlier).cumsum(2).exp() * (places[:, None] >= places).float()
    since_start = log_decays.cumsum(2).exp()
    updates, known = rates * values, None
    if corrects:
        inverse = _inverse(rates * (keys @ keys.mT) * between * earlier, places)
        updates, known = inverse @ updates, inverse @ (keys * (rates * since_start))
    scores, queries, keys = (queries @ keys.mT) * between, queries * since_start, keys.mT * between[:, :, -1:]

    outputs = []
    for block in range(scores.shape[1]):
        update = updates[:, block] if known is None else updates[:, block] - known[:, block] @ state
        outputs.append(queries[:, block] @ state + scores[:, block] @ update)
        state = state * since_start[:, block, -1:] + keys[:, block] @ update
    return torch.cat(outputs, dim=1)[:, :query_len], state


def _inverse(lower: Tensor, places: Tensor) -> Tensor:
    """Of I + `lower`, by joining diagonal blocks in pairs. Gaudi has no triangular solver, and a series of powers
    overflows when keys are alike.
    """
    distances = places[:, None] ^ places
    inverse = (distances == 0).float() - lower * (distances == 1).float()
    for power in range(1, len(places).bit_length() - 1):
        inverse = inverse - inverse @ (lower * (distances >> power == 1).float()) @ inverse
    return inverse
