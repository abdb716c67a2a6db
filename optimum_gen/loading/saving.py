"""Writes a checkpoint as safetensors, a shard at a time, with its source's tokenizer and settings."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from optimum_gen.errors import InputError, first_line
from optimum_gen.files.folders import copy_permissions, new_folder
from optimum_gen.loading.source import Source

SHARD_BYTES = 4 * 10**9  # and no more than one shard is in memory
Named = Iterable[tuple[str, Tensor]]


class ShardWriter:
    """Collects tensors, and writes a file into `draft` whenever it has a shard of them."""

    def __init__(self, draft: Path, destination: Path) -> None:
        self._draft, self._destination = draft, destination
        self._shard: dict[str, Tensor] = {}
        self._shard_bytes = 0
        self.files: list[str] = []
        self.weight_map: dict[str, str] = {}
        self.total_bytes = 0

    def add(self, name: str, tensor: Tensor) -> None:
        if self._shard and self._shard_bytes + tensor.nbytes > SHARD_BYTES:
            self.flush()
        # A copy, since safetensors refuses tensors that share memory.
        self._shard[name] = tensor.clone(memory_format=torch.contiguous_format)
        self._shard_bytes += tensor.nbytes

    def flush(self) -> None:
        file = f"model-{len(self.files) + 1:05}.safetensors"
        try:
            save_file(self._shard, self._draft / file, {"format": "pt"})
        except SafetensorError as error:
            raise InputError(f"Cannot write {self._destination}: {first_line(error)}") from error
        self.files.append(file)
        self.weight_map |= dict.fromkeys(self._shard, file)
        self.total_bytes += self._shard_bytes
        self._shard, self._shard_bytes = {}, 0


@contextmanager
def new_checkpoint(
    source: Source, changes: Mapping[str, Any], folder: Path, texts: Mapping[str, str] | None = None
) -> Iterator[ShardWriter]:
    """A new folder with the tensors that the writer is given, and the source's tokenizer and settings.

    `changes` go into config.json, and `texts` are further files by name.
    """
    with new_folder(folder, last="config.json") as draft:
        writer = ShardWriter(draft, folder)
        yield writer
        writer.flush()
        index = {"metadata": {"total_size": writer.total_bytes}, "weight_map": writer.weight_map}
        (draft / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
        (draft / "config.json").write_text(json.dumps(source.config_fields() | dict(changes), indent=2))
        for file in writer.files:  # safetensors opens its files to their owner alone, whatever the umask
            copy_permissions(draft / "config.json", draft / file)
        source.generation_config.to_json_file(draft / "generation_config.json")
        if source.tokenizer is not None:
            source.tokenizer.save_pretrained(draft)
        for name, text in (texts or {}).items():
            (draft / name).write_text(text, encoding="utf-8")


def write_checkpoint(
    source: Source, tensors: Named, changes: Mapping[str, Any], folder: Path, texts: Mapping[str, str] | None = None
) -> None:
    with new_checkpoint(source, changes, folder, texts) as writer:
        for name, tensor in tensors:
            writer.add(name, tensor)
