"""Saves a model that Neural Compressor has quantized: an FP8 checkpoint, beside its config and its measurements."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from optimum_gen.errors import InputError
from optimum_gen.files.folders import require_new_folder
from optimum_gen.fp8 import measurements as formats
from optimum_gen.fp8.config import SAVED_CONFIG, QuantConfig
from optimum_gen.loading.checkpoint import Checkpoint
from optimum_gen.loading.formats import stored_format
from optimum_gen.loading.matching import tied_paths
from optimum_gen.loading.saving import write_checkpoint
from optimum_gen.loading.source import Source
from optimum_gen.loading.waiting import Waiting
from optimum_gen.model.family import Module
from optimum_gen.parallel.plan import INPUT_AXIS, OUTPUT_AXIS

FLAG = "--save_quantized_model_with_inc"


def check_savable(config: QuantConfig, source: Source, ranks: int, folder: str) -> None:
    if ranks > 1:
        raise InputError(f"{FLAG} needs one card, since each rank has its own scales. Any number can load the result.")
    if config.settings.get("fp8_config") == "E5M2":
        raise InputError(f"{FLAG} saves E4M3 weights, and {config.origin} asks for E5M2.")
    if stored_format(source.config) is not None:
        raise InputError(f"This checkpoint is quantized already. Leave out {FLAG}.")
    require_new_folder(Path(folder))


def save_model(
    model: Module,
    source: Source,
    checkpoint: Checkpoint,
    linears: Mapping[str, Waiting],
    settings: dict[str, Any],
    measurements: formats.Measurements | None,
    folder: Path,
) -> None:
    in_fp8 = [path for path in linears if model.get_submodule(path).weight.dtype == torch.float8_e4m3fn]
    described = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    changes: dict[str, Any] = {
        "quantization_config": described | {"modules_to_not_convert": sorted(linears.keys() - set(in_fp8))}
    }
    if set(tied_paths(model)) & set(in_fp8):
        changes["tie_word_embeddings"] = False
    own = {key: value for key, value in settings.items() if key != "observer"} | {"dump_stats_path": "measure"}
    texts = {SAVED_CONFIG: json.dumps(own, indent=2)}
    if measurements is not None:
        texts["measure_hooks_maxabs.json"] = formats.to_json(measurements, None).decode()
    write_checkpoint(source, _tensors(model, checkpoint, linears, set(in_fp8)), changes, folder, texts)


def _tensors(
    model: Module, checkpoint: Checkpoint, linears: Mapping[str, Waiting], in_fp8: set[str]
) -> Iterator[tuple[str, Tensor]]:
    """The checkpoint's, but for those that an FP8 layer came from. What shared one of those is written on its own."""
    replaced, tie = {linears[path].place.name for path in in_fp8}, tied_paths(model)
    yield from ((name, checkpoint.tensor(name)) for name in checkpoint.names() if name not in replaced)
    if tie and tie[1] in in_fp8:
        yield f"{tie[0]}.weight", checkpoint.tensor(linears[tie[1]].place.name)
    for path, (_, _, place, (rows, columns)) in linears.items():
        if place.name not in replaced:
            continue
        module: Any = model.get_submodule(path)
        name, weight = f"{path}.weight" if place.shape or path in tie else place.name, module.weight.cpu()
        if path in in_fp8:
            weight = weight.T
            scale = torch.as_tensor(module.dequant_weights.scale if module.use_qdq else module.scale_weight)
            yield f"{name}_scale", _as_stored(scale.cpu().float().view(-1, 1).expand(len(weight), 1), rows, OUTPUT_AXIS)
        yield name, _as_stored(_as_stored(weight, rows, OUTPUT_AXIS), columns, INPUT_AXIS)


def _as_stored(matrix: Tensor, runs: list[range], axis: int) -> Tensor:
    """`matrix` holds these runs one after the other. Each goes back to where the checkpoint had it."""
    stored = torch.empty(matrix.shape, dtype=matrix.dtype)
    for run, piece in zip(runs, matrix.split([len(run) for run in runs], axis), strict=True):
        stored.narrow(axis, run.start, len(run)).copy_(piece)
    return stored
