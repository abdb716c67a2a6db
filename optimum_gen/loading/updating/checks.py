"""What an update refuses in the pairs that it is given, each judged by itself."""

import difflib
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from optimum_gen.errors import InputError
from optimum_gen.loading.updating.catalog import Target

CHECKED_AT_ONCE = 1 << 26  # values, so that checking a stack of experts takes little memory
# What trainers wrap a model in, by the part that each adds to a name.
WRAPPER_PARTS = {
    "module": "Give the names of model.module.",
    "_orig_mod": "Give the names of the model that was passed to torch.compile.",
    "_fsdp_wrapped_module": "Give the model's full state_dict.",
    "_checkpoint_wrapped_module": "Give the model's state_dict.",
    "base_model": "Merge the adapter with peft, and give the merged model's weights.",
}


def pairs_of(named_tensors: Any) -> Iterator[Any]:
    if isinstance(named_tensors, Mapping):
        return iter(named_tensors.items())
    if isinstance(named_tensors, nn.Module | Tensor | str | bytes) or not isinstance(named_tensors, Iterable):
        raise InputError(
            "update_weights takes a mapping or pairs of names and tensors, such as model.state_dict(); "
            f"got a {type(named_tensors).__name__}."
        )
    return iter(named_tensors)


def unpacked(pair: Any) -> tuple[str, Tensor]:
    """A name, and its tensor without a gradient."""
    if not isinstance(pair, tuple | list) or len(pair) != 2 or not isinstance(pair[0], str):
        raise InputError(
            "update_weights takes pairs of a name and a tensor, such as model.named_parameters(); "
            f"one item is a {type(pair).__name__} that is no such pair."
        )
    name, tensor = pair
    if not isinstance(tensor, Tensor):
        raise InputError(f"{name!r:.200} must be a torch tensor; got a {type(tensor).__name__}.")
    if hasattr(tensor, "full_tensor"):
        raise InputError(f"{name!r:.200} is a distributed tensor. Give its full_tensor(), on every rank.")
    if tensor.is_meta:
        raise InputError(f"{name!r:.200} holds no data: it is on the meta device.")
    if tensor.layout != torch.strided or tensor.is_nested or hasattr(tensor, "__tensor_flatten__"):
        raise InputError(f"{name!r:.200} must be a plain tensor, not a sparse, nested or quantized one.")
    return name, tensor.detach()


def unknown_name(name: str, known: Collection[str]) -> InputError:
    message = f"This model has no weight named {name!r:.200}."
    if advice := next((WRAPPER_PARTS[part] for part in name.split(".") if part in WRAPPER_PARTS), None):
        return InputError(f"{message} That is a wrapper's name for it. {advice}")
    nearest = difflib.get_close_matches(name[:200], known, n=1)
    return InputError(f"{message} The nearest is {nearest[0]!r}." if nearest else message)


def check_tensor(name: str, tensor: Tensor, target: Target) -> None:
    """The whole tensor is checked on every rank, whichever part of it the rank holds."""
    if not tensor.is_floating_point() or tensor.element_size() < 2:
        raise InputError(
            f"{name} is {tensor.dtype}, and so quantized: its codes would be taken for the weights. "
            "Give floats of 16 bits or more."
        )
    if tensor.shape != target.shape:
        raise InputError(
            f"{name} has shape {list(tensor.shape)}, and the model needs {list(target.shape)}. "
            "Give whole tensors, laid out as in transformers, on every rank."
        )
    if target.may_be_infinite or _is_finite(tensor, target.dtype):
        return
    if _is_finite(tensor, tensor.dtype):
        raise InputError(f"{name} holds values beyond the range of {target.dtype}, in which this model runs.")
    raise InputError(f"{name} holds NaN or infinity.")


def _is_finite(tensor: Tensor, dtype: torch.dtype) -> bool:
    """Whether it is once it has been rounded to `dtype`."""
    parts = tensor.chunk(-(-tensor.numel() // CHECKED_AT_ONCE)) if tensor.numel() > CHECKED_AT_ONCE else [tensor]
    return all(part.to(dtype).isfinite().all() for part in parts)
