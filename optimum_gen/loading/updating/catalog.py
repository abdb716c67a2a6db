"""How the names that transformers gives to tensors lead to the weights of a running model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from optimum_gen.parallel.plan import OUTPUT_AXIS

Pieces = tuple[list[Tensor], int]  # views of a tensor, and the axis to join them on


def whole(tensor: Tensor) -> Pieces:
    return [tensor], OUTPUT_AXIS


@dataclass(frozen=True)
class Target:
    """A weight of the running model, and how a tensor of one name fills it."""

    module: Any
    path: str  # from `module` to the weight, as it was loaded
    shape: tuple[int, ...]  # that the tensor must have
    dtype: torch.dtype  # that its values are rounded to
    own_pieces: Callable[[Tensor], Pieces] = whole  # what this rank holds of the tensor, which may be nothing
    is_tied: bool = False  # the weight has several names, and may be given under each
    joined_from: tuple[str, ...] = ()  # if the weight is several tensors one below another, the names of them all
    position: int = 0  # this tensor's place among those
    may_be_infinite: bool = False  # as a mask is

    @property
    def weight(self) -> tuple[int, str]:
        """Equal for all targets of one weight."""
        return id(self.module), self.path


@dataclass(frozen=True)
class Catalog:
    """The weights of one part of a model, such as its decoder or its vision encoder."""

    targets: Mapping[str, list[Target]]  # by a tensor's name
    claims: Callable[[str], bool] = lambda name: True  # whether a name is of this part, rightly spelt or not
    is_spare: Callable[[str, Tensor], bool] = lambda name, tensor: False  # whether loading passes over such a tensor
    respell: Callable[[str], str] = str  # from a name as it is given to the one in `targets`
