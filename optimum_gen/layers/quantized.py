"""What quantized checkpoints need beside linear layers, which are the devices' own."""

import torch
from torch import Tensor, nn

from optimum_gen.devices.quantized import QuantizedWeight


class QuantizedEmbedding(nn.Module):
    """Widens only the rows that are looked up. Each row has its own scales, and its columns are in order."""

    codes: Tensor
    scales: Tensor
    zeros: Tensor | None
    table: Tensor | None

    def __init__(self, weight: QuantizedWeight, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__()
        self.num_embeddings, self.embedding_dim = weight.shape
        self._group, self._dtype = weight.group, dtype
        self._zero = weight.zeros if isinstance(weight.zeros, int) else 0
        for name in ("codes", "scales", "zeros", "table"):
            value = getattr(weight, name)
            self.register_buffer(name, value.to(device) if isinstance(value, Tensor) else None)

    def forward(self, tokens: Tensor) -> Tensor:
        rows = tokens.flatten()
        weight = QuantizedWeight(
            codes=self.codes.index_select(0, rows),
            scales=self.scales.index_select(0, rows),
            group=self._group,
            zeros=self._zero if self.zeros is None else self.zeros.index_select(0, rows),
            table=self.table,
        )
        return weight.dequantize(self._dtype).reshape(*tokens.shape, self.embedding_dim)


class DividedActivation(nn.Module):
    """AWQ enlarges the columns of the layer that follows, and divides its inputs to match."""

    def __init__(self, activation: nn.Module, scales: Tensor) -> None:
        super().__init__()
        self.activation, self.scales = activation, nn.Parameter(scales, requires_grad=False)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.activation(hidden) / self.scales
