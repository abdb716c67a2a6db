"""The FP8 casts and matrix product in torch.ops.hpu.

Casts saturate at the card's range (240 on Gaudi 2, 448 on Gaudi 3), a float8 operand beyond it is refused, and products
sum in float32. `cast_to_fp8_just_in_time` and scales in blocks of 128 follow a later bridge's shape checks and
optimum-habana's `GaudiFP8Linear`. That they start at release 1.22 is a guess, so the product asks whether the op
exists.
"""

import torch

from gaudi_standin import costs, settings
from gaudi_standin.backend import DISPATCH_KEY
from gaudi_standin.dispatch import define_op

LARGEST = {torch.float8_e4m3fn: 240.0 if settings.CARD == "GAUDI2" else 448.0, torch.float8_e5m2: 57344.0}
# A table, because a CPU's own conversion from float8 is several times slower.
_VALUES = {dtype: torch.arange(256, dtype=torch.uint8).view(dtype).float() for dtype in LARGEST}
_HIGH_PRECISION = (torch.float32, torch.bfloat16)
_BLOCK, _HAS_BLOCKS = 128, settings.RELEASE >= (1, 22)


def require_high_precision(dtype, role):
    if dtype not in _HIGH_PRECISION:
        raise RuntimeError(f"{role} must be float32 or bfloat16, not {dtype}")


def scaled(values, scale, shape=None):
    if scale is None:
        return values
    scale = torch.as_tensor(scale, dtype=torch.float32)
    return values * (scale.reshape(shape) if shape else scale).expand(values.shape if values.dim() else scale.shape)


def decode(data):
    if data.dtype not in LARGEST:
        raise RuntimeError(f"expected a float8 tensor, not {data.dtype}")
    values = _VALUES[data.dtype].index_select(0, data.view(torch.uint8).flatten().int()).view(data.shape)
    if values.numel() and max(map(abs, values.aminmax())) > LARGEST[data.dtype]:
        raise RuntimeError(f"{data.dtype} ends at {LARGEST[data.dtype]:g} on {settings.CARD}; rescale this tensor")
    return values


def encode(values, dtype):
    return values.clamp(-LARGEST[dtype], LARGEST[dtype]).to(dtype)


def _cast_to(data, scale=None, stochastic_rounding=False, is_amax=False, dtype=None, scale_shape=None):
    require_high_precision(data.dtype, "the input of cast_to_fp8_v2")
    if dtype not in LARGEST:
        raise RuntimeError(f"cast_to_fp8_v2 needs a float8 dtype, not {dtype}")
    values = data.float()
    cast = encode(scaled(values, scale, scale_shape), dtype)
    return cast.contiguous(), values.abs().max() if is_amax else values.new_empty(0)


def _cast_to_fake(data, scale=None, stochastic_rounding=False, is_amax=False, dtype=None, scale_shape=None):
    return data.new_empty(data.shape, dtype=dtype), data.new_empty(() if is_amax else (0,), dtype=torch.float32)


def _cast_from(data, scale, out_dtype, scale_shape=None):
    require_high_precision(out_dtype, "the result of cast_from_fp8")
    return scaled(decode(data), scale, scale_shape).to(out_dtype).contiguous()


def _cast_from_fake(data, scale, out_dtype, scale_shape=None):
    return data.new_empty(data.shape, dtype=out_dtype)


def _product(a, transpose_a, b, transpose_b):
    return (a.mT if transpose_a else a) @ (b.mT if transpose_b else b)


def _product_of_blocks(a, a_scale, b, b_scale):
    if not _HAS_BLOCKS or a_scale.shape != (*a.shape[:-1], len(b_scale)):
        raise RuntimeError("fp8_gemm_v2 in blocks needs release 1.22, and a scale for each 128 inputs of each row")
    spread = b_scale.repeat_interleave(_BLOCK, 0).repeat_interleave(_BLOCK, 1)
    return (a * a_scale.repeat_interleave(_BLOCK, -1)) @ (b * spread)


def _cast_in_blocks(data, block_shape, *, out_dtype=None, scale_dtype=None):
    if data.dim() < 2 or list(block_shape) != [1, _BLOCK] or data.shape[-1] % _BLOCK:
        raise RuntimeError(f"cast_to_fp8_just_in_time needs whole blocks of [1, 128], not {tuple(data.shape)}")
    blocks, dtype = data.float().unflatten(-1, (-1, _BLOCK)), out_dtype or torch.float8_e4m3fn
    scale = (blocks.abs().amax(-1) / LARGEST[dtype]).clamp(min=2**-100).to(scale_dtype or data.dtype)
    return encode(blocks / scale[..., None], dtype).flatten(-2), scale


def _cast_in_blocks_fake(data, block_shape, *, out_dtype=None, scale_dtype=None):
    scale = data.new_empty((*data.shape[:-1], data.shape[-1] // _BLOCK), dtype=scale_dtype)
    return data.new_empty(data.shape, dtype=out_dtype or torch.float8_e4m3fn), scale


def _gemm(
    a, transpose_a, b, transpose_b, addend, dtype, a_scale=None, b_scale=None, bias=None, accumulate=False, shape=None
):
    require_high_precision(dtype, "the result of fp8_gemm_v2")
    if accumulate and addend is None:
        raise RuntimeError("fp8_gemm_v2 needs D in order to accumulate")
    a, b = (decode(data).mT if turned else decode(data) for data, turned in ((a, transpose_a), (b, transpose_b)))
    if torch.is_tensor(b_scale) and b_scale.dim() == 2 and b_scale.shape == tuple(size / _BLOCK for size in b.shape):
        result = _product_of_blocks(a, a_scale, b, b_scale)
    else:
        result = scaled(scaled(a @ b, a_scale), b_scale, shape)
    if bias is not None:
        result = result + bias
    return (result + addend if accumulate else result).to(dtype)


def _gemm_fake(a, transpose_a, b, transpose_b, addend, dtype, *rest):
    return _product(a.float(), transpose_a, b.float(), transpose_b).to(dtype)


def _gemm_cost(call):
    a, transpose_a, b = call.args[:3]
    return costs.product(call, a, b, inner=a.shape[-2 if transpose_a else -1])


def _scale_for_cast(data, max_mode=0, rounding=0, axis=0, keepdim=False, fullscale=1.0, backoff=1.0):
    largest = data.float()
    if max_mode:  # 1 is per tensor, 2 per channel
        largest = largest.abs().amax() if max_mode == 1 else largest.abs().amax(axis, keepdim)
    scale = (largest / (fullscale * backoff)).clamp(min=torch.finfo(torch.bfloat16).tiny)
    return (scale.log2().ceil().exp2() if rounding else scale).to(data.dtype)


define_op(
    "calculate_scale_for_cast(Tensor input, int maxMode=0, int scaleMode=0, int reduceAxis=0, "
    "bool reduceKeepdim=False, float fullscale=1.0, float backoff=1.0) -> Tensor",
    _scale_for_cast,
    _scale_for_cast,
    cost=costs.light,
)
if _HAS_BLOCKS:
    define_op(
        "cast_to_fp8_just_in_time(Tensor input, int[] block_shape, *, ScalarType? out_dtype=None, "
        "ScalarType? scale_dtype=None) -> (Tensor, Tensor)",
        _cast_in_blocks,
        _cast_in_blocks_fake,
        cost=costs.light,
    )

for _overload, _scale, _default in (
    ("", "Tensor?", "=None"),
    (".scalar", "float", ""),
    (".scalar_list", "float[]", ""),
):
    define_op(
        f"cast_to_fp8_v2{_overload}(Tensor input, {_scale} scale{_default}, bool stochastic_rounding=False, "
        "bool is_amax=False, ScalarType? dtype=None, int[]? scale_shape=None) -> (Tensor, Tensor)",
        _cast_to,
        _cast_to_fake,
        cost=costs.light,
    )
    define_op(
        f"cast_from_fp8{_overload}(Tensor input, {_scale} scale, ScalarType out_dtype, int[]? scale_shape=None) "
        "-> Tensor",
        _cast_from,
        _cast_from_fake,
        cost=costs.light,
    )
    define_op(
        f"fp8_gemm_v2{_overload}(Tensor A, bool trans_A, Tensor B, bool trans_B, Tensor? D, ScalarType out_dtype, "
        f"{_scale} A_scale_inv{_default}, {_scale} B_scale_inv{_default}, Tensor? bias=None, bool accumulate=False, "
        "int[]? B_scale_shape=None) -> Tensor",
        _gemm,
        _gemm_fake,
        cost=_gemm_cost,
    )


def _quantize_per_tensor(data, scale, zero_point, lowest, highest, dtype):
    return torch.ops.hpu.cast_to_fp8_v2.scalar(data, 1 / scale, False, False, dtype)[0]


# torch's own kernel is meant for integers, and would round to whole numbers before the cast.
_decomposed = torch.library.Library("quantized_decomposed", "IMPL")
_decomposed.impl("quantize_per_tensor", _quantize_per_tensor, DISPATCH_KEY)
