"""Moves a loaded model onto the compiled kernels."""

import math
from functools import partial

from torch import Tensor, nn

from optimum_gen.devices.cpu.launcher import Launcher
from optimum_gen.devices.cpu.linear import PackedLinear
from optimum_gen.devices.cpu.native import NativeKernels
from optimum_gen.devices.cpu.operations import by_rows, dense

SILU, GELU_BY_TANH = (1.0, 0.0), (math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))
# As x * sigmoid(a * x + b * x^3), by the names of their classes in torch and in the versions of transformers.
ACTIVATIONS = dict.fromkeys(("SiLU", "SiLUActivation"), SILU) | dict.fromkeys(
    ("GELUTanh", "PytorchGELUTanh", "NewGELUActivation", "FastGELUActivation"), GELU_BY_TANH
)


def pack_weights(model: nn.Module, kernels: NativeKernels) -> None:
    """Matrices keep their dtype; everything that they meet becomes float32."""
    for path in [path for path, _ in model.named_modules()]:
        module = model.get_submodule(path)
        if isinstance(module, nn.Embedding):
            module.register_forward_hook(lambda _module, _inputs, output: output.float())
        elif isinstance(module, nn.Linear):
            model.set_submodule(path, kernels.linear(module.weight, module.bias))
        elif terms := ACTIVATIONS.get(type(module).__name__):
            module.forward, module.sigmoid_terms = partial(activate, kernels.launcher, *terms), terms
        elif not isinstance(module, PackedLinear):
            for name, parameter in list(module.named_parameters(recurse=False)):
                if parameter.is_floating_point():
                    setattr(module, name, nn.Parameter(parameter.float(), requires_grad=False))


def activate(launcher: Launcher, linear: float, cubic: float, hidden: Tensor) -> Tensor:
    """torch's own rounds the last few numbers of a thread's share differently, so its result depends on the batch."""
    output = launcher.empty(hidden.shape)
    launcher.run(by_rows("activate", output, dense(hidden), output, linear, cubic, output=output))
    return output
