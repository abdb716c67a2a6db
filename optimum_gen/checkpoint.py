"""A model's stored weights, read a slice at a time."""

import json
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from optimum_gen.errors import InputError, first_line

# In order of preference. Each may instead be sharded, with an index file.
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
INDEX_SUFFIX = ".index.json"


class Checkpoint:
    """Tensors by name. Those from files are memory-mapped, so only the parts that are used get read."""

    def __init__(self, tensors: Mapping[str, Any], origin: str) -> None:
        self._tensors, self.origin = tensors, origin

    @classmethod
    def from_folder(cls, folder: Path) -> "Checkpoint":
        tensors: dict[str, Any] = {}
        for path in _weight_files(folder):
            tensors |= _open(path)
        return cls(tensors, str(folder))

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def names(self) -> list[str]:
        return list(self._tensors)

    def tensor(self, name: str) -> Tensor:
        """A view of the stored tensor. It may share memory with the file, or with the model it came from."""
        stored = self._tensors[name]
        return stored.detach() if isinstance(stored, Tensor) else stored.get_tensor(name)


def shard_names(index: Path) -> list[str]:
    try:
        return sorted(set(json.loads(index.read_text(encoding="utf-8"))["weight_map"].values()))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{index} is damaged ({first_line(error)}). Download the model again.") from error


def _weight_files(folder: Path) -> list[Path]:
    for name in WEIGHT_FILES:
        if (folder / name).is_file():
            return [folder / name]
        if (index := folder / (name + INDEX_SUFFIX)).is_file():
            shards = shard_names(index)
            if missing := [shard for shard in shards if not (folder / shard).is_file()]:
                raise InputError(f"{folder} lacks {', '.join(missing)}. Its download is incomplete: run it again.")
            return [folder / shard for shard in shards]
    raise InputError(f"{folder} holds no weights: neither {' nor '.join(WEIGHT_FILES)}, whole or sharded.")


def _open(path: Path) -> dict[str, Any]:
    try:
        if path.suffix == ".safetensors":
            file = safe_open(path, "pt")
            return dict.fromkeys(file.keys(), file)
        with path.open("rb") as stream:
            is_zip = stream.read(2) == b"PK"  # torch's older format cannot be mapped
        return dict(torch.load(path, map_location="cpu", weights_only=True, mmap=is_zip))
    except pickle.UnpicklingError as error:
        raise InputError(f"{path} is damaged, or holds more than tensors and is unsafe to load.") from error
    except (SafetensorError, OSError, RuntimeError, EOFError, ValueError, TypeError) as error:
        raise InputError(
            f"{path} cannot be read ({first_line(error)}). If its download was cut short, delete it and download again."
        ) from error
