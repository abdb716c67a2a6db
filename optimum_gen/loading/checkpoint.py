"""A model's stored weights, read a slice at a time."""

import json
import mmap
import pickle
import zipfile
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from optimum_gen.errors import InputError, first_line

MAPPINGS = 32  # of a file that is let go of. Each reads its whole header again
LFS_POINTER = b"version https://git-lfs"


class Checkpoint:
    """Tensors by name. Those from files are memory-mapped, so only the parts that are used get read."""

    def __init__(
        self,
        tensors: Mapping[str, Tensor | Callable[[], Tensor]],
        origin: str,
        files: Iterable["_MappedFile"] = (),
        paths: Iterable[Path] = (),
    ) -> None:
        self._tensors, self.origin, self.files = dict(tensors), origin, list(files)
        self.paths = list(paths)  # of all its files, mapped or not
        self.is_borrowed = False  # the tensors are those of a loaded model, whose owner may go on to change them
        self._changes: dict[str, Callable[..., Tensor]] = {}

    @classmethod
    def from_files(cls, files: Iterable[Path], origin: Path) -> "Checkpoint":
        tensors: dict[str, Tensor | Callable[[], Tensor]] = {}
        mapped, paths = [], list(files)
        for opened in map(_open, paths):
            if isinstance(opened, _MappedFile):
                tensors |= {name: partial(opened.tensor, name) for name in opened.names}
                mapped.append(opened)
            else:
                tensors |= opened
        return cls(tensors, str(origin), mapped, paths)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def names(self) -> list[str]:
        return list(self._tensors)

    def find(self, names: list[str], base_model_prefix: str) -> str | None:
        # A checkpoint of the model without its head has no prefix.
        candidates = names + [name.removeprefix(f"{base_model_prefix}.") for name in names]
        return next((name for name in candidates if name in self), None)

    def stored(self, name: str) -> Tensor:
        """A view that costs nothing. It may share memory with the file, or with the model it came from."""
        stored = self._tensors[name]
        return stored.detach() if isinstance(stored, Tensor) else stored()

    def tensor(self, name: str) -> Tensor:
        """The weight to use: the stored one, with any change to it computed now."""
        return self._changes[name](self.stored(name)) if name in self._changes else self.stored(name)

    def part(self, name: str, part: tuple[int | slice, ...]) -> Tensor:
        """`tensor(name)[part]`. Of a stack of experts, only the one that is asked for is changed."""
        if name in self._changes and part and isinstance(part[0], int):
            return self._changes[name](self.stored(name), part[0])[part[1:]]
        return self.tensor(name)[part]

    def change(self, name: str, stored_name: str, change: Callable[..., Tensor]) -> None:
        """`change` takes the stored tensor and, for one matrix of a stack, its index."""
        self._tensors[name], self._changes[name] = self._tensors[stored_name], change

    def let_go(self) -> None:
        """For a reader that copies what it reads: the files' pages leave this process once no view is left."""
        for file in self.files:
            file.let_go()


class _MappedFile:
    def __init__(self, path: Path) -> None:
        self._path, self._file = path, safe_open(path, "pt")
        self.names: list[str] = self._file.keys()
        self._enough, self._seen, self._seen_bytes = path.stat().st_size // MAPPINGS, set[str](), 0

    def tensor(self, name: str) -> Tensor:
        tensor = self._file.get_tensor(name)
        if name not in self._seen:
            self._seen.add(name)
            self._seen_bytes += tensor.nbytes
        return tensor

    def let_go(self) -> None:
        if self._seen_bytes > self._enough:
            self._file, self._seen, self._seen_bytes = safe_open(self._path, "pt"), set(), 0


def some(names: list[str], most: int = 3) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def shard_names(index: Path) -> list[str]:
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not shards or not all(map(is_inside_folder, shards.values())):
        raise InputError(f"{index} is damaged: its weight_map must name files of the model. Download the model again.")
    return sorted(set(shards.values()))


def read_json(path: Path) -> dict[str, Any]:
    try:
        fields = json.loads(path.read_text(encoding="utf-8"))
    except (ValueError, OSError) as error:
        raise InputError(f"{path} cannot be read ({first_line(error)}). Mend it, or download it again.") from error
    if not isinstance(fields, dict):
        raise InputError(f"{path} is damaged: it must hold a JSON object. Mend it, or download it again.")
    return fields


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as stream:
        if stream.read(len(LFS_POINTER)) == LFS_POINTER:
            raise InputError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder.")


def is_inside_folder(name: object) -> bool:
    return isinstance(name, str) and not Path(name).is_absolute() and ".." not in Path(name).parts


def _open(path: Path) -> _MappedFile | dict[str, Tensor]:
    try:
        refuse_lfs_pointer(path)
        return _MappedFile(path) if path.suffix == ".safetensors" else _unpickle(path)
    except InputError:
        raise
    except pickle.UnpicklingError as error:
        raise InputError(f"{path} is damaged, or holds more than tensors and is unsafe to load.") from error
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise InputError(
            f"{path} cannot be read ({first_line(error)}). If its download was cut short, delete it and download again."
        ) from error


def _unpickle(path: Path) -> dict[str, Tensor]:
    # torch's older format, which is no zip file, cannot be mapped.
    # The mapping is private whatever the program has chosen for its own, or an update would be written to the file.
    with torch.serialization.set_default_mmap_options(mmap.MAP_PRIVATE):
        stored = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    if not isinstance(stored, dict):
        raise InputError(f"{path} holds a {type(stored).__name__}, not tensors by name.")
    if strays := [name for name, value in stored.items() if not isinstance(name, str) or not isinstance(value, Tensor)]:
        raise InputError(f"{path} holds more than tensors by name, such as {strays[0]!r}. Save only the state dict.")
    return stored
