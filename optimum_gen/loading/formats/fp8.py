"""`quant_method` fp8 and fbgemm_fp8: e4m3 weights, with a scale for the tensor, for each row, or for each block."""

import torch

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
from optimum_gen.loading.formats.packing import powers_of_two, take_grid

SCALES = ("weight_scale_inv", "weight_scale")  # both multiply
EXPONENTS = (torch.uint8, torch.float8_e8m0fnu)


class Fp8(StoredFormat):
    name = "FP8"

    def __init__(self, fields: Fields) -> None:
        fields.choice("activation_scheme", ("dynamic", "static"), "dynamic")
        fields.choice("fmt", ("e4m3", "float8_e4m3fn"), "e4m3")
        fields.choice("expert_dtype", ("fp8",), "fp8")
        self._allows_exponents = fields.choice("scale_fmt", ("float", "ue8m0"), "float") == "ue8m0"
        rows, group = (1, None) if fields.get("weight_block_size") is None else fields.block("weight_block_size")
        self._scheme = Scheme(8, group, rows)
        self._left_out = fields.names("modules_to_not_convert", "ignored_layers")

    @property
    def schemes(self) -> list[Scheme]:
        return [self._scheme]

    def scheme(self, layer: Layer) -> Scheme | None:
        is_taken = layer.role in (Role.PROJECTION, Role.EXPERT) and not layer.is_among(self._left_out)
        return self._scheme if is_taken else None

    def rounds_inputs(self, layer: Layer) -> bool:
        return True

    def holds(self, tensors: LayerTensors) -> bool:
        return tensors.dtype("weight") not in (None, *FLOATS)

    def open(self, tensors: LayerTensors) -> StoredWeight:
        return open_fp8(tensors, self._scheme, FLOATS + EXPONENTS if self._allows_exponents else FLOATS)


def open_fp8(tensors: LayerTensors, scheme: Scheme, scale_dtypes: tuple[torch.dtype, ...]) -> StoredWeight:
    codes = tensors.take("weight", (torch.float8_e4m3fn,), tensors.shape)
    scales = take_grid(tensors, tensors.first(*SCALES), scheme, scale_dtypes, single=scheme.group is None)
    tensors.pass_over("input_scale", "input_scale_ub", "activation_scale", "output_scale")
    return StoredWeight(
        shape=tensors.shape,
        bits=8,
        codes=windows(codes, 8),
        scales=powers_of_two(scales) if scales.dtype in EXPONENTS else scales.float(),
        group=scheme.group or tensors.shape[1],
        rows=scheme.rows,
    )
