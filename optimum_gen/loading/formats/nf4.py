"""`quant_method` bitsandbytes: 4-bit codes into a table, in blocks that run through the flattened matrix."""

import json
import math

import torch
from torch import Tensor
from torch.nn import functional as F

from optimum_gen.devices.quantized import QuantizedWeight, pack_nibbles
from optimum_gen.loading.formats.base import (
    FLOATS,
    Fields,
    Layer,
    LayerTensors,
    Role,
    Rounding,
    Scheme,
    StoredFormat,
    StoredWeight,
    windows,
)
from optimum_gen.loading.formats.packing import as_bytes, count

BLOCK = 64
SCHEME = Scheme(4, BLOCK, has_table=True)
# Quantiles of the normal distribution, as the format defines them.
VALUES = torch.tensor([
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
    -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
    0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
])  # fmt: skip


class Nf4(StoredFormat):
    name = "bitsandbytes"

    def __init__(self, fields: Fields) -> None:
        fields.refuse("load_in_8bit")
        fields.choice("load_in_4bit", (True,), also=["_load_in_4bit"])
        self._state = f"weight.quant_state.bitsandbytes__{fields.choice('bnb_4bit_quant_type', ('nf4', 'fp4'), 'fp4')}"
        self._left_out = fields.names("llm_int8_skip_modules") or ["lm_head", "embed_out"]

    @property
    def schemes(self) -> list[Scheme]:
        return [SCHEME]

    def scheme(self, layer: Layer) -> Scheme | None:
        if layer.role is Role.EMBEDDING or layer.is_among(self._left_out):
            return None
        return SCHEME._replace(group=math.gcd(BLOCK, layer.shape[1]))

    def holds(self, tensors: LayerTensors) -> bool:
        return "weight.absmax" in tensors or tensors.dtype("weight") == torch.uint8

    def open(self, tensors: LayerTensors) -> StoredWeight:
        (outputs, inputs), state = tensors.shape, self._read_state(tensors)
        size, block = outputs * inputs, state.group("blocksize") or BLOCK
        storage = tensors.dtype("weight") if tensors.dtype("weight") in FLOATS else None  # bytes, under another name
        stored = tensors.take("weight", (storage or torch.uint8,), (size // 2 // (storage or torch.uint8).itemsize, 1))
        window = windows(as_bytes(stored).view(outputs, -1), 4)

        def codes(rows: slice, columns: slice) -> Tensor:
            high_first = window(rows, columns)
            return (high_first >> 4) | (high_first << 4)

        group = math.gcd(block, inputs)  # a block may reach into the next row
        scales = _scales(tensors, state, count(size, block)).repeat_interleave(block // group)[: size // group]
        table = tensors.take("weight.quant_map", (torch.float32,), (16,))
        return StoredWeight(
            shape=tensors.shape, bits=4, codes=codes, scales=scales.view(outputs, -1), group=group, table=table
        )

    def _read_state(self, tensors: LayerTensors) -> Fields:
        try:
            values = json.loads(bytes(tensors.take(self._state, (torch.uint8,)).flatten().tolist()))
        except (json.JSONDecodeError, UnicodeDecodeError) as error:
            raise tensors.fault(self._state, "is damaged: it must hold JSON") from error
        state = Fields(values, tensors.name(self._state))
        if (shape := state.get("shape")) != list(tensors.shape):
            raise tensors.fault(self._state, f"says shape {shape}, but its config calls for {list(tensors.shape)}")
        return state


class RoundedNf4(Rounding):
    """What bitsandbytes makes of a plain checkpoint, without double quantization."""

    name = "nf4"

    @property
    def schemes(self) -> list[Scheme]:
        return [SCHEME]

    def scheme(self, layer: Layer) -> Scheme | None:
        return SCHEME if layer.role in (Role.PROJECTION, Role.EXPERT) and layer.shape[1] % 2 == 0 else None

    def round(self, layer: Layer, rows: Tensor) -> QuantizedWeight:
        inputs = rows.shape[1]
        blocks = F.pad(rows.float(), (0, -inputs % BLOCK)).unflatten(1, (-1, BLOCK))
        scales = blocks.abs().amax(-1)
        scaled = blocks * scales.clamp(min=torch.finfo(torch.float32).tiny).reciprocal()[..., None]
        codes = torch.bucketize(scaled, (VALUES[:-1] + VALUES[1:]) / 2, out_int32=True).flatten(1)[:, :inputs]
        return QuantizedWeight(codes=pack_nibbles(codes), scales=scales, group=BLOCK, table=VALUES.clone())


def _scales(tensors: LayerTensors, state: Fields, blocks: int) -> Tensor:
    if state.get("nested_blocksize") is None:
        return tensors.take("weight.absmax", (torch.float32,), (blocks,))
    run, offset = state.group("nested_blocksize") or blocks, state.get("nested_offset")
    if not isinstance(offset, int | float):
        raise tensors.fault("weight.absmax", "is quantized twice, but its quant_state has no nested_offset")
    codes = tensors.take("weight.absmax", (torch.uint8,), (blocks,))
    table = tensors.take("weight.nested_quant_map", (torch.float32,), (256,))
    outer = tensors.take("weight.nested_absmax", (torch.float32,), (count(blocks, run),))
    return table[codes.long()] * outer.repeat_interleave(run)[:blocks] + offset
