"""Quantized weights. A checkpoint's `quantization_config` picks the reader, and `quantize` rounds a plain one."""

from collections.abc import Callable
from typing import Any

from optimum_gen.errors import InputError
from optimum_gen.loading.formats.awq import Awq
from optimum_gen.loading.formats.base import USE_ORIGINAL, Fields, Rounding, StoredFormat
from optimum_gen.loading.formats.compressed_tensors import CompressedTensors
from optimum_gen.loading.formats.fp8 import Fp8
from optimum_gen.loading.formats.gptq import Gptq
from optimum_gen.loading.formats.integers import RoundedIntegers
from optimum_gen.loading.formats.modelopt import ModelOpt
from optimum_gen.loading.formats.mxfp4 import Mxfp4
from optimum_gen.loading.formats.neural_compressor import NeuralCompressorFp8
from optimum_gen.loading.formats.nf4 import Nf4, RoundedNf4
from optimum_gen.model.config_fields import Config

READERS: dict[str, Callable[[Fields], StoredFormat]] = {
    "fp8": Fp8,
    "fbgemm_fp8": Fp8,
    "modelopt": ModelOpt,
    "gptq": Gptq,
    "awq": Awq,
    "mxfp4": Mxfp4,
    "bitsandbytes": Nf4,
}
COMPRESSED_TENSORS = "compressed-tensors"


def stored_format(config: Config) -> StoredFormat | None:
    """None for a plain checkpoint."""
    stated: Any = next(
        filter(None, (getattr(each, "quantization_config", None) for each in (config, config.get_text_config()))), None
    )
    _refuse_mlx(config)
    if stated is None:
        return None
    fields = Fields(stated.to_dict() if hasattr(stated, "to_dict") else stated)
    if fields.get("fp8_config") and fields.get("mode") == "LOAD":
        return NeuralCompressorFp8(fields)
    usual = "bitsandbytes" if fields.get("load_in_4bit") or fields.get("load_in_8bit") else None
    method = fields.choice("quant_method", (*READERS, COMPRESSED_TENSORS), usual)
    if method == COMPRESSED_TENSORS:  # whose scales are in the model's dtype
        dtype = Fields(config.to_dict()).get("dtype", "torch_dtype")
        return CompressedTensors(fields, scale_size=4 if dtype == "float32" else 2)
    return READERS[method](fields)


def _refuse_mlx(config: Config) -> None:
    """MLX states its format in a field of its own, and names no `quant_method`."""
    fields = getattr(config, "quantization", None)
    if isinstance(fields, dict) and {"bits", "group_size"} <= fields.keys():
        raise InputError(f"This checkpoint is quantized in MLX's format, which is not supported. {USE_ORIGINAL}")


def weight_format(config: Config, quantize: str | None) -> StoredFormat | Rounding | None:
    """How a run holds its weights. None if they all stay plain."""
    stored = stored_format(config)
    if quantize is None or (quantize == RoundedNf4.name and isinstance(stored, Nf4)):
        return stored
    if stored is not None:
        raise InputError(f"This checkpoint is quantized already ({stored.name}). Leave out quantize={quantize!r}.")
    return RoundedNf4() if quantize == RoundedNf4.name else RoundedIntegers(quantize)
