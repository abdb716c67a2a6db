"""Which aten ops have a kernel on a card, and for which dtypes and arguments. Any other call runs on the CPU.

The facts are from the bridge 1.19: docs/Pytorch_Operators.rst, scripts/hpu_op.yaml and the checks that it names.
Where they differ, code and Intel's own tests count for more than the document. Above all, the document denies int64
and bool to most ops, but hpu_ops/op_validator.cpp judges them as int32 and int8.
"""

import torch

from gaudi_standin import settings


def _names(text):
    return frozenset(text.split())


# Leaves out training, images, and what torch itself splits into other ops.
_KERNELS = _names("""
    abs add addcdiv addcmul ceil clamp clamp_max clamp_min copysign div floor floor_divide fmax fmin fmod frac frexp
    heaviside hypot lerp maximum minimum mul nan_to_num neg nextafter pow reciprocal remainder round rsqrt rsub sgn
    sign signbit sqrt sub trunc
    acos acosh asin asinh atan atan2 atanh cos cosh erf erfc erfinv exp exp2 expm1 lgamma log log10 log1p log2
    logaddexp logaddexp2 logit sin sinc sinh special_entr special_erfcx special_xlog1py tan tanh xlogy
    elu gelu glu hardshrink hardsigmoid hardswish hardtanh leaky_relu log_sigmoid_forward mish _prelu_kernel relu
    sigmoid silu softplus softshrink threshold _log_softmax _softmax
    native_batch_norm native_dropout native_group_norm native_layer_norm nll_loss_forward
    eq equal ge gt isfinite isin isinf isnan isneginf isposinf le lt ne where
    logical_and logical_not logical_or logical_xor bitwise_and bitwise_not bitwise_or bitwise_xor
    bitwise_left_shift bitwise_right_shift __lshift __rshift __ilshift __irshift
    all amax amin aminmax any argmax argmin count_nonzero cumprod cumsum linalg_vector_norm _logcumsumexp logsumexp
    max mean median min nansum norm prod std std_mean sum trace var var_mean
    bincount bucketize kthvalue nonzero searchsorted sort topk _unique _unique2 unique_dim
    addbmm addmm addmv addr baddbmm bmm _cdist_forward convolution_overrideable dot linalg_cholesky_ex linalg_cross
    linear matmul mm mv _scaled_mm vdot
    embedding gather index index_add index_copy index_fill _index_put_impl index_reduce index_select masked_fill
    masked_scatter masked_select put scatter scatter_add scatter_reduce select_scatter slice_scatter take
    cat clone constant_pad_nd flip reflection_pad1d repeat repeat_interleave replication_pad1d roll tril triu
    arange eye fill linspace logspace tril_indices triu_indices zero
    bernoulli exponential geometric log_normal multinomial normal poisson random randperm uniform
    copy _to_copy _assert_async _efficientzerotensor _local_scalar_dense _copy_from_and_resize resize set
""")
_TAKE_FLOAT8 = _names("""
    add addmm amax amin aminmax cat clamp clamp_max clamp_min clone constant_pad_nd embedding eq fill fmax fmin ge gt
    index_copy index_fill index_select le lt masked_fill max maximum min minimum mm mul ne reciprocal repeat roll
    _scaled_mm sum zero copy _to_copy _local_scalar_dense resize set
""")
_ONLY_FLOATS = _names("""
    addbmm addmm addmv baddbmm bmm index_reduce linear matmul mm scatter_add scatter_reduce sort topk
""")
_WITHOUT_FP16_IN_1_19 = _names("silu tril triu max _index_put_impl exponential")
# Ops whose dtypes hpu_op.yaml lists itself. There, int64 passes for int32 only while it is held in 32 bits.
_WIDE = () if settings.INTEGERS_ARE_32_BIT else (torch.int64,)
_LACKS = {
    "add": (torch.uint8,),
    "embedding": _WIDE,
    "floor_divide": (torch.float16, torch.int16),
    "index_add": (torch.bool, torch.int8, torch.uint8, torch.int16, *_WIDE),
    "nan_to_num": (torch.float16, torch.bool, torch.int8, torch.uint8, torch.int16, *_WIDE),
    "repeat": (torch.uint8, torch.int16),
    "roll": (torch.float16, *_WIDE),
}
_FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_INTEGERS = (torch.bool, torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64)
_LONGEST_STABLE_SORT = 37


def _is_unsupported_sort(values, /, *, stable=False, dim=-1, **_):
    return bool(stable and values.dim()) and (dim % values.dim() == 0 or values.shape[dim] > _LONGEST_STABLE_SORT)


_REFUSED_ARGUMENTS = {
    "embedding": lambda args, kwargs: any(args[3:]),  # scale_grad_by_freq, sparse
    "index_reduce": lambda args, kwargs: (args[1], args[4], kwargs.get("include_self", True)) != (0, "amax", True),
    "index_select": lambda args, kwargs: args[0].dim() > 5,
    "sort": lambda args, kwargs: _is_unsupported_sort(args[0], **kwargs),
    "unique_dim": lambda args, kwargs: len(args) < 3 or args[2],  # sorted
    "where": lambda args, kwargs: args[0].dtype != torch.bool,
}


def cpu_fallback_rule(name):
    """A test of a call's `(args, kwargs)`, for the aten op `name` without its trailing underscores."""
    if name not in _KERNELS:
        return lambda args, kwargs: True
    lacking = {*_LACKS.get(name, ()), *(() if name in _TAKE_FLOAT8 else _FLOAT8)}
    if name in _ONLY_FLOATS:
        lacking.update(_INTEGERS)
    if name in _WITHOUT_FP16_IN_1_19 and settings.RELEASE <= (1, 19):
        lacking.add(torch.float16)
    refuses, data_at = _REFUSED_ARGUMENTS.get(name), 1 if name == "where" else 0

    def falls_back(args, kwargs):
        if args and getattr(args[data_at], "dtype", None) in lacking:
            return True
        return refuses is not None and refuses(args, kwargs)

    return falls_back
