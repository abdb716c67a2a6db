"""A matrix for each attention head, on the tuned CPU path. As with experts, one product takes each row to its own."""

from collections.abc import Sequence
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from optimum_gen.devices.cpu.launcher import Launcher
from optimum_gen.devices.cpu.linear import PackedLinear, matrices_of


class PackedHeads(nn.Module):
    def __init__(self, linears: Sequence[PackedLinear], launcher: Launcher) -> None:
        super().__init__()
        self.linears: Any = nn.ModuleList(linears)
        self._matrices = matrices_of(linears, launcher)

    def forward(self, features: Tensor) -> Tensor:
        """[R, T, heads, outputs] from [R, T, heads, inputs]."""
        # By numpy, so that a graph takes the heads' numbers for a constant.
        heads = numpy.tile(numpy.arange(len(self.linears), dtype=numpy.int64), features.shape[:2].numel())
        choices = torch.frombuffer(heads, dtype=torch.long).view(features.shape[:3])
        return self._matrices.multiply(features, choices)

    def write(self, weights: Tensor) -> None:
        """Take new weights [heads, outputs, inputs]."""
        for linear, weight in zip(self.linears, weights, strict=True):
            linear.pack_again(weight)
