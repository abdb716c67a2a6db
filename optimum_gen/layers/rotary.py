"""Rotary position embeddings, with transformers' scaling variants."""

from dataclasses import dataclass

import torch
from torch import Tensor

from optimum_gen.devices.kernels import Kernels


@dataclass(frozen=True)
class Rope:
    """A rotary embedding as plain numbers. The last fields matter only to variants that depend on length."""

    frequencies: tuple[float, ...]
    amplitude: float = 1.0
    interleaved: bool = False  # rotate neighbouring features, not the two halves of a head
    trained_length: int | None = None  # the frequencies change for sequences longer than this
    long_frequencies: tuple[float, ...] | None = None  # longrope: what they change to
    stretch: float | None = None  # dynamic NTK: its factor


class Rotary:
    """Computes a `Rope`'s cos and sin on the device."""

    def __init__(self, rope: Rope, device: torch.device) -> None:
        def per_feature(values: tuple[float, ...] | list[float]) -> Tensor:
            half = torch.tensor(values, dtype=torch.float32)
            return (half.repeat_interleave(2) if rope.interleaved else half.repeat(2)).to(device)

        self.rope, count = rope, len(rope.frequencies)
        self.frequencies = per_feature(rope.frequencies)
        self.long_frequencies = per_feature(rope.long_frequencies or rope.frequencies)
        self.stretch_exponents = per_feature([-index / max(count - 1, 1) for index in range(count)])

    def __call__(self, positions: Tensor, lengths: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        by_feature = positions[:, :, None] if positions.dim() == 3 else positions[:, :, None, None]
        # In float32 whatever the model's dtype: bfloat16 cannot count past 256.
        angles = by_feature * self._frequencies_for(lengths[:, None, None, None])
        cos, sin = angles.cos(), angles.sin()
        if self.rope.amplitude != 1.0:
            cos, sin = cos * self.rope.amplitude, sin * self.rope.amplitude
        return cos.to(dtype), sin.to(dtype)

    def _frequencies_for(self, lengths: Tensor) -> Tensor:
        trained, stretch = self.rope.trained_length, self.rope.stretch
        if trained is None:
            return self.frequencies
        if stretch is None:
            return torch.where(lengths > trained, self.long_frequencies, self.frequencies)
        excess = (lengths - trained).clamp(min=0).float() / trained
        return self.frequencies * (1 + stretch * excess) ** self.stretch_exponents


def rotate(kernels: Kernels, heads: Tensor, rotation: tuple[Tensor, Tensor], interleaved: bool) -> Tensor:
    """Rotate as many of each head's features as the tables are wide."""
    cos, sin = rotation
    width = cos.shape[-1]
    if width == heads.shape[-1]:
        return kernels.rotate(heads, cos, sin, interleaved)
    return torch.cat((kernels.rotate(heads[..., :width], cos, sin, interleaved), heads[..., width:]), dim=-1)
