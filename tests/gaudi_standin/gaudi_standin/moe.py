"""torch.ops.hpu.mixture_of_experts."""

import torch
from torch.nn import functional

from gaudi_standin.dispatch import define_op

_ACTIVATIONS = {"silu": functional.silu, "gelu": functional.gelu, "relu": functional.relu}


def _check(hidden, routing, router_weights, weight_lists, activation, expert_count):
    if activation not in _ACTIVATIONS:
        raise RuntimeError(f"mixture_of_experts has no activation {activation!r}")
    if hidden.dim() != 2:
        raise RuntimeError(f"hidden_states must be 2-D [tokens, hidden], not {tuple(hidden.shape)}")
    if routing.dim() != 2 or routing.shape != router_weights.shape or len(routing) != len(hidden):
        raise RuntimeError("expert_routing_table and router_weights must both be [tokens, k]")
    if routing.is_floating_point():
        raise RuntimeError("expert_routing_table must hold integer expert ids")
    for weights in weight_lists:
        if len(weights) != expert_count:
            raise RuntimeError(f"experts_min and experts_max span {expert_count} experts, not {len(weights)}")
        if any(weight.dim() != 2 for weight in weights):
            raise RuntimeError("each expert's weight must be 2-D")
        if any(tensor.dtype != hidden.dtype for tensor in (router_weights, *weights)):
            raise RuntimeError(f"mixture_of_experts got mixed dtypes with {hidden.dtype} activations")


def _mix(hidden, routing, router_weights, gates, ups, downs, permuted, activation, first, last):
    _check(hidden, routing, router_weights, (gates, ups, downs), activation, last - first + 1)
    project = functional.linear if permuted else torch.matmul
    total = torch.zeros(hidden.shape, dtype=torch.float32)
    for expert in routing.unique().tolist():
        if first <= expert <= last:
            tokens, choices = (routing == expert).nonzero(as_tuple=True)
            rows, local = hidden[tokens], expert - first
            inner = _ACTIVATIONS[activation](project(rows, gates[local])) * project(rows, ups[local])
            total.index_add_(0, tokens, project(inner, downs[local]).float() * router_weights[tokens, choices, None])
    return total.to(hidden.dtype)


def _mix_fused(hidden, routing, router_weights, gates_and_ups, downs, permuted, *rest):
    halves = [weight.chunk(2, dim=0 if permuted else 1) for weight in gates_and_ups]
    gates, ups = [gate for gate, _ in halves], [up for _, up in halves]
    return _mix(hidden, routing, router_weights, gates, ups, downs, permuted, *rest)


for _overload, _weights, _kernel in (
    ("", "Tensor[] w1, Tensor[] w2, Tensor[] w3", _mix),
    (".fused_weights", "Tensor[] w12, Tensor[] w3", _mix_fused),
):
    define_op(
        f"mixture_of_experts{_overload}(Tensor hidden_states, Tensor expert_routing_table, Tensor router_weights, "
        f"{_weights}, bool permuted_weights, str activation, int experts_min, int experts_max) -> Tensor",
        _kernel,
        lambda hidden, *rest: hidden.new_empty(hidden.shape),
    )
