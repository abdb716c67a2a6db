"""`quant_method` compressed-tensors: FP8, int8, or integers packed along the inputs, chosen layer by layer."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from optimum_gen.errors import InputError
from optimum_gen.loading.formats import packing
from optimum_gen.loading.formats.base import (
    FLOATS,
    Fields,
    Layer,
    LayerTensors,
    Role,
    Scheme,
    StoredFormat,
    StoredWeight,
    windows,
)

PACKED = "pack-quantized"
TYPES = {PACKED: ["int"], "int-quantized": ["int"], "float-quantized": ["float"], "naive-quantized": ["int", "float"]}
ACTIVATIONS = [f"{side}_{part}" for side in ("input", "output") for part in ("scale", "zero_point")]


class _Group(NamedTuple):
    targets: list[str]
    scheme: Scheme
    bits: int  # as stored
    dtype: torch.dtype
    is_per_tensor: bool
    rounds_inputs: bool  # to FP8


class CompressedTensors(StoredFormat):
    name = "compressed-tensors"

    def __init__(self, fields: Fields, scale_size: int) -> None:
        fields.refuse("transform_config")
        Fields(fields.get("sparsity_config", default={}), "sparsity_config").choice("format", ("dense",), "dense")
        self._left_out = fields.names("ignore")
        listed = Fields(fields.get("config_groups", default={}), "config_groups").values
        groups = [Fields(group, f"config_groups.{name}") for name, group in listed.items()]
        self._groups = [_read_group(each, fields.get("format"), scale_size) for each in groups if each.get("weights")]
        if not self._groups and not fields.get("kv_cache_scheme"):
            raise InputError("config_groups in quantization_config quantize no weights. Use the original checkpoint.")
        entries = [*self._left_out, *(target for group in self._groups for target in group.targets)]
        self._patterns = {entry: fields.pattern(entry[3:]) for entry in entries if entry.startswith("re:")}

    @property
    def schemes(self) -> list[Scheme]:
        return [group.scheme for group in self._groups]

    def scheme(self, layer: Layer) -> Scheme | None:
        group = self._group(layer)
        return group and group.scheme

    def rounds_inputs(self, layer: Layer) -> bool:
        group = self._group(layer)
        return group is not None and group.rounds_inputs

    def holds(self, tensors: LayerTensors) -> bool:
        return "weight_packed" in tensors or tensors.dtype("weight") not in (None, *FLOATS)

    def open(self, tensors: LayerTensors) -> StoredWeight:
        group, (outputs, inputs) = self._group(tensors.layer), tensors.shape
        if group is None:
            raise tensors.fault(tensors.first("weight_packed", "weight"), "is quantized, but its config leaves it out")
        if group.dtype == torch.int32:
            packed = tensors.take("weight_packed", packing.WORDS, (outputs, packing.words(inputs, group.bits)))
            codes = packing.codes_along_inputs(packed, group.bits)
        else:
            codes = windows(tensors.take("weight", (group.dtype,), tensors.shape), 8)
        if "weight_shape" in tensors:
            stated = tensors.take("weight_shape", (torch.int64, torch.int32), (2,)).tolist()
            if stated != [outputs, inputs]:
                raise tensors.fault("weight_shape", f"says {stated}, but its config calls for {[outputs, inputs]}")
        tensors.pass_over(*ACTIVATIONS)
        return StoredWeight(
            shape=tensors.shape,
            bits=group.scheme.bits,
            codes=codes,
            scales=packing.take_grid(tensors, "weight_scale", group.scheme, single=group.is_per_tensor),
            group=group.scheme.group or inputs,
            rows=group.scheme.rows,
            zeros=_zeros(tensors, group),
            groups=packing.take_groups(tensors, "weight_g_idx", group.scheme),
        )

    def _group(self, layer: Layer) -> _Group | None:
        """A layer's own name counts before a pattern, and that before its class."""
        if self._closeness(layer, self._left_out):
            return None
        best = max(self._groups, key=lambda group: self._closeness(layer, group.targets), default=None)
        return best if best and self._closeness(layer, best.targets) else None

    def _closeness(self, layer: Layer, entries: Iterable[str]) -> int:
        entries, names = set(entries), layer.spellings
        if entries.intersection(names):
            return 3
        if any(self._patterns[entry].match(name) for entry in entries & self._patterns.keys() for name in names):
            return 2
        return int(("Embedding" if layer.role is Role.EMBEDDING else "Linear") in entries)


def _read_group(group: Fields, usual_format: object, scale_size: int) -> _Group:
    layout = group.choice("format", TYPES, usual_format)
    weights = Fields(group.get("weights"), f"{group.where}.weights")
    is_float = weights.choice("type", TYPES[layout], "int") == "float"
    bits = weights.choice("num_bits", (8,) if is_float else (2, 4, 8), 8)
    weights.choice("dynamic", (False,), False)
    usual = "tensor" if weights.get("group_size") is None else "group"
    strategy = weights.choice("strategy", ("tensor", "channel", "group", "block"), usual)
    rows, size = weights.block("block_structure") if strategy == "block" else (1, None)
    order = weights.choice("actorder", (None, False, True, "weight", "static", "group", "dynamic"))
    scheme = Scheme(
        bits=max(bits, 4) if layout == PACKED else 8,
        group=weights.group("group_size") if strategy == "group" else size,
        rows=rows,
        scale_size=scale_size,
        has_zeros=not weights.choice("symmetric", (True,) if is_float else (True, False), True),
        is_reordered=strategy == "group" and order in (True, "group", "dynamic"),
    )
    dtype = torch.int32 if layout == PACKED else torch.float8_e4m3fn if is_float else torch.int8
    rounds_inputs = is_float and bool(group.get("input_activations"))
    return _Group(group.names("targets"), scheme, bits, dtype, strategy == "tensor", rounds_inputs)


def _zeros(tensors: LayerTensors, group: _Group) -> Tensor | int:
    field, offset = "weight_zero_point", packing.middle(group.bits) if group.dtype == torch.int32 else 0
    if not group.scheme.has_zeros:
        if field in tensors and tensors.take(field, (torch.int8, torch.float8_e4m3fn, *FLOATS)).float().any():
            raise tensors.fault(field, "is not zero, but its config says symmetric")
        return offset
    if tensors.dtype(field) != torch.int32:
        return packing.take_grid(tensors, field, group.scheme, (torch.int8,), single=group.is_per_tensor) + offset
    rows, groups = packing.grid(tensors, group.scheme)
    packed = tensors.take(field, packing.WORDS, (packing.words(rows, group.bits), groups))
    return packing.held(packing.unpack(packed.T, group.bits), group.bits).T[:rows]
