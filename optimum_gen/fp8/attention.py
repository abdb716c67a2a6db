"""Scales for attention's two products, in a run that measured only the fused call."""

from torch import nn

from optimum_gen.fp8.config import QuantConfig
from optimum_gen.fp8.measurements import Maxima, Measurements

FUSED = "fused_scaled_dot_product_attention"
LARGEST_WEIGHT = 1.0  # of a softmax


def with_products(measurements: Measurements, model: nn.Module, config: QuantConfig) -> Measurements:
    """The measurements, with the products of each layer that has both forms. Their operands are the fused call's."""
    derived: Measurements = {}
    for path, module in model.named_modules():
        if not (hasattr(module, FUSED) and hasattr(module, "matmul_qk")):
            continue
        fused = measurements.get(f"{path}.{FUSED}")
        if fused is None or len(fused.inputs) != 3 or not config.selects(f"{path}.{FUSED}", "ModuleFusedSDPA"):
            continue
        queries, keys, values = fused.inputs
        derived[f"{path}.matmul_qk"] = Maxima((queries, keys))
        derived[f"{path}.matmul_av"] = Maxima((LARGEST_WEIGHT, values))
    return derived | measurements
