"""The ops that widen 4-bit weights.

`convert_from_uint4` follows the bridge's int4_ops.cpp and test_hpu_convert_from_int4.py, and vllm-gaudi's calls.
`dequantize_nf4`, from release 1.22, follows a later bridge's schema and bitsandbytes' HPU back end.
"""

import math

import torch

from gaudi_standin import costs, settings
from gaudi_standin.dispatch import define_op
from gaudi_standin.fp8 import require_high_precision


def _fields(words):
    if words.dtype != torch.int32 or words.dim() != 2:
        raise RuntimeError(f"convert_from_uint4 takes 2-D int32 words, not {words.dtype} {tuple(words.shape)}")
    return ((words[..., None] >> torch.arange(0, 32, 4, dtype=torch.int32)) & 15).flatten(1)


def _from_uint4(words, scale, zero_point, dtype):
    require_high_precision(dtype, "the result of convert_from_uint4")
    codes = _fields(words)
    if scale.dtype != dtype or scale.shape[1:] != codes.shape[1:] or len(codes) % len(scale):
        raise RuntimeError(f"convert_from_uint4 needs {dtype} scales [whole groups, {codes.shape[1]}]")
    zeros = torch.zeros_like(scale) if zero_point is None else _fields(zero_point)
    if zeros.shape != scale.shape:
        raise RuntimeError("convert_from_uint4 needs one zero point for each scale")
    return ((codes.view(len(scale), -1, codes.shape[1]) - zeros[:, None]) * scale[:, None]).flatten(0, 1).to(dtype)


def _normal_floats():
    """NF4 by its definition: evenly spaced quantiles of a normal distribution, seven below zero and eight above."""
    below, above = (torch.special.ndtri(torch.linspace(0.5, 0.9677083, count)) for count in (8, 9))
    return torch.cat((-below.flip(0), above[1:])) / above[-1]


_NF4 = _normal_floats()


def _from_nf4(data, absmax, block, shape, dtype):
    require_high_precision(dtype, "the result of dequantize_nf4")
    count = math.prod(shape)
    if (data.dtype, data.shape, len(shape)) != (torch.uint8, (math.ceil(count / 2),), 1):
        raise RuntimeError("dequantize_nf4 takes 1-D uint8 with two values a byte, and gives a 1-D result")
    if (absmax.dtype, absmax.shape, block) != (dtype, (math.ceil(count / block),), 64):
        raise RuntimeError(f"dequantize_nf4 needs one {dtype} absmax for each block of 64")
    values = _NF4[torch.stack((data >> 4, data & 15), dim=1).flatten()[:count].long()]
    return (values * absmax.repeat_interleave(block)[:count]).to(dtype)


def from_mxfp4(packed, exponents):
    """In bfloat16, for the fused experts. A value has a sign, two bits of exponent and one of mantissa."""
    rows, count = len(packed), 2 * packed.shape[1]
    if (packed.dtype, exponents.dtype, exponents.shape) != (torch.uint8, torch.uint8, (rows, math.ceil(count / 32))):
        raise RuntimeError("MXFP4 weights are uint8 with two values a byte, and a uint8 scale for each 32")
    codes = torch.stack((packed & 15, packed >> 4), dim=2).flatten(1).int()
    exponent, mantissa = (codes >> 1) & 3, (codes & 1) / 2
    magnitudes = torch.where(exponent == 0, mantissa, (1 + mantissa) * 2.0 ** (exponent - 1))
    scales = (2.0 ** (exponents.float() - 127)).repeat_interleave(32, 1)[:, :count]
    return (torch.where(codes < 8, magnitudes, -magnitudes) * scales).bfloat16()


define_op(
    "convert_from_uint4(Tensor input, Tensor scale, Tensor? zero_point, ScalarType out_dtype) -> Tensor",
    _from_uint4,
    lambda words, scale, zero_point, dtype: words.new_empty((len(words), words.shape[1] * 8), dtype=dtype),
    cost=costs.light,
)
if settings.RELEASE >= (1, 22):
    define_op(
        "dequantize_nf4(Tensor input, Tensor absmax, SymInt blocksize, int[] out_shape, ScalarType out_dtype) "
        "-> Tensor",
        _from_nf4,
        lambda data, absmax, block, shape, dtype: data.new_empty(shape, dtype=dtype),
        cost=costs.light,
    )
