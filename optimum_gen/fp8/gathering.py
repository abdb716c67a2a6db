"""Experts that Neural Compressor has quantized as plain linear layers, in stacks from which Gaudi gathers."""

from typing import Any

import torch
from torch import Tensor

from optimum_gen.devices.hpu.stacked_experts import LayerStack


class Fp8Stack(LayerStack):
    """Repeats the patched layers' arithmetic on the codes [I, O], so no weight is widened."""

    def __init__(self, layers: list[Any]) -> None:
        super().__init__(layers)
        self._is_dynamic = layers[0].is_dynamic_quantization
        scales = {"weight_scales": [layer.scale_weight for layer in layers]}
        if not self._is_dynamic:
            scales["input_scales"] = [layer.scale_input for layer in layers]
            scales["input_factors"] = [layer.quant_input.scale_inv for layer in layers]
        for name, values in scales.items():
            # A scale is a number, a tensor on the host or one on the card, as the config's scale_format says.
            on_host = torch.stack([torch.as_tensor(value).detach().cpu().float().reshape(1, -1) for value in values])
            self.tensors[name] = on_host.to(layers[0].weight.device)

    def product(self, hidden: Tensor, stored: dict[str, Tensor]) -> Tensor:
        codes = stored["weight"]
        if self._is_dynamic:
            rounded, input_scales = self.first.quant_input(hidden)
        else:
            scaled, input_scales = hidden.float() * stored["input_factors"], stored["input_scales"]
            rounded = torch.ops.hpu.cast_to_fp8_v2(scaled, None, False, False, codes.dtype)[0]
        product = torch.ops.hpu.fp8_gemm_v2(rounded, False, codes, False, None, torch.float32)
        return (product * input_scales * stored["weight_scales"]).to(hidden.dtype)
