"""`quant_method` mxfp4, as gpt-oss has it: stacked experts in 4-bit floats, with a power of two for each 32."""

import torch

from optimum_gen.loading.formats.base import (
    Fields,
    Layer,
    LayerTensors,
    Role,
    Scheme,
    StoredFormat,
    StoredWeight,
    windows,
)
from optimum_gen.loading.formats.packing import grid, powers_of_two

BLOCK = 32
SCHEME = Scheme(4, BLOCK, scale_size=2, has_table=True)
MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
VALUES = torch.cat((MAGNITUDES, -MAGNITUDES))


class Mxfp4(StoredFormat):
    name = "MXFP4"
    reads_transposed_stacks = True

    def __init__(self, fields: Fields) -> None:
        self._left_out = fields.names("modules_to_not_convert")

    @property
    def schemes(self) -> list[Scheme]:
        return [SCHEME]

    def scheme(self, layer: Layer) -> Scheme | None:
        return SCHEME if layer.role is Role.EXPERT and not layer.is_among(self._left_out) else None

    def holds(self, tensors: LayerTensors) -> bool:
        return "blocks" in tensors

    def open(self, tensors: LayerTensors) -> StoredWeight:
        shape = grid(tensors, SCHEME)
        blocks = tensors.take("blocks", (torch.uint8,), (*shape, BLOCK // 2))
        scales = powers_of_two(tensors.take("scales", (torch.uint8,), shape)).bfloat16()  # which holds them all
        codes = windows(blocks.flatten(1), 4)
        return StoredWeight(shape=tensors.shape, bits=4, codes=codes, scales=scales, group=BLOCK, table=VALUES)
