"""Moves a loaded model onto the compiled kernels."""

from functools import partial

from torch import nn

from optimum_gen.devices.cpu.activations import ACTIVATIONS, activate
from optimum_gen.devices.cpu.linear import PackedLinear
from optimum_gen.devices.cpu.native import NativeKernels


def pack_weights(model: nn.Module, kernels: NativeKernels) -> None:
    """Matrices keep their dtype; everything that they meet becomes float32."""
    for path in [path for path, _ in model.named_modules()]:
        module = model.get_submodule(path)
        if isinstance(module, nn.Embedding):
            module.register_forward_hook(lambda _module, _inputs, output: output.float())
        elif isinstance(module, nn.Linear):
            model.set_submodule(path, kernels.linear(module.weight, module.bias))
        elif terms := ACTIVATIONS.get(type(module).__name__):
            vars(module).update(forward=partial(activate, kernels.launcher, *terms), sigmoid_terms=terms)
        elif not isinstance(module, PackedLinear):
            for name, parameter in list(module.named_parameters(recurse=False)):
                if parameter.is_floating_point():
                    setattr(module, name, nn.Parameter(parameter.float(), requires_grad=False))
