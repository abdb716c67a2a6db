"""One expert of a mixture. Its layers are named as Intel Neural Compressor expects."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN

from optimum_gen.layers.gating import gated


@dataclass(frozen=True)
class Clamp:
    """gpt-oss's activation: (up + 1) * gate * sigmoid(slope * gate), with both held within `limit`."""

    limit: float
    slope: float

    def activate(self, gate: Tensor, up: Tensor) -> Tensor:
        gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        return (up + 1) * (gate * torch.sigmoid(gate * self.slope))


def meta_linear(inputs: int, outputs: int, bias: bool = False) -> nn.Linear:
    """Without its constructor, whose initializing takes seconds for the 45,000 layers of DeepSeek's experts."""
    linear = nn.Linear.__new__(nn.Linear)
    nn.Module.__init__(linear)
    linear.in_features, linear.out_features = inputs, outputs
    linear.weight = nn.Parameter(torch.empty(outputs, inputs, device="meta"))
    linear.register_parameter("bias", nn.Parameter(torch.empty(outputs, device="meta")) if bias else None)
    return linear


class Expert(nn.Module):
    inward = ("w1", "w3")  # the layers that take its input, and whose results go to `activate`

    def __init__(
        self, hidden_size: int, width: int, activation: str, biased: bool = False, clamp: Clamp | None = None
    ) -> None:
        super().__init__()
        self.w1 = meta_linear(hidden_size, width, biased)  # gate
        self.w2 = meta_linear(width, hidden_size, biased)  # down
        self.w3 = meta_linear(hidden_size, width, biased)  # up
        self.act_fn, self.clamp = ACT2FN[activation], clamp

    def forward(self, hidden: Tensor) -> Tensor:
        return self.w2(self.activate(self.w1(hidden), self.w3(hidden)))

    def activate(self, gate: Tensor, up: Tensor) -> Tensor:
        return self.act_fn(gate) * up if self.clamp is None else self.clamp.activate(gate, up)


class UngatedExpert(nn.Module):
    """Two layers with an activation between them. No fused operator has this form."""

    inward = ("w1",)
    clamp = None

    def __init__(self, hidden_size: int, width: int, activation: str) -> None:
        super().__init__()
        self.w1 = meta_linear(hidden_size, width)  # up
        self.w2 = meta_linear(width, hidden_size)  # down
        self.act_fn = ACT2FN[activation]

    def forward(self, hidden: Tensor) -> Tensor:
        return self.w2(self.activate(self.w1(hidden)))

    def activate(self, up: Tensor) -> Tensor:
        return self.act_fn(up)


class UngatedSharedExpert(nn.Module):
    def __init__(self, hidden_size: int, width: int, activation: str) -> None:
        super().__init__()
        self.up_proj, self.down_proj = meta_linear(hidden_size, width), meta_linear(width, hidden_size)
        self.act_fn = ACT2FN[activation]

    def forward(self, hidden: Tensor) -> Tensor:
        return self.down_proj(self.act_fn(self.up_proj(hidden)))


class SharedExpert(nn.Module):
    def __init__(self, hidden_size: int, width: int, activation: str) -> None:
        super().__init__()
        self.gate_proj, self.up_proj = meta_linear(hidden_size, width), meta_linear(hidden_size, width)
        self.down_proj, self.act_fn = meta_linear(width, hidden_size), ACT2FN[activation]

    def forward(self, hidden: Tensor) -> Tensor:
        return self.down_proj(gated(self.gate_proj, self.up_proj, self.act_fn, hidden))
