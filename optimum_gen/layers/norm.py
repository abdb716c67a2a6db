"""RMS normalization through the device's kernel."""

from torch import Tensor, nn

from optimum_gen.devices.kernels import Kernels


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
