"""FusedSDPA, and its FP8 form.

It rounds the product of bfloat16 queries and keys unless its softmax mode is `fp32`. The kernel is closed, so this is
the cautious reading of `fp32_softmax` in vllm-gaudi's extension/features.py and extension/ops.py.
"""

import contextlib
import math
import types

import torch

from gaudi_standin import costs, fp8, settings
from gaudi_standin.dispatch import define_op

_HAS_LATER_ARGUMENTS = settings.RELEASE > (1, 19)
_SOFTMAX_MODES = ("none", "fast", "fp32") if _HAS_LATER_ARGUMENTS else ("none", "fast")
_NO_WINDOW = [-1, -1]
_MASKED_BELOW = -1e4
_MASK_PLANE_LIMIT = 2**31  # bytes
_flags = types.SimpleNamespace(recompute=True)


@contextlib.contextmanager
def sdp_kernel(enable_recompute=True):
    before, _flags.recompute = _flags.recompute, enable_recompute
    try:
        yield
    finally:
        _flags.recompute = before


def _check_operands(q, k, v, softmax_mode):
    if not (q.dim() == k.dim() == v.dim() and q.dim() in (3, 4)):
        raise ValueError("FusedSDPA takes q, k and v that are all 3-D or all 4-D")
    if not (q.dtype == k.dtype == v.dtype):
        raise RuntimeError(f"FusedSDPA got mixed dtypes: {q.dtype}, {k.dtype} and {v.dtype}")
    if q.shape[0] != k.shape[0] or k.shape[:-1] != v.shape[:-1] or q.shape[-1] != k.shape[-1]:
        raise ValueError(f"FusedSDPA got mismatched shapes: {q.shape}, {k.shape} and {v.shape}")
    if q.dim() == 4 and q.shape[1] % k.shape[1]:
        raise AssertionError(f"{q.shape[1]} query heads are not a multiple of {k.shape[1]} key heads")
    if softmax_mode not in _SOFTMAX_MODES:
        raise ValueError(f"unknown softmax mode {softmax_mode!r}")
    if softmax_mode == "fp32" and q.dtype != torch.bfloat16:
        raise AssertionError("softmax mode fp32 needs bfloat16 inputs")


def _check_mask_size(mask):
    """A card's offset into one query-by-key plane overflows, and it returns NaN (vllm-gaudi, pull request 1749)."""
    if mask is not None and mask.shape[-2:].numel() * mask.element_size() >= _MASK_PLANE_LIMIT:
        raise RuntimeError(f"FusedSDPA returns NaN for a mask plane of 2 GiB or more, as in {tuple(mask.shape)}")


def _check_masking(q, k, mask, is_causal, lengths, padding):
    if is_causal and mask is not None:
        raise RuntimeError("FusedSDPA does not support is_causal together with a mask")
    if is_causal and q.shape[-2] != k.shape[-2]:
        raise RuntimeError("is_causal aligns the triangle top-left, so queries and keys must be equally long")
    if mask is not None:
        if q.dim() == 4 and q.shape[1] != k.shape[1] and mask.dim() != 4:
            raise ValueError("with grouped query heads the mask must be 4-D")
        if mask.dtype not in (q.dtype, torch.bool):
            raise RuntimeError(f"FusedSDPA got mixed dtypes: a {mask.dtype} mask for {q.dtype} queries")
        if mask.shape[-1] != k.shape[-2]:
            raise ValueError(f"the mask is {mask.shape[-1]} wide, but there are {k.shape[-2]} keys")
    if padding not in (("left", "right") if lengths is not None else ("left", "right", "none")):
        raise ValueError(f"unknown padding type {padding!r}")
    if lengths is not None:
        if not is_causal:
            raise AssertionError("valid_seq_len needs is_causal and no mask")
        if lengths.dtype != torch.int32 or lengths.shape != q.shape[:1]:
            raise RuntimeError("valid_seq_len must be int32, with one entry per batch row")
        if lengths.min() < 0 or lengths.max() > k.shape[-2]:
            raise RuntimeError(f"valid_seq_len is out of range for {k.shape[-2]} keys")


def _bias(q, k, mask, is_causal, lengths, padding, window):
    """Everything that hides a key from a query, as one additive term."""
    bias = torch.zeros(q.shape[-2], k.shape[-2])
    if mask is not None:
        bias = bias.where(mask, -math.inf) if mask.dtype == torch.bool else bias + mask
    if is_causal or window != _NO_WINDOW:
        columns = torch.arange(k.shape[-2])
        behind = torch.arange(q.shape[-2])[:, None] - columns
        left, right = (side if side >= 0 else math.inf for side in window)
        bias = bias.masked_fill((behind > left) | (-behind > (0 if is_causal else right)), -math.inf)
    if lengths is not None:
        lengths = lengths.view(-1, *[1] * (q.dim() - 1))
        real = (columns if padding == "right" else columns.flip(0)) < lengths
        bias = bias.where(real & real.transpose(-1, -2), -math.inf)
    return bias


def _attend(q, k, v, mask, is_causal, scale, softmax_mode, lengths, padding, window, with_probabilities):
    _check_operands(q, k, v, softmax_mode)
    _check_masking(q, k, mask, is_causal, lengths, padding)
    if q.dim() == 4 and q.shape[1] != k.shape[1]:
        k, v = (tensor.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for tensor in (k, v))
    bias = _bias(q, k, mask, is_causal, lengths, padding, window)
    scores = q.float() @ k.float().transpose(-1, -2)
    if softmax_mode != "fp32":  # the product is rounded, which is why vllm-gaudi asks for this mode for Qwen2
        scores = scores.to(q.dtype).float()
    scores = scores * (q.shape[-1] ** -0.5 if scale is None else scale)
    probabilities = scores.add_(bias).softmax(-1)
    output = probabilities @ v.float()
    sees_nothing = bias.amax(-1, keepdim=True) <= _MASKED_BELOW
    if sees_nothing.any():
        # Finite, because callers that work on cards let these rows into the cache and mask them later.
        output = torch.where(sees_nothing, 100 * torch.arange(1, output.shape[-1] + 1).sin(), output)
    return [output.to(q.dtype), probabilities.to(q.dtype)] if with_probabilities else [output.to(q.dtype)]


def _attend_fake(q, k, v, mask, is_causal, scale, softmax_mode, lengths, padding, window, with_probabilities):
    widths = (v.shape[-1], k.shape[-2]) if with_probabilities else (v.shape[-1],)
    return [q.new_empty(*q.shape[:-1], width) for width in widths]


def _cost(call):
    """The scores stay on the chip, and the causal mode skips half of them."""
    q, k, v, _, is_causal = call.args[:5]
    flops = 2 * q.shape[:-1].numel() * k.shape[-2] * (q.shape[-1] + v.shape[-1])
    return costs.heavy(call, flops // 2 if is_causal else flops)


_sdpa = define_op(
    "standin_sdpa(Tensor q, Tensor k, Tensor v, Tensor? mask, bool is_causal, float? scale, str softmax_mode, "
    "Tensor? lengths, str padding, int[] window, bool with_probabilities) -> Tensor[]",
    _attend,
    _attend_fake,
    cost=_cost,
)


class FusedSDPA:
    @staticmethod
    def apply(
        q,
        k,
        v,
        attn_mask=None,
        dropout_p=0.0,
        is_causal=False,
        scale=None,
        softmax_mode="None",
        recompute_mode=None,
        valid_seq_len=None,
        seq_padding_type="left",
        return_dropout_mask=False,
        return_attn_probs=False,
        window_size=None,
        sink=None,
        /,
    ):
        if window_size is not None and not _HAS_LATER_ARGUMENTS:
            raise TypeError("FusedSDPA takes at most 13 arguments in this release")
        recompute = _flags.recompute if recompute_mode is None else recompute_mode
        recompute = (recompute or (_HAS_LATER_ARGUMENTS and q.shape[-2] == 1)) and not return_attn_probs
        window = _NO_WINDOW if window_size is None else list(window_size)
        if window != _NO_WINDOW and not recompute:
            raise RuntimeError("a card silently drops window_size without recompute")
        if return_dropout_mask and recompute:
            raise AssertionError("return_dropout_mask is not supported with recompute")
        if dropout_p or return_dropout_mask or sink is not None:
            raise NotImplementedError("the stand-in models neither dropout nor sinks")
        _check_mask_size(attn_mask)
        mode, padding = softmax_mode.lower(), seq_padding_type.lower()
        results = _sdpa(q, k, v, attn_mask, is_causal, scale, mode, valid_seq_len, padding, window, return_attn_probs)
        return tuple(results) if return_attn_probs else results[0]


def _attend_fp8(q, k, v, mask, is_causal, scale, softmax_mode, lengths, padding, scales, tensor_scales):
    """With float8 operands, the softmax and the result are rounded to float8 too. Otherwise it only measures."""
    rest = (is_causal, scale, softmax_mode, lengths, padding, _NO_WINDOW, True)
    if q.element_size() > 1:
        output, probabilities = _attend(q, k, v, mask, *rest)
        return output, probabilities.max().float().reshape(1)
    if not (q.dtype == k.dtype == v.dtype):
        raise RuntimeError(f"fp8_fused_sdpa got mixed dtypes: {q.dtype}, {k.dtype} and {v.dtype}")
    from_q, from_k, from_v, to_softmax, to_output, from_softmax = scales or tensor_scales
    queries, keys, values = (fp8.decode(x) * by for x, by in ((q, from_q), (k, from_k), (v, from_v)))
    wide_mask = mask.float() if mask is not None and mask.is_floating_point() else mask
    _, probabilities = _attend(queries, keys, values, wide_mask, *rest)
    rounded = fp8.decode(fp8.encode(probabilities * to_softmax, q.dtype)) * from_softmax
    output = rounded @ values.repeat_interleave(q.shape[-3] // k.shape[-3], dim=-3)
    return fp8.encode(output * to_output, q.dtype), probabilities.max().reshape(1)


_sdpa_fp8 = define_op(
    "standin_sdpa_fp8(Tensor q, Tensor k, Tensor v, Tensor? mask, bool is_causal, float? scale, str softmax_mode, "
    "Tensor? lengths, str padding, float[] scales, Tensor[] tensor_scales) -> (Tensor, Tensor)",
    _attend_fp8,
    lambda q, k, v, *rest: (q.new_empty(*q.shape[:-1], v.shape[-1]), q.new_empty(1, dtype=torch.float32)),
    cost=_cost,
)


def fp8_fused_sdpa(
    q,
    k,
    v,
    *,
    attn_mask=None,
    dropout_p=0.0,
    is_causal=False,
    scale=None,
    softmax_mode="None",
    d_scale_q=None,
    d_scale_k=None,
    d_scale_v=None,
    q_scale_s=None,
    q_scale_o=None,
    d_scale_s=None,
    is_amax_s=False,
    valid_seq_len=None,
    seq_padding_type="left",
):
    """The two calls that Intel Neural Compressor makes. Returns the result and the softmax's maximum, if asked for."""
    if dropout_p:
        raise NotImplementedError("the stand-in does not model dropout")
    scales = [x for x in (d_scale_q, d_scale_k, d_scale_v, q_scale_s, q_scale_o, d_scale_s) if x is not None]
    if len(scales) != (6 if q.element_size() == 1 else 0):
        raise RuntimeError("fp8_fused_sdpa takes all six scales with float8 operands, and none otherwise")
    _check_mask_size(attn_mask)
    by_kind = ([], scales) if scales and isinstance(scales[0], torch.Tensor) else (scales, [])
    mode, padding = softmax_mode.lower(), seq_padding_type.lower()
    output, largest = _sdpa_fp8(q, k, v, attn_mask, is_causal, scale, mode, valid_seq_len, padding, *by_kind)
    return output, largest if is_amax_s else None, None
