"""The forms of Gaudi's `mixture_of_experts`, which runs each expert on the tokens that chose it.

It takes lists of weights, not layers. Its w1, w2 and w3 are gate, up and down, where ours are gate, down and up.
"""

import copy
import math
from abc import ABC, abstractmethod
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from optimum_gen.devices.hpu import FUSED_ACTIVATIONS
from optimum_gen.devices.hpu.quantized import (
    E4M3,
    FP8_BLOCK,
    MXFP4_BLOCK,
    BlockFp8Linear,
    Fp8Linear,
    Mxfp4Linear,
    is_quantized,
    plain_weight,
)
from optimum_gen.devices.hpu.stacked_experts import PROJECTIONS, WIDENED_AT_ONCE
from optimum_gen.devices.overwriting import Writer, overwrite_part
from optimum_gen.devices.quantized import DequantizingLinear

SMALLEST_FP8_BLOCK = 32  # Intel tests none much smaller


class Experts(NamedTuple):
    """Some experts of a block, whose ids start at `first`."""

    modules: list[Any]
    first: int
    activation: str

    @classmethod
    def of(cls, block: Any) -> "Experts":
        own = [block.experts[index] for index in range(block.experts_min, block.experts_max + 1)]
        return cls(own, block.experts_min, block.activation)

    def layers(self) -> list[Any]:
        names = ("gate_up", "w2") if isinstance(self.modules[0], PairedExpert) else PROJECTIONS
        return [getattr(expert, name) for expert in self.modules for name in names]

    def lists(self, name: str) -> list[list[Tensor]]:
        """That tensor of every gate, of every up and of every down layer."""
        return [[getattr(getattr(expert, layer), name) for expert in self.modules] for layer in PROJECTIONS]

    def ids(self) -> dict[str, int]:
        return {"experts_min": self.first, "experts_max": self.first + len(self.modules) - 1}


class PairedExpert(nn.Module):
    """A clamped expert as the operator reads it: the rows of gate and up take turns in one layer."""

    def __init__(self, expert: Any) -> None:
        super().__init__()
        self.w2, self.clamp = expert.w2, expert.clamp
        gate, up = expert.w1, expert.w3
        self.gate_up = copy.copy(gate)
        self.gate_up._parameters, self.gate_up._buffers = dict(gate._parameters), dict(gate._buffers)
        self.gate_up.out_features *= 2
        for name, tensor in gate.named_parameters():
            both = _in_turns(tensor, getattr(up, name)).clone()  # an update can write in place only on a base tensor
            setattr(self.gate_up, name, nn.Parameter(both, requires_grad=False))
        for name, tensor in gate.named_buffers():
            setattr(self.gate_up, name, _in_turns(tensor, getattr(up, name)))

    def forward(self, hidden: Tensor) -> Tensor:
        both = self.gate_up(hidden)
        return self.w2(self.clamp.activate(both[..., ::2], both[..., 1::2]))

    def weight_writer(self, name: str) -> Writer | None:
        layer, _, attribute = name.partition(".")
        if layer == "w2":
            return None
        both = getattr(self.gate_up, attribute)
        return partial(overwrite_part, both, 0, range(0 if layer == "w1" else 1, len(both), 2))


def _in_turns(gate: Tensor, up: Tensor) -> Tensor:
    return torch.stack((gate, up), dim=1).flatten(0, 1)


class ExpertOperator(ABC):
    """One form. It is right only inside a graph: elsewhere the bridge ignores which ids it was given."""

    form: str  # its name among the overloads
    is_clamped = False  # it has gpt-oss's activation and biases
    rounds_inputs = False  # to FP8

    def __init__(self) -> None:
        self.name = "mixture_of_experts" if self.form == "default" else f"mixture_of_experts.{self.form}"
        self.exists = hasattr(getattr(torch.ops.hpu, "mixture_of_experts", None), self.form)

    def takes(self, experts: Experts, dtype: torch.dtype) -> bool:
        expert = experts.modules[0]
        if self.is_clamped != (expert.clamp is not None):
            return False
        if not self.is_clamped and not hasattr(expert, "w3"):  # every form has a gate
            return False
        layers = experts.layers()
        if not all(self._takes_layer(layer, dtype) and getattr(layer, "order", None) is None for layer in layers):
            return False
        if self.is_clamped:
            return layers[0].bias is not None
        return experts.activation in FUSED_ACTIVATIONS and all(layer.bias is None for layer in layers)

    def arranged(self, experts: Experts) -> Experts:
        """The same experts, laid out once as this form reads them. Those given stay usable."""
        return experts

    @abstractmethod
    def mix(self, experts: Experts, hidden: Tensor, routing: Tensor, weights: Tensor) -> Tensor:
        """As `Kernels.experts`."""

    @abstractmethod
    def _takes_layer(self, layer: Any, dtype: torch.dtype) -> bool: ...


class Plain(ExpertOperator):
    """Takes plain weights. Quantized experts are all widened for it, a few at a time."""

    form = "default"

    def _takes_layer(self, layer: Any, dtype: torch.dtype) -> bool:
        return type(layer) is nn.Linear or is_quantized(layer)  # it would pass by an observer or an adapter

    def mix(self, experts: Experts, hidden: Tensor, routing: Tensor, weights: Tensor) -> Tensor:
        count = len(experts.modules)
        at_once = WIDENED_AT_ONCE if has_quantized_layers(experts) else count
        parts = []
        for start in range(0, count, at_once):
            some = Experts(experts.modules[start : start + at_once], experts.first + start, experts.activation)
            parts.append(self._call(some, hidden, routing, weights))
        return sum(parts[1:], parts[0])

    def _call(self, experts: Experts, hidden: Tensor, routing: Tensor, weights: Tensor) -> Tensor:
        matrices = [
            [plain_weight(getattr(each, name), hidden.dtype) for each in experts.modules] for name in PROJECTIONS
        ]
        return torch.ops.hpu.mixture_of_experts(hidden, routing, weights, *matrices, **_settings(experts))


class Clamped(Plain):
    form = "bias_fused_weights"
    is_clamped = True

    def arranged(self, experts: Experts) -> Experts:
        return experts if has_quantized_layers(experts) else _paired(experts)

    def _call(self, experts: Experts, hidden: Tensor, routing: Tensor, weights: Tensor) -> Tensor:
        pairs = [self._gate_and_up(expert, hidden.dtype) for expert in experts.modules]
        return torch.ops.hpu.mixture_of_experts.bias_fused_weights(
            hidden_states=hidden,
            expert_routing_table=routing,
            router_weights=weights,
            w12=[weight for weight, _ in pairs],
            w3=[plain_weight(expert.w2, hidden.dtype) for expert in experts.modules],
            w12_bias=[bias for _, bias in pairs],
            w3_bias=_down_biases(experts, hidden),
            **_clamped_settings(experts),
        )

    def _gate_and_up(self, expert: Any, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        if isinstance(expert, PairedExpert):
            return plain_weight(expert.gate_up, dtype), expert.gate_up.bias
        weight = _in_turns(plain_weight(expert.w1, dtype), plain_weight(expert.w3, dtype))
        return weight, _in_turns(expert.w1.bias, expert.w3.bias)


class Fp8InBlocks(ExpertOperator):
    """FP8 weights with a scale for each square block. Activations are not rounded."""

    form = "fp8_blockwise"

    def _takes_layer(self, layer: Any, dtype: torch.dtype) -> bool:
        if isinstance(layer, DequantizingLinear):
            is_fp8 = layer.codes.dtype == E4M3 and isinstance(layer.zeros, int) and layer.zeros == 0
        else:
            is_fp8 = type(layer) in (Fp8Linear, BlockFp8Linear)
        return is_fp8 and dtype == torch.bfloat16

    def takes(self, experts: Experts, dtype: torch.dtype) -> bool:
        return super().takes(experts, dtype) and self._block_size(experts) >= SMALLEST_FP8_BLOCK

    def arranged(self, experts: Experts) -> Experts:
        size = self._block_size(experts)
        for layer in experts.layers():
            scales = layer.scale_grid()
            for axis, (length, block) in enumerate(self._axes(layer)):
                if block != size:
                    starts = torch.arange(0, length, size)
                    scales = scales.index_select(axis, (starts // block).to(scales.device))
            layer.block_size, layer.block_scales = size, scales.to(torch.bfloat16).contiguous()
        return experts

    def _block_size(self, experts: Experts) -> int:
        """The side of squares that each have one scale. Ranks may have cut the checkpoint's blocks along one axis."""
        blocks = {block for layer in experts.layers() for length, block in self._axes(layer) if block < length}
        return math.gcd(FP8_BLOCK, *blocks)

    def _axes(self, layer: Any) -> tuple[tuple[int, int], ...]:
        """The length of each axis of a weight, and of a block along it."""
        return (layer.out_features, layer.rows), (layer.in_features, layer.group)

    def mix(self, experts: Experts, hidden: Tensor, routing: Tensor, weights: Tensor) -> Tensor:
        tensors, size = (*experts.lists("codes"), *experts.lists("block_scales")), experts.modules[0].w1.block_size
        operator = torch.ops.hpu.mixture_of_experts.fp8_blockwise
        return operator(hidden, routing, weights, *tensors, size, **_settings(experts))


class Fp8ByOutput(ExpertOperator):
    """FP8 weights with a scale for each output. It rounds each token to FP8, so the checkpoint must ask for that."""

    form = "fp8_dynamic"
    rounds_inputs = True

    def _takes_layer(self, layer: Any, dtype: torch.dtype) -> bool:
        return type(layer) is Fp8Linear and layer.rounds_inputs

    def mix(self, experts: Experts, hidden: Tensor, routing: Tensor, weights: Tensor) -> Tensor:
        rounded, token_scales = experts.modules[0].w1.round_tokens(hidden)
        tensors = (*experts.lists("codes"), token_scales, *experts.lists("scales"))
        return torch.ops.hpu.mixture_of_experts.fp8_dynamic(rounded, routing, weights, *tensors, **_settings(experts))


class Mxfp4(ExpertOperator):
    """MXFP4 weights as checkpoints store them. Activations are not rounded."""

    form = "mxfp4"

    def _takes_layer(self, layer: Any, dtype: torch.dtype) -> bool:
        return isinstance(layer, Mxfp4Linear) and dtype == torch.bfloat16

    def mix(self, experts: Experts, hidden: Tensor, routing: Tensor, weights: Tensor) -> Tensor:
        tensors = (*experts.lists("codes"), *experts.lists("scales"))
        operator = torch.ops.hpu.mixture_of_experts.mxfp4
        return operator(hidden, routing, weights, *tensors, block_size=MXFP4_BLOCK, is_fp4=True, **_settings(experts))


class ClampedMxfp4(Mxfp4):
    form = "bias_mxfp4_fused_weights"
    is_clamped = True

    def arranged(self, experts: Experts) -> Experts:
        return _paired(experts)

    def mix(self, experts: Experts, hidden: Tensor, routing: Tensor, weights: Tensor) -> Tensor:
        pairs, downs = [each.gate_up for each in experts.modules], [each.w2 for each in experts.modules]
        return torch.ops.hpu.mixture_of_experts.bias_mxfp4_fused_weights(
            hidden,
            routing,
            weights,
            [layer.codes for layer in pairs],
            [layer.codes for layer in downs],
            [layer.bias for layer in pairs],
            _down_biases(experts, hidden),
            [layer.scales for layer in pairs],
            [layer.scales for layer in downs],
            block_size=MXFP4_BLOCK,
            is_fp4=True,
            **_clamped_settings(experts),
        )


FOR_CODES = (Fp8InBlocks(), Fp8ByOutput(), Mxfp4(), ClampedMxfp4())  # in the order of preference
PLAIN, CLAMPED = Plain(), Clamped()


def has_quantized_layers(experts: Experts) -> bool:
    return any(is_quantized(layer) for layer in experts.layers())


def _paired(experts: Experts) -> Experts:
    return Experts([PairedExpert(expert) for expert in experts.modules], experts.first, experts.activation)


def _settings(experts: Experts) -> dict[str, Any]:
    return {"permuted_weights": True, "activation": FUSED_ACTIVATIONS[experts.activation], **experts.ids()}


def _clamped_settings(experts: Experts) -> dict[str, Any]:
    clamp = experts.modules[0].clamp
    return {"permuted_weights": True, "alpha": clamp.slope, "limit": clamp.limit, **experts.ids()}


def _down_biases(experts: Experts, hidden: Tensor) -> list[Tensor]:
    """Of experts split by width, one rank adds the last bias. The operator is reported to take no tensor twice."""
    if experts.modules[0].w2.bias is None:
        return list(hidden.new_zeros(len(experts.modules), hidden.shape[1]).unbind())
    return [expert.w2.bias for expert in experts.modules]
