"""FusedRMSNorm."""

import torch

from gaudi_standin import costs
from gaudi_standin.dispatch import define_op


def _result_dtype(data, gamma):
    return data.dtype if data.dtype == gamma.dtype else torch.float32


def _normalize(data, gamma, eps):
    if data.dim() < 3:
        raise RuntimeError(f"FusedRMSNorm is only known to work from rank 3 up, and got rank {data.dim()}")
    if gamma.shape != data.shape[-1:]:
        raise RuntimeError(f"gamma has shape {tuple(gamma.shape)}, but the last axis has {data.shape[-1]} entries")
    wide = data.float()
    normalized = wide * gamma.float() / (wide.square().mean(-1, keepdim=True) + eps).sqrt()
    return normalized.to(_result_dtype(data, gamma)).contiguous()


_rms_norm = define_op(
    "standin_rms_norm(Tensor data, Tensor gamma, float eps) -> Tensor",
    _normalize,
    lambda data, gamma, eps: data.new_empty(data.shape, dtype=_result_dtype(data, gamma)),
    cost=costs.light,
)


class FusedRMSNorm:
    @staticmethod
    def apply(data_in, gamma, eps, use_stages=True, bwd_mode=0, fast_math=False, /):
        return _rms_norm(data_in, gamma, eps)
