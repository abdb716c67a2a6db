"""The fused rotary embedding, in its table form and its gathered form."""

import enum

import torch

from gaudi_standin import costs
from gaudi_standin.dispatch import define_op


class RotaryPosEmbeddingMode(enum.Enum):
    BLOCKWISE = 0
    PAIRWISE = 1


def _result_dtype(p, sin, cos):
    return torch.float32 if torch.float32 in (p.dtype, sin.dtype, cos.dtype) else p.dtype


def _look_up(table, positions, p):
    if p.dim() != 4 or positions.dim() != 2 or positions.shape[1] != p.shape[2]:
        raise RuntimeError(f"positions {tuple(positions.shape)} are not [B, T] for p [B, H, T, D] {tuple(p.shape)}")
    if table.shape[:-2].numel() != 1:
        raise RuntimeError(f"with positions, a table must be [1, 1, max_positions, D], not {tuple(table.shape)}")
    if positions.min() < 0 or positions.max() >= table.shape[-2]:
        raise RuntimeError(f"a position is out of range for rotary tables of {table.shape[-2]} rows")
    return table.reshape(table.shape[-2:])[positions].unsqueeze(1)


def _rotate(p, sin, cos, position_ids, offset, mode):
    pairwise = RotaryPosEmbeddingMode(mode) is RotaryPosEmbeddingMode.PAIRWISE
    width = p.shape[-1]
    if cos.shape != sin.shape or cos.shape[-1] != width or width % 2:
        raise RuntimeError(f"cos and sin must be as wide as p's even last axis ({width}), not {cos.shape[-1]}")
    if offset:
        raise RuntimeError("the rotary offset shifts along the last axis, not along positions; keep it 0")
    if position_ids is not None:
        if pairwise:
            raise RuntimeError("PAIRWISE rotary is not known to work with positions")
        cos, sin = _look_up(cos, position_ids, p), _look_up(sin, position_ids, p)
    dtype = _result_dtype(p, sin, cos)
    cos, sin = (table.to(dtype).float().expand(p.shape) for table in (cos, sin))
    first, second = (slice(0, None, 2), slice(1, None, 2)) if pairwise else (slice(width // 2), slice(width // 2, None))
    turned = torch.empty(p.shape, dtype=torch.float32)
    turned[..., first], turned[..., second] = -p[..., second], p[..., first]
    return turned.mul_(sin).add_(p * cos).to(dtype)


def _cost(call):
    data, sin, _, positions, *_ = call.args
    if positions is None:
        return costs.light(call)
    looked_up = 2 * positions.numel() * sin.shape[-1] * sin.element_size()
    return costs.Cost(costs.total_size([data, positions, call.outputs]) + looked_up)


_rotary = define_op(
    "rotary_pos_embedding(Tensor input, Tensor sin, Tensor cos, Tensor? position_ids, int offset, int mode) -> Tensor",
    _rotate,
    lambda p, sin, cos, *rest: p.new_empty(p.shape, dtype=_result_dtype(p, sin, cos)),
    cost=_cost,
)


def _apply(p, cos, sin, position_ids=None, offset=0, mode=RotaryPosEmbeddingMode.BLOCKWISE):
    return _rotary(p, sin, cos, position_ids, offset, mode.value)


def apply_rotary_pos_emb(p, *args):
    return _apply(p, *args)


class RotaryPosEmbeddingHelperV1:
    @staticmethod
    def apply(p, cos, sin, offset, /):
        return _apply(p, cos, sin, None, offset)


class RotaryPosEmbeddingHelperV2:
    @staticmethod
    def apply(p, cos, sin, position_ids, /):
        return _apply(p, cos, sin, position_ids)
