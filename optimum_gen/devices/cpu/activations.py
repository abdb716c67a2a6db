"""The activations that have a kernel."""

import math

from torch import Tensor

from optimum_gen.devices.cpu.launcher import Launcher
from optimum_gen.devices.cpu.operations import by_rows, dense

SILU, GELU_BY_TANH = (1.0, 0.0), (math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))
# As x * sigmoid(a * x + b * x^3), by the names of their classes in torch and in the versions of transformers.
ACTIVATIONS = dict.fromkeys(("SiLU", "SiLUActivation"), SILU) | dict.fromkeys(
    ("GELUTanh", "PytorchGELUTanh", "NewGELUActivation", "FastGELUActivation"), GELU_BY_TANH
)


def activate(launcher: Launcher, linear: float, cubic: float, hidden: Tensor) -> Tensor:
    """torch's own rounds the last few numbers of a thread's share differently, so its result depends on the batch."""
    output = launcher.empty(hidden.shape)
    launcher.run(by_rows("activate", output, dense(hidden), output, linear, cubic, output=output))
    return output
