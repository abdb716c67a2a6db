"""The pooler, which turns the last states of one text into its embedding or its scores. It runs on the host."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F


def _weighted_mean(states: Tensor, first: int) -> Tensor:
    """Each token weighs as much as its position, counted from 1."""
    weights = torch.arange(first + 1, first + len(states) + 1, dtype=states.dtype)
    return weights @ states / weights.sum()


# From the states [tokens, features] that are pooled, and the position of the first. The names are those of
# sentence-transformers.
POOLING_MODES: dict[str, Callable[[Tensor, int], Tensor]] = {
    "cls": lambda states, first: states[0],
    "lasttoken": lambda states, first: states[-1],
    "max": lambda states, first: states.amax(0),
    "mean": lambda states, first: states.mean(0),
    "mean_sqrt_len_tokens": lambda states, first: states.sum(0) / len(states) ** 0.5,
    "weightedmean": _weighted_mean,
}
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "Identity": lambda values: values,
    "Sigmoid": torch.sigmoid,
    "Tanh": torch.tanh,
    "ReLU": F.relu,
    "GELU": F.gelu,
    "SiLU": F.silu,
    "Softmax": lambda values: values.softmax(-1),
}


class Projection(NamedTuple):
    """A float32 linear layer behind the pooling, with its activation."""

    weight: Tensor
    bias: Tensor | None
    activation: str
    path: str = ""  # of its module in the model's checkpoint. Empty if it has a file of its own


@dataclass(frozen=True)
class Pooler:
    """Pooling, then any projections, then perhaps a scaling to unit length. All of it is in float32."""

    modes: Sequence[str]
    projections: Sequence[Projection] = ()
    normalizes: bool = False
    pad_token_id: int | None = None  # a decoder's classifier reads the last token that is not this one
    truncate_dim: int | None = None  # the checkpoint's own cut, which sentence-transformers makes after normalizing

    def __call__(self, states: Tensor, token_ids: Sequence[int], first: int, dimensions: int | None) -> Tensor:
        """Pools `states` [tokens, features] from position `first` on, and keeps the leading `dimensions`."""
        stop = len(token_ids)
        while stop > first + 1 and token_ids[stop - 1] == self.pad_token_id:
            stop -= 1
        pooled = states[first:stop].float()
        vector = torch.cat([POOLING_MODES[mode](pooled, first) for mode in self.modes])
        for layer in self.projections:
            vector = ACTIVATIONS[layer.activation](F.linear(vector, layer.weight, layer.bias))
        vector = vector[:dimensions]
        if self.normalizes:
            vector = F.normalize(vector, dim=0)
        return vector[: self.truncate_dim]
