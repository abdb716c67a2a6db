"""Gives a loaded weight new values where it lies, so that every graph which reads it stays valid.

A module that keeps a weight in another form than it was loaded in has a method `weight_writer(name)`. That returns
the writer of the weight which had this name below the module, or None for a weight that is still in its usual place.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

Writer = Callable[[Tensor], None]  # takes this rank's part of a weight, in the dtype that it was loaded in


def find_writer(module: Any, name: str) -> Writer | None:
    """The writer of the weight that was loaded as `name`, a path from `module`. None if it is not to be found."""
    if hasattr(module, "weight_writer") and (writer := module.weight_writer(name)) is not None:
        return writer
    first, _, rest = name.partition(".")
    child = getattr(module, first, None)
    if rest:
        return find_writer(child, rest)
    return partial(overwrite, child) if isinstance(child, Tensor) else None


def overwrite(target: Tensor, values: Tensor) -> None:
    """Copy `values` into `target`. Gaudi writes in place only on a base tensor, so a stack is written directly."""
    if (place := getattr(target, "place_in_stack", None)) is not None:
        stack, axis, indices = place
        overwrite_part(stack, axis, indices, values)
    else:
        target.copy_(_ready_for(target, values))


def overwrite_part(target: Tensor, axis: int, indices: range, values: Tensor) -> None:
    """Copy `values` to these indices of `target`. They travel as a tensor, so Gaudi compiles once for all layers."""
    index = torch.arange(indices.start, indices.stop, indices.step).to(target.device)
    target.index_copy_(axis, index, _ready_for(target, values))


def _ready_for(target: Tensor, values: Tensor) -> Tensor:
    return values.to(target.dtype).contiguous().to(target.device)
