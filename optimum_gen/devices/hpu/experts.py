"""How a block's experts run on Gaudi, which is settled while the model loads.

The best way is a form of the fused operator that reads the weights as they are stored. Where there is none, the
experts are stacked, and a step of few tokens gathers those that it needs.
"""

import copy
import itertools
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from optimum_gen.devices.hpu.expert_operators import (
    CLAMPED,
    FOR_CODES,
    PLAIN,
    ExpertOperator,
    Experts,
    has_quantized_layers,
)
from optimum_gen.devices.hpu.operators import FP8_TOLERANCE, Operators
from optimum_gen.devices.hpu.quantized import plain_weight
from optimum_gen.devices.hpu.stacked_experts import PROJECTIONS, Arrangement, StackedExperts

PROVEN_EXPERTS = 2  # of a block, through which an operator is compared with plain ops


def arrange_experts(block: Any, dtype: torch.dtype, operators: Operators, in_graphs: bool, keeps_layers: bool) -> None:
    """Choose an operator for `block` and lay its experts out.

    `in_graphs` is whether steps are lazy or compiled. With `keeps_layers`, no expert's layers are merged into one.
    """
    experts, chosen = Experts.of(block), None
    candidates = (PLAIN,) if keeps_layers else (*FOR_CODES, PLAIN, CLAMPED)
    for operator in candidates if in_graphs else ():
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
    if block.arrangement is None:  # its layers are being measured, or its weights are streamed
        is_usable = in_graph and _is_usable(PLAIN, Experts.of(block), hidden.dtype, operators)
        return PLAIN.mix(Experts.of(block), hidden, routing, weights) if is_usable else None
    operator, stack = block.arrangement
    if stack is not None and stack.is_worth_gathering(routing):
        return stack.mix_chosen(hidden, routing, weights)
    if operator is not None and in_graph:
        return operator.mix(Experts.of(block), hidden, routing, weights)
    return None if stack is None else stack.mix_all(hidden, routing, weights)


def prove_without_weights(block: Any, dtype: torch.dtype, operators: Operators) -> None:
    """Compare the plain form at the widths of a block whose weights are not on the card, through random experts."""
    experts = Experts.of(block)
    if _is_usable(PLAIN, experts, dtype, operators):
        generator = torch.Generator().manual_seed(0)
        modules = [_random_like(expert, dtype, generator) for expert in experts.modules[:PROVEN_EXPERTS]]
        experts = experts._replace(modules=modules)
        _prove(PLAIN, experts, experts, block, operators)


def _random_like(expert: Any, dtype: torch.dtype, generator: torch.Generator) -> nn.Module:
    twin = copy.copy(expert)
    twin._modules = dict(expert._modules)
    for name in PROJECTIONS:
        outputs, inputs = getattr(expert, name).weight.shape
        weight = torch.randn(outputs, inputs, generator=generator) / inputs**0.5
        layer = nn.Linear(inputs, outputs, bias=False, device="meta")
        layer.weight = nn.Parameter(weight.to(dtype).to("hpu"), requires_grad=False)
        setattr(twin, name, layer)
    return twin


def _is_usable(operator: ExpertOperator, experts: Experts, dtype: torch.dtype, operators: Operators) -> bool:
    return operator.exists and operators.allows(operator.name) and operator.takes(experts, dtype)


def _prove(operator: ExpertOperator, arranged: Experts, original: Experts, block: Any, operators: Operators) -> bool:
    """Whether `operator` agrees with plain ops on the first experts, and skips the id that follows theirs."""
    arranged, original = (each._replace(modules=each.modules[:PROVEN_EXPERTS]) for each in (arranged, original))
    ids = {(original.first + offset) % block.num_experts for offset in range(len(original.modules) + 1)}
    routing = torch.tensor(list(itertools.permutations(sorted(ids), min(len(ids), 2))))

    def make_inputs(random: Any) -> tuple[Tensor, ...]:
        return random(len(routing), block.mixture.hidden_size), routing, random(*routing.shape).sigmoid()

    layouts = tuple((type(layer).__name__, layer.out_features, layer.in_features) for layer in original.layers())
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
