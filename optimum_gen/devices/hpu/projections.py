"""One product for queries, keys and values, and one for gate and up: four products a layer instead of seven."""

import copy
from typing import Any

from torch import nn

from optimum_gen.devices.hpu.operators import Operators
from optimum_gen.devices.hpu.proofs import prove_joined_product
from optimum_gen.devices.hpu.quantized import BlockFp8Linear, Fp8Linear, Nf4Linear, Uint4Linear
from optimum_gen.devices.joining import GATE_AND_UP, QUERY_KEY_VALUE, joinable, share_product
from optimum_gen.devices.stacking import stack_tensors

# For each class of layer that can be joined, the axis along which each of its tensors has the outputs.
OUTPUT_AXES: dict[type, dict[str, int]] = {
    nn.Linear: {"weight": 0},
    Fp8Linear: {"codes": 0, "scales": 0},
    BlockFp8Linear: {"codes": 0, "scales": 1},
    Uint4Linear: {"codes": 1, "scales": 1, "zeros": 1},
    Nf4Linear: {"codes": 0, "scales": 0},
}


def join_projections(module: nn.Module, operators: Operators) -> bool:
    """Join those of the module's own layers that allow it. Returns whether there were any."""
    has_joined = False
    for names in (GATE_AND_UP,) if _sums_between_projections(module) else (QUERY_KEY_VALUE, GATE_AND_UP):
        layers = joinable(module, names, list(OUTPUT_AXES))
        if layers and _have_one_layout(layers):
            joined = _joined(layers)
            if type(joined) is not nn.Linear:
                prove_joined_product(operators, joined, layers)
            share_product(layers, joined)
            has_joined = True
    return has_joined


def _sums_between_projections(attention: Any) -> bool:
    """A norm over all heads sums over the ranks. A graph would keep every layer's joined output across that cut."""
    weight = getattr(getattr(attention, "q_norm", None), "weight", None)
    if weight is None or not hasattr(attention, "own_heads"):
        return False
    return attention.own_heads.group.size > 1 and len(weight) == attention.qkv_heads[0] * attention.head_dim


def _have_one_layout(layers: list[Any]) -> bool:
    """Their groups and dtypes agree, and none reorders its inputs."""
    if any(getattr(layer, "order", None) is not None for layer in layers):
        return False
    for name, axis in OUTPUT_AXES[type(layers[0])].items():
        tensors = [getattr(layer, name) for layer in layers]
        if len({(each.dtype, each.shape[:axis], each.shape[axis + 1 :]) for each in tensors}) > 1:
            return False
    return True


def _joined(layers: list[Any]) -> nn.Module:
    """A layer of the same class, with the outputs of all."""
    joined = copy.copy(layers[0])
    # A module keeps its tensors and its hooks in containers. If shared, the first layer's hooks would run twice.
    for name, value in vars(layers[0]).items():
        if isinstance(value, dict | set):
            vars(joined)[name] = copy.copy(value)
    joined.out_features = sum(layer.out_features for layer in layers)
    axes = OUTPUT_AXES[type(joined)] | ({} if joined.bias is None else {"bias": 0})
    for name, axis in axes.items():
        stack = stack_tensors(layers, name, axis)
        setattr(joined, name, nn.Parameter(stack, requires_grad=False) if name in joined._parameters else stack)
    return joined
