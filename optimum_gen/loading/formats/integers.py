"""`quantize="int8"` and `"int4"`: which layers of a plain checkpoint are rounded, and to what."""

from torch import Tensor

from optimum_gen.devices.quantized import QuantizedWeight
from optimum_gen.loading.formats.base import Layer, Role, Rounding, Scheme
from optimum_gen.loading.rounding import GROUP, round_weight

INT8, INT4 = Scheme(8, GROUP, scale_size=2), Scheme(4, GROUP, scale_size=2, has_zeros=True)
INT8_BY_ROW = Scheme(8, scale_size=2)


class RoundedIntegers(Rounding):
    def __init__(self, name: str) -> None:
        self.name = name

    @property
    def schemes(self) -> list[Scheme]:
        return [INT8_BY_ROW, INT8, INT4] if self.name == "int4" else [INT8_BY_ROW, INT8]

    def scheme(self, layer: Layer) -> Scheme | None:
        if layer.role in (Role.EMBEDDING, Role.PLAIN):
            return None
        if layer.shape[1] % GROUP:
            return INT8_BY_ROW
        return INT4 if self.name == "int4" and layer.role is not Role.HEAD else INT8

    def round(self, layer: Layer, rows: Tensor) -> QuantizedWeight:
        return round_weight(rows, "int4" if self.scheme(layer) is INT4 else "int8", layer.names[0])
