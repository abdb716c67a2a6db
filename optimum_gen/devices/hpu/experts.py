"""Gaudi's fused op for experts, which runs each on the tokens that chose it. It takes weights, not layers."""

from typing import Any

import torch
from torch import Tensor, nn

from optimum_gen.devices.hpu import FUSED_ACTIVATIONS
from optimum_gen.devices.hpu.quantized import GaudiLinear
from optimum_gen.devices.quantized import DequantizingLinear

WIDENED_AT_ONCE = 8  # quantized experts, for one call of the op
HAS_CLAMPED_FORM = hasattr(getattr(torch.ops.hpu, "mixture_of_experts", None), "bias_fused_weights")  # not in 1.19
# Users report that gpt-oss's form of the op hangs or returns about zero, and no card has shown it right for us.
TRUSTS_CLAMPED_FORM = False


class PairedExpert(nn.Module):
    """A clamped expert as the op reads it: the rows of gate and up take turns in one weight."""

    def __init__(self, expert: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self.w2, self.clamp = expert.w2, expert.clamp
        self.weight, self.bias = (nn.Parameter(each, requires_grad=False) for each in _gate_and_up(expert, dtype))

    def forward(self, hidden: Tensor) -> Tensor:
        both = nn.functional.linear(hidden, self.weight, self.bias)
        return self.w2(self.clamp.activate(both[..., ::2], both[..., 1::2]))


def pair_experts(block: Any, dtype: torch.dtype) -> None:
    """Saves doing it in every step. Quantized experts are paired as they are widened."""
    for index in block.experts_range:
        expert = block.experts[index]
        if expert.clamp is not None and can_fuse(block.activation, [expert]) and not _is_quantized([expert]):
            block.experts[index] = PairedExpert(expert, dtype)


def can_fuse(activation: str, experts: list[Any]) -> bool:
    """The op would pass by an observer, an adapter or a reordering of inputs. Only its clamped form has biases."""
    linears = _linears(experts)
    if not all(type(each) is nn.Linear or (_widens(each) and each.order is None) for each in linears):
        return False
    if experts[0].clamp is None:
        return activation in FUSED_ACTIVATIONS and all(each.bias is None for each in linears)
    has_biases = isinstance(experts[0], PairedExpert) or experts[0].w1.bias is not None
    return HAS_CLAMPED_FORM and TRUSTS_CLAMPED_FORM and has_biases


def fused_experts(
    activation: str, experts: list[Any], first: int, hidden: Tensor, routing: Tensor, weights: Tensor
) -> Tensor:
    """The sum over `experts`, whose ids start at `first`."""
    at_once, parts = WIDENED_AT_ONCE if _is_quantized(experts) else len(experts), []
    for start in range(0, len(experts), at_once):
        some = experts[start : start + at_once]
        common = {"hidden_states": hidden, "expert_routing_table": routing, "router_weights": weights}
        ids = {"experts_min": first + start, "experts_max": first + start + len(some) - 1}
        arguments = {**common, **ids, "permuted_weights": True}
        is_plain = some[0].clamp is None
        parts.append(_plain(some, hidden, activation, arguments) if is_plain else _clamped(some, hidden, arguments))
    return sum(parts[1:], parts[0])


def _plain(experts: list[Any], hidden: Tensor, activation: str, arguments: dict[str, Any]) -> Tensor:
    return torch.ops.hpu.mixture_of_experts(
        w1=[_weight(expert.w1, hidden.dtype) for expert in experts],
        w2=[_weight(expert.w3, hidden.dtype) for expert in experts],  # the op's order is gate, up, down
        w3=[_weight(expert.w2, hidden.dtype) for expert in experts],
        activation=FUSED_ACTIVATIONS[activation],
        **arguments,
    )


def _clamped(experts: list[Any], hidden: Tensor, arguments: dict[str, Any]) -> Tensor:
    pairs = [_gate_and_up(expert, hidden.dtype) for expert in experts]
    zeros = hidden.new_zeros(hidden.shape[1])  # of experts split by width, one rank adds the last bias
    return torch.ops.hpu.mixture_of_experts.bias_fused_weights(
        w12=[weight for weight, _ in pairs],
        w3=[_weight(expert.w2, hidden.dtype) for expert in experts],
        w12_bias=[bias for _, bias in pairs],
        w3_bias=[zeros if expert.w2.bias is None else expert.w2.bias for expert in experts],
        alpha=experts[0].clamp.slope,
        limit=experts[0].clamp.limit,
        **arguments,
    )


def _gate_and_up(expert: Any, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    if isinstance(expert, PairedExpert):
        return expert.weight, expert.bias
    weight = torch.stack((_weight(expert.w1, dtype), _weight(expert.w3, dtype)), dim=1).flatten(0, 1)
    return weight, torch.stack((expert.w1.bias, expert.w3.bias), dim=1).flatten()


def _linears(experts: list[Any]) -> list[Any]:
    return [getattr(expert, name) for expert in experts for name in ("w1", "w2", "w3") if hasattr(expert, name)]


def _widens(linear: nn.Module) -> bool:
    return isinstance(linear, (GaudiLinear, DequantizingLinear))  # torch 2.7 cannot compile a union


def _is_quantized(experts: list[Any]) -> bool:
    return any(map(_widens, _linears(experts)))


def _weight(linear: Any, dtype: torch.dtype) -> Tensor:
    if isinstance(linear, GaudiLinear):
        return linear.widen().T if linear.is_transposed else linear.widen()
    return linear.quantized().dequantize(dtype) if isinstance(linear, DequantizingLinear) else linear.weight
