"""FP8 models that Intel Neural Compressor saved: transposed weights, with a scale for the tensor or for each row."""

import torch

from optimum_gen.errors import InputError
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


class NeuralCompressorFp8(StoredFormat):
    name = "FP8"

    def __init__(self, fields: Fields) -> None:
        fields.choice("fp8_config", ("e4m3",))
        if fields.get("world_size", default=-1) not in (-1, 0):
            raise InputError(
                "Neural Compressor saved this FP8 model under a launcher, in a piece for each rank, which is not "
                "supported. Use the original checkpoint with QUANT_CONFIG and the same measurements."
            )
        blocked = Fields(fields.get("blocklist", default={}), "blocklist in quantization_config")
        self._left_out = list(map(blocked.pattern, blocked.names("names")))

    @property
    def schemes(self) -> list[Scheme]:
        return [Scheme(8)]

    def scheme(self, layer: Layer) -> Scheme | None:
        is_left_out = any(pattern.search(name) for pattern in self._left_out for name in layer.names)
        return None if is_left_out or layer.role in (Role.EMBEDDING, Role.PLAIN) else Scheme(8)

    def rounds_inputs(self, layer: Layer) -> bool:
        return True

    def holds(self, tensors: LayerTensors) -> bool:
        return tensors.dtype("weight") not in (None, *FLOATS)

    def open(self, tensors: LayerTensors) -> StoredWeight:
        outputs, inputs = tensors.shape
        codes = tensors.take("weight", (torch.float8_e4m3fn,), (inputs, outputs)).T
        scales = tensors.take("scale_weight", FLOATS, (), (1,), (outputs,))
        tensors.pass_over("scale_input", "quant_input.scale_inv")
        scales = scales.float().view(-1, 1).expand(outputs, 1)
        return StoredWeight(shape=tensors.shape, bits=8, codes=windows(codes, 8), scales=scales, group=inputs)
