"""How a block's experts run on Gaudi, which is settled while the model loads.

The best way is a form of the fused operator that reads the weights as they are stored. Where there is none, the
experts are stacked, and a step of few tokens gathers those that it needs.
"""

import itertools
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from optimum_gen.devices.hpu.expert_operators import (
    FOR_CODES,
    FOR_PLAIN_WEIGHTS,
    ExpertOperator,
    Experts,
    has_quantized_layers,
)
from optimum_gen.devices.hpu.operators import FP8_TOLERANCE, Operators
from optimum_gen.devices.hpu.quantized import plain_weight
from optimum_gen.devices.hpu.stacked_experts import StackedExperts

PROVEN_EXPERTS = 2  # of a block, through which an operator is compared with plain ops


class Arrangement(NamedTuple):
    """What `arrange_experts` leaves on a block. With both, the operator takes the steps of many tokens."""

    operator: ExpertOperator | None
    stack: StackedExperts | None


def arrange_experts(block: Any, dtype: torch.dtype, operators: Operators, in_graphs: bool) -> None:
    """Choose an operator for `block` and lay its experts out. `in_graphs` is whether steps are lazy or compiled."""
    experts, chosen = Experts.of(block), None
    for operator in (*FOR_CODES, *FOR_PLAIN_WEIGHTS) if in_graphs else ():
        if _is_usable(operator, experts, dtype, operators):
            arranged = operator.arranged(experts)
            if _prove(operator, arranged, experts, block, operators):
                experts, chosen = arranged, operator
                break
    for index, expert in enumerate(experts.modules, experts.first):
        block.experts[index] = expert

    reads_in_place = chosen in FOR_CODES or (chosen is not None and not has_quantized_layers(experts))
    can_stack = not reads_in_place and StackedExperts.can_hold(experts.modules)
    stack = StackedExperts(experts.modules, experts.first, dtype) if can_stack else None
    block.arrangement = Arrangement(chosen, stack)


def mix_experts(
    block: Any, hidden: Tensor, routing: Tensor, weights: Tensor, operators: Operators, in_graph: bool
) -> Tensor | None:
    """As `Kernels.experts`. None if the experts can only be called one by one."""
    if block.arrangement is None:
        operator, stack = _operator_for_loose_layers(block, hidden.dtype, operators), None
    else:
        operator, stack = block.arrangement
    if stack is not None and stack.is_worth_gathering(routing):
        return stack.mix_chosen(hidden, routing, weights)
    if operator is not None and in_graph:
        return operator.mix(Experts.of(block), hidden, routing, weights)
    return None if stack is None else stack.mix_all(hidden, routing, weights)


def _operator_for_loose_layers(block: Any, dtype: torch.dtype, operators: Operators) -> ExpertOperator | None:
    """For a block that was not arranged, since Neural Compressor patches its layers or they are streamed."""
    experts = Experts.of(block)
    for operator in FOR_PLAIN_WEIGHTS:
        if _is_usable(operator, experts, dtype, operators):
            return operator
    return None


def _is_usable(operator: ExpertOperator, experts: Experts, dtype: torch.dtype, operators: Operators) -> bool:
    return operator.exists and operators.allows(operator.name) and operator.takes(experts, dtype)


def _prove(operator: ExpertOperator, arranged: Experts, original: Experts, block: Any, operators: Operators) -> bool:
    """Whether `operator` agrees with plain ops on the first experts, and skips the id that follows theirs."""
    arranged, original = (each._replace(modules=each.modules[:PROVEN_EXPERTS]) for each in (arranged, original))
    ids = {(original.first + offset) % block.num_experts for offset in range(len(original.modules) + 1)}
    routing = torch.tensor(list(itertools.permutations(sorted(ids), min(len(ids), 2))))

    def make_inputs(random: Any) -> tuple[Tensor, ...]:
        return random(len(routing), block.mixture.hidden_size), routing, random(*routing.shape).sigmoid()

    layouts = tuple((type(layer), layer.out_features, layer.in_features) for layer in original.layers())
    sizes = (layouts, original.activation, original.first)
    tolerance = 2 * FP8_TOLERANCE if operator.rounds_inputs else None  # before each of two products
    fused, plain = partial(operator.mix, arranged), partial(_mix_on_host, original)
    return operators.prove(operator.name, sizes, fused, plain, make_inputs, tolerance)


def _mix_on_host(experts: Experts, hidden: Tensor, routing: Tensor, weights: Tensor) -> Tensor:
    def multiply(inputs: Tensor, layer: Any) -> Tensor:
        bias = None if layer.bias is None else layer.bias.cpu().float()
        return F.linear(inputs, plain_weight(layer, torch.float32).cpu().float(), bias)

    total = torch.zeros_like(hidden)
    for index, expert in enumerate(experts.modules, experts.first):
        inner = expert.activate(multiply(hidden, expert.w1), multiply(hidden, expert.w3))
        total += multiply(inner, expert.w2) * (weights * (routing == index)).sum(-1, keepdim=True)
    return total
