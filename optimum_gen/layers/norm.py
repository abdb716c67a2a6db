"""RMS normalization through the device's kernel."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from optimum_gen.devices.kernels import Kernels
from optimum_gen.parallel.group import Group
from optimum_gen.parallel.plan import Shard


class RMSNorm(nn.Module):
    def __init__(self, weight: nn.Parameter, eps: float, kernels: Kernels) -> None:
        super().__init__()
        self.weight, self.eps, self.kernels = weight, eps, kernels

    def forward(self, hidden: Tensor) -> Tensor:
        return self.kernels.rms_norm(hidden, self.weight, self.eps)


class OffsetRMSNorm(RMSNorm):
    """Scales by 1 + weight. In float32, since bfloat16 would round most of a small weight away."""

    def forward(self, hidden: Tensor) -> Tensor:
        return self.kernels.rms_norm(hidden.float(), 1 + self.weight.float(), self.eps).to(hidden.dtype)


class WeightlessRMSNorm(nn.Module):
    def __init__(self, eps: float, kernels: Kernels) -> None:
        super().__init__()
        self.eps, self.kernels = eps, kernels

    def forward(self, hidden: Tensor) -> Tensor:
        return self.kernels.rms_norm(hidden, hidden.new_ones(hidden.shape[-1]), self.eps)


class OwnHeads:
    """Which of a layer's heads this rank has, for norms that tell heads apart or span them."""

    def __init__(self, shard: Shard, group: Group) -> None:
        self.group, self.first_query, self.first_key = group, shard.own_heads.start, shard.own_kv_heads.start
        # Ranks that outnumber the KV heads hold copies, which must count once in a sum.
        copies = sum(replace(shard, rank=rank).own_kv_heads == shard.own_kv_heads for rank in range(shard.ranks))
        self.query_count, self.key_count = shard.heads * shard.head_dim, shard.kv_heads * shard.head_dim * copies


def norm_over_heads(attention: Any, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
    """`q_norm` and `k_norm`, where each spans all heads of [R, T, features]. One all-reduce serves both."""
    own, query_norm, key_norm = attention.own_heads, attention.q_norm, attention.k_norm
    if own.group.size == 1:
        return query_norm(query), key_norm(key)
    means = torch.stack((_squares(query) / own.query_count, _squares(key) / own.key_count))
    own.group.all_reduce(means)
    return _scaled(query, means[0], query_norm), _scaled(key, means[1], key_norm)


def _squares(hidden: Tensor) -> Tensor:
    return hidden.float().pow(2).sum(-1, keepdim=True)


def _scaled(hidden: Tensor, mean_square: Tensor, norm: RMSNorm) -> Tensor:
    return (hidden.float() * torch.rsqrt(mean_square + norm.eps) * norm.weight).to(hidden.dtype)
