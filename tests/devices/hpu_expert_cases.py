"""One block of experts, in every format. Runs on the stand-in, in a child process, in lazy mode and in eager mode."""

import contextlib
from dataclasses import replace
from functools import partial
from unittest import mock

import torch
from devices.hpu_quantized_cases import random_weight
from gaudi_standin import settings, stats
from torch import nn
from torch._dynamo.utils import counters

from optimum_gen.devices import open_device
from optimum_gen.devices.hpu import clearances, operators
from optimum_gen.devices.hpu.quantized import NF4_VALUES
from optimum_gen.devices.kernels import Kernels
from optimum_gen.layers.experts import Clamp
from optimum_gen.layers.moe import Mixture, MoeBlock
from optimum_gen.loading.formats import mxfp4
from optimum_gen.options import Options
from optimum_gen.parallel.group import Group

SIZE, WIDTH, TOP_K = 256, 128, 2


def random_mxfp4(outputs, inputs):
    weight = random_weight("int4", outputs, inputs, 32, table=mxfp4.VALUES)
    return replace(weight, scales=weight.scales.log2().round().exp2() * 2)


# How to make a weight, and the form of the operator that takes it in bfloat16.
FORMATS = {
    "plain": (None, "default"),
    "FP8 blocks": (partial(random_weight, "fp8", group=128, rows=128), "fp8_blockwise"),
    "FP8 blocks, cut": (partial(random_weight, "fp8", group=128, rows=64), "fp8_blockwise"),
    "FP8 with inputs": (partial(random_weight, "fp8", group=SIZE, rounds_inputs=True), "fp8_dynamic"),
    "FP8 weights alone": (partial(random_weight, "fp8", group=SIZE), "default"),
    "MXFP4": (random_mxfp4, "mxfp4"),
    "int8": (partial(random_weight, "int8", group=32), "default"),
    "int4": (partial(random_weight, "int4", group=32), "default"),
    "int4, reordered": (lambda *shape: random_weight("int4", *shape, 32, order=torch.randperm(shape[1])), None),
    "NF4": (partial(random_weight, "int4", group=64, table=torch.tensor(NF4_VALUES)), "default"),
}


def open_card(dtype="bfloat16", graphs=True):
    device = open_device(Options(device="hpu", dtype=dtype, use_hpu_graphs=graphs))
    device.operators.agree(Group())
    return device


@contextlib.contextmanager
def cleared():
    with contextlib.ExitStack() as stack:
        for name in clearances.GATED:
            stack.enter_context(clearances.on_trial(name))
        yield


def blocks(device, kind, experts=8, rank=0, ranks=1, is_clamped=False, adds_last_bias=True):
    """One on the card, and the same in float32 on the host."""
    torch.manual_seed(0)
    fields = {"clamp": Clamp(1.5, 1.702), "biased": True} if is_clamped else {}
    mixture = Mixture(
        layers=[0], experts=experts, top_k=TOP_K, hidden_size=SIZE, width=WIDTH, activation="silu", **fields
    )
    block, reference = (MoeBlock(mixture, each, rank, ranks) for each in (device.kernels, Kernels(Options())))
    make_weight = FORMATS[kind][0]
    for path, linear in list(reference.experts.named_modules()):
        if not isinstance(linear, nn.Linear):
            continue
        shape, has_bias = linear.weight.shape, is_clamped and (adds_last_bias or not path.endswith("w2"))
        bias = (torch.randn(shape[0]) / 3).to(device.dtype) if has_bias else None
        if make_weight is None:
            plain = (torch.randn(shape) / shape[1] ** 0.5).to(device.dtype)
            fill(block.experts.get_submodule(path), plain, bias, "hpu")
        else:
            weight = make_weight(*shape)
            plain = weight.widened(torch.float32)
            block.experts.set_submodule(path, device.quantized_linear(weight, bias))
        fill(linear, plain, bias, torch.float32)
    device.tune(block)
    return block, reference


def fill(linear, weight, bias, target):
    for name, tensor in (("weight", weight), ("bias", bias)):
        setattr(linear, name, None if tensor is None else nn.Parameter(tensor.to(target), requires_grad=False))


def form_of(block):
    return getattr(block.arrangement.operator, "form", None)


def check_step(device, block, reference, tokens):
    """Returns what the step counted."""
    routing = torch.rand(tokens, block.num_experts).topk(TOP_K).indices
    routing[0] = torch.tensor([block.experts_min, block.experts_min - 1]) % block.num_experts
    hidden, weights = torch.randn(tokens, SIZE).to(device.dtype), (torch.rand(tokens, TOP_K) + 0.2).to(device.dtype)
    expected = reference.call_dynamic_moe_op(hidden.float(), routing, weights.float())
    inputs = [each.to("hpu") for each in (hidden, routing, weights)]

    torch._dynamo.reset()
    counters.clear()
    step = device.capture(block.call_dynamic_moe_op) if device.captures else device.compile(block.call_dynamic_moe_op)
    with torch.no_grad():
        step(*inputs)
        with stats.counting() as added:
            result = step(*inputs)
    assert not added["cpu_fallbacks"] and not added["syncs"] and not counters["graph_break"], added

    most_error = 1e-5 if device.dtype == torch.float32 else 0.1 if form_of(block) == "fp8_dynamic" else 0.02
    assert ((result.cpu() - expected).norm(dim=-1) <= most_error * expected.norm(dim=-1)).all(), (tokens, block)
    return added


def case_experts_of_every_format_equal_their_dequantized_weights():
    device = open_card()
    for kind, (_, form) in FORMATS.items():
        block, reference = blocks(device, kind, experts=20 if settings.LAZY else 6, rank=1, ranks=2)
        assert form_of(block) == form, kind
        for tokens in (1, 12) if block.arrangement.stack else (12,):
            check_step(device, block, reference, tokens)
    assert not device.operators.failures


def case_experts_are_exact_in_float32_without_graphs():
    device = open_card("float32", graphs=False)
    for kind in FORMATS:
        block, reference = blocks(device, kind, experts=18)
        for tokens in (1, 5, 12):
            check_step(device, block, reference, tokens)


def case_clamped_experts_are_gathered_until_their_operator_is_cleared():
    for kind, form in (("plain", "bias_fused_weights"), ("MXFP4", "bias_mxfp4_fused_weights")):
        for gates, expected in ((contextlib.nullcontext(), None), (cleared(), form)):
            with gates:
                device = open_card()
            for adds_last_bias in (True, False) if settings.LAZY else (False,):
                block, reference = blocks(device, kind, is_clamped=True, adds_last_bias=adds_last_bias)
                assert form_of(block) == expected
                for tokens in (1, 12):
                    check_step(device, block, reference, tokens)


def case_one_token_reads_no_more_with_more_experts():
    device = open_card(graphs=settings.LAZY)
    for kind, is_clamped in [*((kind, False) for kind in FORMATS), ("plain", True), ("MXFP4", True)]:
        few, many = (check_step(device, *blocks(device, kind, count, is_clamped=is_clamped), 1) for count in (8, 16))
        assert 0 < few["bytes_heavy"] == many["bytes_heavy"], kind


def case_a_gathered_expert_that_overflows_spoils_only_its_own_tokens():
    device = open_card("float32", graphs=False)
    block, _ = blocks(device, "plain", experts=24, rank=1, ranks=2, is_clamped=True)
    block.experts[12].w2.weight.fill_(torch.inf)
    for tokens in (2, 12):
        routing = torch.tensor([[12, 13]] + [[0, 13]] * (tokens - 1)).to("hpu")  # 0 is another rank's
        result = block.call_dynamic_moe_op(torch.ones(tokens, SIZE).to("hpu"), routing, (routing * 0 + 1).float())
        assert result.cpu().isfinite().all(-1).tolist() == [False] + [True] * (tokens - 1)


def case_a_wrong_form_of_the_operator_is_caught_at_load():
    def zeros(hidden, routing, weights, *rest, **settings):
        return weights.new_zeros(hidden.shape)

    for kind in ("FP8 blocks", "FP8 with inputs", "MXFP4") if settings.LAZY else ("MXFP4",):
        device, form = open_card(), FORMATS[kind][1]
        with (
            mock.patch.object(torch.ops.hpu.mixture_of_experts, form, zeros),
            mock.patch.object(operators, "PASSED", set()),
        ):
            block, reference = blocks(device, kind)
            assert list(device.operators.failures) == [f"mixture_of_experts.{form}"]
            check_step(device, block, reference, 1)
