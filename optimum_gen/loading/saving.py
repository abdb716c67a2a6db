"""Writes checkpoints that other runners read: any tensors as safetensors, and rounded ones as compressed-tensors."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from torch.nn import functional as F

from optimum_gen.devices.kernels import Kernels
from optimum_gen.devices.quantized import QuantizedWeight, pack_nibbles
from optimum_gen.errors import InputError, first_line
from optimum_gen.files.folders import copy_permissions, new_folder
from optimum_gen.loading.build import patched_skeleton
from optimum_gen.loading.checkpoint import Checkpoint
from optimum_gen.loading.formats import COMPRESSED_TENSORS, weight_format
from optimum_gen.loading.formats.base import Scheme
from optimum_gen.loading.formats.compressed_tensors import PACKED
from optimum_gen.loading.formats.integers import RoundedIntegers
from optimum_gen.loading.matching import match_weights, planned_schemes, tied_paths
from optimum_gen.loading.rounding import round_weight
from optimum_gen.loading.source import Source
from optimum_gen.options import Options
from optimum_gen.parallel.group import Group

SHARD_BYTES = 4 * 10**9  # and no more than one shard is in memory
Named = Iterable[tuple[str, Tensor]]


def write_checkpoint(
    source: Source, tensors: Named, changes: Mapping[str, Any], folder: Path, texts: Mapping[str, str] | None = None
) -> None:
    """A new folder with these tensors, and the source's tokenizer and settings.

    `changes` go into config.json, and `texts` are further files by name.
    """
    with new_folder(folder, last="config.json") as draft:
        places: dict[str, str] = {}
        size = 0
        for number, shard in enumerate(_shards(tensors), 1):
            file = f"model-{number:05}.safetensors"
            try:
                save_file(shard, draft / file, {"format": "pt"})
            except SafetensorError as error:
                raise InputError(f"Cannot write {folder}: {first_line(error)}") from error
            places |= dict.fromkeys(shard, file)
            size += sum(tensor.nbytes for tensor in shard.values())
            shard.clear()
        index = {"metadata": {"total_size": size}, "weight_map": places}
        (draft / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
        (draft / "config.json").write_text(json.dumps(source.config_fields() | dict(changes), indent=2))
        for file in set(places.values()):  # safetensors opens its files to their owner alone, whatever the umask
            copy_permissions(draft / "config.json", draft / file)
        source.generation_config.to_json_file(draft / "generation_config.json")
        if source.tokenizer is not None:
            source.tokenizer.save_pretrained(draft)
        for name, text in (texts or {}).items():
            (draft / name).write_text(text, encoding="utf-8")


def _shards(tensors: Named) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if shard and size + tensor.nbytes > SHARD_BYTES:
            yield shard
            shard, size = {}, 0
        # A copy, since safetensors refuses tensors that share memory.
        shard[name], size = tensor.clone(memory_format=torch.contiguous_format), size + tensor.nbytes
    yield shard


def save_quantized(source: Source, kind: str, folder: Path, keep_head: bool = False) -> None:
    """The weights that `quantize=kind` would run, with any adapter merged in."""
    if source.family is None:
        raise InputError(f"Quantizing needs a built-in family, and {source.model_type!r} has none.")
    weight_format(source.config, kind)  # refuses a checkpoint that is quantized already
    checkpoint = source.open_checkpoint()
    plain = Options(use_hpu_graphs=False)
    model, transposed = patched_skeleton(
        source.config, source.family, source.architecture, Kernels(plain), Group(), plain
    )
    matches = match_weights(model, source.family, checkpoint, transposed, None)
    head = next(path for path, module in model.named_modules() if module is model.get_output_embeddings())
    schemes, tie = planned_schemes(model, source.family, RoundedIntegers(kind)), tied_paths(model)
    if keep_head:
        del schemes[head]

    used = {match.place.name for match in matches.values()}
    names = {name: name for name in checkpoint.names() if name not in used}  # from the name to write to the stored one
    rounded: dict[str, Scheme] = {}
    for name, (place, _) in matches.items():
        path = name.removesuffix(".weight")
        # A tied weight is stored under either name, and a model without its head has no prefix.
        written = name if path in tie or name == f"{model.base_model_prefix}.{place.name}" else place.name
        names[written] = place.name
        if path in schemes:
            if place.shape or name in transposed:
                raise InputError(
                    f"{place.name} is stored {'in a stack' if place.shape else 'transposed'}, which other runners "
                    f"cannot read quantized. Use --quantize {kind} where you run this model."
                )
            rounded[written.removesuffix(".weight")] = schemes[path]
    matrices = {name for name, stored in names.items() if checkpoint.stored(stored).dim() == 2}
    ignored = {name.removesuffix(".weight") for name in matrices if name.endswith(".weight")} - rounded.keys()
    if stays_tied := bool(tie) and keep_head:
        del names[f"{head}.weight"]
    changes = {"tie_word_embeddings": stays_tied, "quantization_config": _describe(rounded, head, sorted(ignored))}
    scale_type = torch.float32 if source.stored_dtype() == "float32" else torch.bfloat16
    write_checkpoint(source, _tensors(checkpoint, names, rounded, scale_type), changes, folder)


def _tensors(
    checkpoint: Checkpoint, names: dict[str, str], rounded: dict[str, Scheme], scale_type: torch.dtype
) -> Named:
    for name, stored in names.items():
        path, tensor = name.removesuffix(".weight"), checkpoint.tensor(stored)
        if path in rounded:
            fields = _packed(round_weight(tensor, f"int{rounded[path].bits}", stored), scale_type)
            yield from ((f"{name}_{field}", values) for field, values in fields.items())
        else:
            yield name, tensor


def _packed(weight: QuantizedWeight, scale_type: torch.dtype) -> dict[str, Tensor]:
    """Fields are unsigned. Codes are packed along the inputs, and zeros along the outputs."""
    codes = weight.codes if weight.bits == 4 else weight.codes.view(torch.uint8) ^ 128
    fields = {"packed": _words(codes), "scale": weight.scales.to(scale_type), "shape": torch.tensor(weight.shape)}
    if isinstance(weight.zeros, Tensor):
        fields["zero_point"] = _words(pack_nibbles(F.pad(weight.zeros.T, (0, len(codes) % 2)))).T
    return fields


def _words(rows: Tensor) -> Tensor:
    return F.pad(rows, (0, -rows.shape[1] % 4)).contiguous().view(torch.int32)


def _describe(rounded: dict[str, Scheme], head: str, ignored: list[str]) -> dict[str, Any]:
    groups = {}
    for index, (scheme, _) in enumerate(Counter(rounded.values()).most_common()):
        # A layer's own name counts before its class. Some runners do not class the output head as Linear.
        named = [path for path, own in rounded.items() if own == scheme and (index or path == head)]
        weights = {"num_bits": scheme.bits, "type": "int", "symmetric": not scheme.has_zeros}
        weights |= {"strategy": "group", "group_size": scheme.group} if scheme.group else {"strategy": "channel"}
        groups[f"group_{index}"] = {"targets": named if index else ["Linear", *named], "weights": weights}
    fields = {"quant_method": COMPRESSED_TENSORS, "format": PACKED, "quantization_status": "compressed"}
    return fields | {"config_groups": groups, "ignore": ignored}
