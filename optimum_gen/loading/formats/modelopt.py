"""`quant_method` modelopt, of NVIDIA's Model Optimizer: FP8, NVFP4, or one of the two for each layer."""

import fnmatch
import re
from collections.abc import Mapping
from typing import Any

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
from optimum_gen.loading.formats.fp8 import open_fp8
from optimum_gen.loading.formats.mxfp4 import VALUES
from optimum_gen.loading.formats.packing import grid

SETTINGS_FILE = "hf_quant_config.json"
NVFP4_GROUP = 16
FP8 = Scheme(8)
NVFP4 = Scheme(4, NVFP4_GROUP, scale_size=1, has_table=True, has_row_scales=True)
SCHEMES = {"fp8": FP8, "fp8_per_channel_per_token": FP8, "nvfp4": NVFP4, "w4a16_nvfp4": NVFP4}  # by quant_algo
MIXED = "mixed_precision"


def settings_in_file(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The quantization_config that `SETTINGS_FILE` stands for. It is empty if only the KV cache is quantized."""
    settings = Fields(fields.get("quantization") or fields, SETTINGS_FILE)
    return {**settings.values, "quant_method": "modelopt"} if settings.get("quant_algo") else {}


class ModelOpt(StoredFormat):
    name = "ModelOpt"

    def __init__(self, fields: Fields) -> None:
        fields = Fields(fields.get("quantization", default=fields.values), "ModelOpt's quantization config")
        self._usual: Scheme | None = None
        self._by_path: dict[str, Scheme] = {}
        if fields.choice("quant_algo", (*SCHEMES, MIXED)) == MIXED:
            layers = Fields(fields.get("quantized_layers"), f"quantized_layers of {fields.where}")
            self._by_path = {path: _scheme(Fields(own, f"ModelOpt's {path}")) for path, own in layers.values.items()}
        else:
            self._usual = _scheme(fields)
        # A shell pattern leaves out the modules that it names, and all below them.
        patterns = [
            each for entry in fields.names("exclude_modules", "ignore") for each in (entry, f"{entry}.*", f"*.{entry}")
        ]
        self._left_out = re.compile("|".join(map(fnmatch.translate, patterns))) if patterns else None

    @property
    def schemes(self) -> set[Scheme]:
        return {self._usual} if self._usual else set(self._by_path.values())

    def scheme(self, layer: Layer) -> Scheme | None:
        if self._usual is None:
            return next(filter(None, map(self._listed, layer.spellings)), None)
        if layer.role not in (Role.PROJECTION, Role.EXPERT):
            return None
        is_left_out = self._left_out is not None and any(map(self._left_out.match, layer.spellings))
        return None if is_left_out else self._usual

    def rounds_inputs(self, layer: Layer) -> bool:
        return FP8 in self.schemes

    def holds(self, tensors: LayerTensors) -> bool:
        return tensors.dtype("weight") not in (None, *FLOATS)

    def open(self, tensors: LayerTensors) -> StoredWeight:
        tensors.pass_over("k_bias", "v_bias")  # the offsets of a quantized KV cache
        is_packed = tensors.dtype("weight") == torch.uint8
        if (self._usual or (NVFP4 if is_packed else FP8)) == NVFP4:
            return _open_nvfp4(tensors)
        return open_fp8(tensors, FP8, FLOATS)

    def _listed(self, path: str) -> Scheme | None:
        """A block's experts may be listed as one."""
        while path and path not in self._by_path:
            path = path.rpartition(".")[0]
        return self._by_path.get(path)


def _scheme(fields: Fields) -> Scheme:
    scheme = SCHEMES[fields.choice("quant_algo", SCHEMES)]
    fields.refuse("pre_quant_scale", "has_zero_point")
    if scheme == NVFP4:
        fields.choice("group_size", (NVFP4_GROUP,), NVFP4_GROUP)
    return scheme


def _open_nvfp4(tensors: LayerTensors) -> StoredWeight:
    """A weight is its 4-bit float, times the FP8 scale of its group, times the float32 scale of the tensor."""
    outputs, inputs = tensors.shape
    codes = tensors.take("weight", (torch.uint8,), (outputs, inputs // 2))
    scales = tensors.take("weight_scale", (torch.float8_e4m3fn,), grid(tensors, NVFP4))
    tensor_scale = tensors.take("weight_scale_2", FLOATS, (), (1,))
    tensors.pass_over("input_scale", "output_scale")
    return StoredWeight(
        shape=tensors.shape,
        bits=4,
        codes=windows(codes, 4),
        scales=scales.view(torch.uint8),
        row_scales=tensor_scale.float().expand(outputs, 1),
        group=NVFP4_GROUP,
        table=VALUES,
    )
