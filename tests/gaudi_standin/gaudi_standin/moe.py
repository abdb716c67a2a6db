"""torch.ops.hpu.mixture_of_experts.

- Its GELU is the tanh form. `bias_fused_weights` reads gate and up from alternating rows, and is absent from release
  1.19 (vllm-gaudi's extension/ops.py; a later bridge's mixture_of_experts.cpp).
- What plain eager mode gets wrong is from the loop over the experts in habana_eager/ops/mixture_of_experts.cpp.
- `fp8_measurement`, `fp8` and `fp8_scalars` are modelled on how Neural Compressor calls them.
- `fp8_blockwise`, `fp8_dynamic` and the two MXFP4 forms follow a later bridge's source and
  test_hpu_mixture_of_experts.py. That they start at releases 1.22 and 1.24 is a guess. They are charged the stored
  bytes of the chosen experts. Intel's tests say that the op widens MXFP4 weights before each product, and whether that
  copy stays on the chip is unknown.
"""

from functools import partial

import torch
from torch.nn import functional

from gaudi_standin import costs, four_bit, fp8, settings, weightless
from gaudi_standin.dispatch import define_op
from gaudi_standin.execution import state

_ACTIVATIONS = {"silu": functional.silu, "gelu": partial(functional.gelu, approximate="tanh"), "relu": functional.relu}
_CLAMPED_DEFAULTS = (0, 0, 1.702, 7.0)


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


def _check_plain_eager(routing, first, last, inner_scales=()):
    """Outside a graph the bridge loops over the experts itself, and gets these wrong without an error."""
    if settings.LAZY or state.compiled_options is not None:
        return
    if first > 0 or (routing > last).any():
        raise RuntimeError("in plain eager mode, mixture_of_experts ignores experts_min and experts_max")
    if any(scale != 1 for scale in inner_scales):
        raise RuntimeError("in plain eager mode, mixture_of_experts never undoes an expert's inner scale")


def _mix(hidden, routing, router_weights, gates, ups, downs, permuted, activation, first, last, on_inner=None):
    """`on_inner(expert, values)` sees, and may change, what enters an expert's last product."""
    _check(hidden, routing, router_weights, (gates, ups, downs), activation, last - first + 1)
    _check_plain_eager(routing, first, last)
    project = functional.linear if permuted else torch.matmul
    total = torch.zeros(hidden.shape, dtype=torch.float32)
    for expert in routing.unique().tolist():
        if first <= expert <= last:
            tokens, choices = (routing == expert).nonzero(as_tuple=True)
            rows, local = hidden[tokens], expert - first
            inner = _ACTIVATIONS[activation](project(rows, gates[local])) * project(rows, ups[local])
            inner = on_inner(local, inner) if on_inner else inner
            total.index_add_(0, tokens, project(inner, downs[local]).float() * router_weights[tokens, choices, None])
    return total.to(hidden.dtype)


def _mix_fused(hidden, routing, router_weights, gates_and_ups, downs, permuted, *rest):
    halves = [weight.chunk(2, dim=0 if permuted else 1) for weight in gates_and_ups]
    gates, ups = [gate for gate, _ in halves], [up for _, up in halves]
    return _mix(hidden, routing, router_weights, gates, ups, downs, permuted, *rest)


def _mix_clamped(hidden, routing, router_weights, pairs, downs, pair_biases, down_biases, permuted, first, last, *rest):
    """gpt-oss's experts. Gate and up take turns in `pairs`."""
    _chunk_size, _total_experts, alpha, limit = (*rest, *_CLAMPED_DEFAULTS[len(rest) :])
    _check(hidden, routing, router_weights, (pairs, downs), "silu", last - first + 1)
    _check_plain_eager(routing, first, last)
    for biases in (pair_biases, down_biases):
        if len(biases) != len(pairs) or any(bias.dim() != 1 or bias.dtype != hidden.dtype for bias in biases):
            raise RuntimeError("each expert needs both biases, 1-D and in the dtype of the activations")
    project = functional.linear if permuted else torch.matmul
    total = torch.zeros(hidden.shape, dtype=torch.float32)
    for local, expert in enumerate(range(first, last + 1)):
        tokens, choices = (routing == expert).nonzero(as_tuple=True)
        both = project(hidden[tokens], pairs[local]) + pair_biases[local]
        gate, up = both[:, 0::2].clamp(max=limit), both[:, 1::2].clamp(-limit, limit)
        output = project(gate * torch.sigmoid(alpha * gate) * (up + 1), downs[local]) + down_biases[local]
        total.index_add_(0, tokens, output.float() * router_weights[tokens, choices, None])
    return total.to(hidden.dtype)


def _measure(hidden, routing, router_weights, gates, ups, downs, permuted, activation, first, last, measuring):
    largest = torch.zeros(len(gates))  # an expert without a token keeps 0

    def observe(expert, inner):
        largest[expert] = inner.abs().max() if measuring else 0
        return inner

    return _mix(hidden, routing, router_weights, gates, ups, downs, permuted, activation, first, last, observe), largest


def _mix_fp8(hidden, routing, router_weights, gates, ups, downs, hidden_scale, inner_scales, *rest):
    *weight_scales, permuted, activation, first, last = rest
    if any(len(scales) != len(gates) for scales in (inner_scales, *weight_scales)):
        raise RuntimeError("mixture_of_experts needs one scale of each kind for every expert")
    _check_plain_eager(routing, first, last, inner_scales)

    def widen(weight, scale):  # a scale may be one per output channel
        return fp8.scaled(fp8.decode(weight), scale, (-1, 1) if permuted else None)

    def round_inner(expert, inner):
        return fp8.decode(fp8.encode(inner / inner_scales[expert], hidden.dtype)) * inner_scales[expert]

    weights = [list(map(widen, *pair)) for pair in zip((gates, ups, downs), weight_scales, strict=True)]
    tokens = fp8.scaled(fp8.decode(hidden), hidden_scale)
    mixed = _mix(tokens, routing, router_weights.float(), *weights, permuted, activation, first, last, round_inner)
    return mixed.to(router_weights.dtype)


def _mix_fp8_dynamic(hidden, routing, router_weights, gates, ups, downs, token_scales, *rest):
    """Each token has a scale, and the op finds another for what enters the last product."""
    *weight_scales, permuted, activation, first, last = rest
    _require_graph("fp8_dynamic", "never undoes the inner scales")
    if token_scales.shape not in ((), (len(hidden),), (len(hidden), 1)):
        raise RuntimeError("d_scale_hidden_states must be one number, or one for each token")

    def widen(weight, scale):
        outputs = weight.shape[0 if permuted else 1]
        if scale.shape not in ((), (outputs,), (1, outputs)):
            raise RuntimeError("a weight's scale must be one number, or one for each output")
        return fp8.scaled(fp8.decode(weight), scale, (-1, 1) if permuted else None)

    def round_inner(expert, inner):
        scales = (inner.abs().amax(1, keepdim=True) + 1e-8) / fp8.LARGEST[hidden.dtype]
        return fp8.decode(fp8.encode(inner / scales, hidden.dtype)) * scales

    weights = _widened(widen, (gates, ups, downs), weight_scales, router_weights)
    tokens = fp8.scaled(fp8.decode(hidden), token_scales, (-1, 1))
    mixed = _mix(tokens, routing, router_weights.float(), *weights, permuted, activation, first, last, round_inner)
    return mixed.to(router_weights.dtype)


def _mix_fp8_blocks(hidden, routing, router_weights, gates, ups, downs, *rest):
    """Activations stay in bfloat16. The last block on either axis may be short."""
    *weight_scales, block, permuted, activation, first, last = rest

    def widen(weight, scale):
        rows, columns = weight.shape
        if scale.dtype != torch.bfloat16 or scale.shape != (-(-rows // block), -(-columns // block)):
            raise RuntimeError(f"a weight needs a bfloat16 scale for each block of {block} x {block}")
        spread = scale.repeat_interleave(block, 0).repeat_interleave(block, 1)[:rows, :columns]
        return fp8.decode(weight).bfloat16() * spread

    weights = _widened(widen, (gates, ups, downs), weight_scales, hidden)
    return _mix(hidden, routing, router_weights, *weights, permuted, activation, first, last)


def _mix_mxfp4(hidden, routing, router_weights, gates, ups, downs, *rest):
    *weight_scales, block, permuted, activation, first, last, is_fp4 = rest
    _check_mxfp4(block, permuted, is_fp4)
    weights = _widened(four_bit.from_mxfp4, (gates, ups, downs), weight_scales, hidden)
    return _mix(hidden, routing, router_weights, *weights, permuted, activation, first, last)


def _mix_clamped_mxfp4(hidden, routing, router_weights, pairs, downs, pair_biases, down_biases, *rest):
    pair_scales, down_scales, block, permuted, first, last, is_fp4, *optional = rest
    _check_mxfp4(block, permuted, is_fp4)
    weights = _widened(four_bit.from_mxfp4, (pairs, downs), (pair_scales, down_scales), hidden)
    biases = (pair_biases, down_biases)
    return _mix_clamped(hidden, routing, router_weights, *weights, *biases, permuted, first, last, *optional)


def _check_mxfp4(block, permuted, is_fp4):
    _require_graph("mxfp4", "does not exist")
    if (block, permuted, is_fp4) != (32, True, True):
        raise RuntimeError("MXFP4 experts need block_size=32, permuted_weights=True and is_fp4=True")


def _require_graph(form, fault):
    if not settings.LAZY and state.compiled_options is None:
        raise RuntimeError(f"in plain eager mode, mixture_of_experts.{form} {fault}")


def _widened(widen, weight_lists, scale_lists, activations):
    if activations.dtype != torch.bfloat16:
        raise RuntimeError(f"this form of mixture_of_experts is known only for bfloat16, not {activations.dtype}")
    lists = zip(weight_lists, scale_lists, strict=True)
    return [[widen(*pair) for pair in zip(weights, scales, strict=True)] for weights, scales in lists]


def _cost(first_at, weight_lists, values_per_element=1):
    """The rule for a form of the op that has `experts_min` at `first_at`, and so many lists of matrices.

    Each list among the arguments has an entry for each expert, and only the entries of chosen experts are read.
    Packed weights hold several values in an element.
    """

    def rule(call):
        lists = [value for value in call.args if isinstance(value, list)]
        first, count = call.args[first_at], len(lists[0])
        expert_bytes = costs.total_size([entries[0] for entries in lists])
        expert_flops = 2 * values_per_element * sum(entries[0].numel() for entries in lists[:weight_lists])

        def of_chosen(host_args):
            experts, choices = _chosen(host_args[1], first, count)
            return costs.Cost(round(experts * expert_bytes), round(choices * expert_flops))

        others = [value for value in call.args if not isinstance(value, list)]
        return costs.Cost(costs.total_size([others, call.outputs]), by_values=of_chosen)

    return rule


def _chosen(routing, first, count):
    """How many of the `count` experts from `first` on were chosen, and how often in all."""
    if settings.WEIGHTLESS:
        return count * weightless.chosen_share(*routing.shape), routing.numel() * count / weightless.routing.experts
    own = [expert for expert in routing.flatten().tolist() if first <= expert < first + count]
    return len(set(own)), len(own)


_OPERANDS = "Tensor hidden_states, Tensor expert_routing_table, Tensor router_weights"
_WEIGHTS = "Tensor[] w1, Tensor[] w2, Tensor[] w3"
_SETTINGS = "bool permuted_weights, str activation, int experts_min, int experts_max"

define_op(
    f"mixture_of_experts.fp8_measurement({_OPERANDS}, {_WEIGHTS}, {_SETTINGS}, bool measurement_mode) "
    "-> (Tensor, Tensor)",
    _measure,
    lambda hidden, routing, router_weights, gates, *rest: (
        hidden.new_empty(hidden.shape),
        hidden.new_empty(len(gates), dtype=torch.float32),
    ),
    cost=_cost(first_at=8, weight_lists=3),
)
for _overload, _scale in (("fp8", "Tensor"), ("fp8_scalars", "float")):
    _lists = ", ".join(f"{_scale}[] d_scale_{name}" for name in ("intermediate_hidden_states", "w1", "w2", "w3"))
    define_op(
        f"mixture_of_experts.{_overload}({_OPERANDS}, {_WEIGHTS}, {_scale} d_scale_hidden_states, {_lists}, "
        f"{_SETTINGS}) -> Tensor",
        _mix_fp8,
        lambda hidden, routing, router_weights, *rest: router_weights.new_empty(hidden.shape),
        cost=_cost(first_at=13, weight_lists=3),
    )
for _overload, _weights, _kernel, _rule in (
    ("", _WEIGHTS, _mix, _cost(first_at=8, weight_lists=3)),
    (".fused_weights", "Tensor[] w12, Tensor[] w3", _mix_fused, _cost(first_at=7, weight_lists=2)),
):
    define_op(
        f"mixture_of_experts{_overload}({_OPERANDS}, {_weights}, {_SETTINGS}) -> Tensor",
        _kernel,
        lambda hidden, *rest: hidden.new_empty(hidden.shape),
        cost=_rule,
    )
if settings.RELEASE > (1, 19):
    define_op(
        f"mixture_of_experts.bias_fused_weights({_OPERANDS}, Tensor[] w12, Tensor[] w3, Tensor[] w12_bias, "
        "Tensor[] w3_bias, bool permuted_weights, int experts_min, int experts_max, int chunk_size=0, "
        "int total_experts=0, float alpha=1.702, float limit=7.0) -> Tensor",
        _mix_clamped,
        lambda hidden, *rest: hidden.new_empty(hidden.shape),
        cost=_cost(first_at=8, weight_lists=2),
    )

_SCALES = "Tensor[] d_scale_w1, Tensor[] d_scale_w2, Tensor[] d_scale_w3"
if settings.RELEASE >= (1, 22):
    define_op(
        f"mixture_of_experts.fp8_dynamic({_OPERANDS}, {_WEIGHTS}, Tensor d_scale_hidden_states, {_SCALES}, "
        f"{_SETTINGS}) -> Tensor",
        _mix_fp8_dynamic,
        lambda hidden, routing, router_weights, *rest: router_weights.new_empty(hidden.shape),
        cost=_cost(first_at=12, weight_lists=3),
    )
    define_op(
        f"mixture_of_experts.fp8_blockwise({_OPERANDS}, {_WEIGHTS}, {_SCALES}, int block_size, {_SETTINGS}) -> Tensor",
        _mix_fp8_blocks,
        lambda hidden, *rest: hidden.new_empty(hidden.shape),
        cost=_cost(first_at=12, weight_lists=3),
    )
if settings.RELEASE >= (1, 24):
    define_op(
        f"mixture_of_experts.mxfp4({_OPERANDS}, {_WEIGHTS}, {_SCALES}, int block_size, {_SETTINGS}, bool is_fp4) "
        "-> Tensor",
        _mix_mxfp4,
        lambda hidden, *rest: hidden.new_empty(hidden.shape),
        cost=_cost(first_at=12, weight_lists=3, values_per_element=2),
    )
    define_op(
        f"mixture_of_experts.bias_mxfp4_fused_weights({_OPERANDS}, Tensor[] w12, Tensor[] w3, Tensor[] w12_bias, "
        "Tensor[] w3_bias, Tensor[] d_scale_w12, Tensor[] d_scale_w3, int block_size, bool permuted_weights, "
        "int experts_min, int experts_max, bool is_fp4, int chunk_size=0, int total_experts=0, float alpha=1.702, "
        "float limit=7.0) -> Tensor",
        _mix_clamped_mxfp4,
        lambda hidden, *rest: hidden.new_empty(hidden.shape),
        cost=_cost(first_at=11, weight_lists=2, values_per_element=2),
    )
