"""Checkpoints of zeros at a real model's sizes. The files are sparse, so they take neither time nor disk space."""

import json
import math
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks._real_sizes import FP8, MXFP4, Layers, Model

ITEM_SIZES = {"BF16": 2, "F32": 4, "F8_E4M3": 1, "U8": 1}
FILE_BYTES = 2**31  # the system may refuse to map a file that is larger than its memory
FP8_BLOCK, MXFP4_BLOCK = 128, 32


class Stored(NamedTuple):
    """One tensor of a checkpoint. `weights` is how many of the model's weights it holds, so 0 for scales."""

    dtype: str
    shape: tuple[int, ...]
    weights: int = 0

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEM_SIZES[self.dtype]


def stored_tensors(model: Model, layers: Layers) -> dict[str, Stored]:
    """By name, from transformers' own module tree."""
    with torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(AutoConfig.for_model(**model.config_fields(layers)))
    tensors: dict[str, Stored] = {}
    for name, tensor in skeleton.state_dict().items():
        if name != "lm_head.weight" or not skeleton.config.tie_word_embeddings:
            tensors |= _as_stored(model, name, tuple(tensor.shape))
    return tensors


def _as_stored(model: Model, name: str, shape: tuple[int, ...]) -> dict[str, Stored]:
    count = math.prod(shape)
    if model.quantization == FP8 and "_proj" in name and len(shape) > 1:
        grid = (*shape[:-2], *(math.ceil(length / FP8_BLOCK) for length in shape[-2:]))
        return {name: Stored("F8_E4M3", shape, count), f"{name}_scale_inv": Stored("F32", grid)}
    if model.quantization == MXFP4 and ".experts." in name and len(shape) == 3:
        experts, inputs, outputs = shape
        grid = (experts, outputs, inputs // MXFP4_BLOCK)
        return {f"{name}_blocks": Stored("U8", (*grid, MXFP4_BLOCK // 2), count), f"{name}_scales": Stored("U8", grid)}
    return {name: Stored("BF16", shape, count)}


def write_checkpoint(folder: Path, model: Model, layers: Layers, tensors: dict[str, Stored]) -> None:
    config = model.config_fields(layers) | {"torch_dtype": "bfloat16"}
    if model.quantization:
        config["quantization_config"] = model.quantization
    (folder / "config.json").write_text(json.dumps(config))

    shards: list[dict[str, Stored]] = [{}]
    size = 0
    for name, tensor in tensors.items():
        if size > FILE_BYTES:
            shards.append({})
            size = 0
        shards[-1][name] = tensor
        size += tensor.nbytes
    files: dict[str, str] = {}
    for number, shard in enumerate(shards):
        path = folder / f"model-{number}.safetensors"
        _write_zeros(path, shard)
        files |= dict.fromkeys(shard, path.name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def _write_zeros(path: Path, tensors: dict[str, Stored]) -> None:
    """The safetensors library would write every byte, so only the header is written here."""
    entries, end = {}, 0
    for name, tensor in sorted(tensors.items(), key=lambda item: -ITEM_SIZES[item[1].dtype]):  # which aligns them
        entries[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": [end, end + tensor.nbytes]}
        end += tensor.nbytes
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + end)
