"""`quant_method` awq: 4-bit integers, transposed, and packed along the outputs out of order."""

import torch
from torch import Tensor, nn

from optimum_gen.devices.quantized import pack_nibbles
from optimum_gen.layers.quantized import DividedActivation
from optimum_gen.loading.checkpoint import Checkpoint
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
)


class Awq(StoredFormat):
    name = "AWQ"

    def __init__(self, fields: Fields) -> None:
        fields.choice("bits", (4,), 4, ["w_bit"])
        fields.choice("version", ("gemm",), "gemm", ["format"])
        self._scheme = Scheme(4, fields.group("group_size", "q_group_size", default=128), scale_size=2, has_zeros=True)
        self._left_out = fields.names("modules_to_not_convert")

    @property
    def schemes(self) -> list[Scheme]:
        return [self._scheme]

    def scheme(self, layer: Layer) -> Scheme | None:
        is_taken = layer.role in (Role.PROJECTION, Role.EXPERT) and not layer.is_among(self._left_out)
        return self._scheme if is_taken else None

    def prepare(self, model: nn.Module, checkpoint: Checkpoint) -> None:
        for path, module in list(model.named_modules()):
            name = checkpoint.find([f"{path}.scales"], str(model.base_model_prefix)) if path.endswith(".act") else None
            if name is not None:
                mlp = model.get_submodule(path.removesuffix(".act"))
                width = next(child.weight.shape[0] for child in mlp.children() if isinstance(child, nn.Linear))
                mlp.act = DividedActivation(module, torch.empty(width, device="meta"))

    def holds(self, tensors: LayerTensors) -> bool:
        return "qweight" in tensors

    def open(self, tensors: LayerTensors) -> StoredWeight:
        (outputs, inputs), groups = tensors.shape, packing.grid(tensors, self._scheme)[1]
        packed = tensors.take("qweight", packing.WORDS, (inputs, packing.words(outputs, 4)))
        zeros = tensors.take("qzeros", packing.WORDS, (groups, packing.words(outputs, 4)))

        def codes(rows: slice, columns: slice) -> Tensor:
            fields = _in_order(packed[columns, rows.start // 8 : packing.count(rows.stop, 8)])
            first = rows.start - rows.start % 8
            return pack_nibbles(fields.T[rows.start - first : rows.stop - first : rows.step])

        return StoredWeight(
            shape=tensors.shape,
            bits=4,
            codes=codes,
            scales=tensors.take("scales", FLOATS, (groups, outputs)).T,
            group=self._scheme.group or inputs,
            zeros=_in_order(zeros).T[:outputs].view(torch.int8),
        )


def _in_order(packed: Tensor) -> Tensor:
    """A word holds outputs 0, 2, 4, 6, and then 1, 3, 5, 7."""
    return packing.unpack(packed, 4).unflatten(-1, (-1, 2, 4)).transpose(-1, -2).flatten(-3)
