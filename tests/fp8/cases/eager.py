"""FP8 on a stand-in Gaudi3 in eager mode, under torch.compile."""

import os
from unittest import mock

import torch
from fp8.workflow import (
    PARAMS,
    PROMPTS,
    check_quantized,
    config,
    inputs,
    measure,
    notices,
    quantized_parts,
    scratch_folder,
)
from pytest import approx, raises
from torch._dynamo.utils import counters

from optimum_gen import InputError, SamplingParams
from support.checker import tiny_model
from support.plain import Generator


@scratch_folder()
def case_compiled_layers_measure_and_quantize_as_plain_ones_do():
    model, prompts, options = tiny_model("mixtral"), PROMPTS[1:2], {"device": "hpu", "use_flash_attention": True}
    expected_tokens, expected_maxima = measure(model, prompts, **options), inputs()
    assert measure(model, prompts, torch_compile=True, **options) == expected_tokens
    assert inputs() == approx(expected_maxima)
    compiled = check_quantized(model, torch_compile=True, **options)  # which calls the model outside a graph, too
    assert "block_sparse_moe" in quantized_parts(compiled)


@scratch_folder()
def case_experts_are_plain_fp8_layers_without_graphs():
    model, options = tiny_model("mixtral"), {"device": "hpu", "use_hpu_graphs": False}
    measure(model, [[5]], SamplingParams(max_new_tokens=1), **options)  # which leaves some experts unreached
    with notices() as logged:
        generator = Generator(model, quant_config="maxabs_quant", **options)
    generator.generate(PROMPTS[1:2], PARAMS)
    assert "never reached" in logged() and "Without graphs, every expert" in logged()
    measure(model, **options)
    parts = quantized_parts(check_quantized(model, **options))
    assert "w1" in parts and "block_sparse_moe" not in parts


@scratch_folder()
def case_weights_use_the_range_of_the_card_that_the_scales_are_for():
    model = tiny_model("llama")
    measure(model, device="hpu")

    def largest(**settings):
        generator = Generator(model, quant_config=config(**settings), device="hpu")
        return generator.model.lm_head.weight.to(torch.float32).abs().max().item()

    assert largest(scale_method="maxabs_arbitrary") == 448 / 2  # half is kept as headroom
    assert largest(device_for_scales="GAUDI2") <= 240 / 2


GROWS = "warm-up grows with the layer count"


def compiled_run(layers):
    """How often a model compiles, what it says, and its logits."""
    model = tiny_model("llama", num_hidden_layers=layers)
    measure(model, device="hpu")
    torch._dynamo.reset()
    with notices() as logged:
        quant_config = config(scale_method="maxabs_arbitrary")
        generator = Generator(model, quant_config=quant_config, device="hpu", torch_compile=True)
    logits = generator.model(PROMPTS[1:2]).logits.cpu()
    counters.clear()
    generator.generate(PROMPTS[1:2], SamplingParams(max_new_tokens=1))
    assert not counters["graph_break"]
    return counters["stats"]["unique_graphs"], logged(), logits


@scratch_folder()
def case_compilations_do_not_grow_with_the_layer_count_unless_the_user_turns_patching_off():
    (one, _, _), (three, said, logits) = compiled_run(1), compiled_run(3)
    assert three == one and GROWS not in said
    with mock.patch.dict(os.environ, RUNTIME_SCALE_PATCHING="0"):
        unpatched, said, unpatched_logits = compiled_run(3)
    assert unpatched == three + 2 and f"{GROWS}: RUNTIME_SCALE_PATCHING is set to '0'" in said
    assert torch.equal(logits, unpatched_logits)


@scratch_folder()
def case_scales_that_cannot_be_patched_say_why_even_after_ones_that_were():
    os.environ.pop("RUNTIME_SCALE_PATCHING", None)
    model = tiny_model("llama")
    measure(model, device="hpu")
    per_channel = {"scale_method": "act_maxabs_pow2_weights_pcs_maxabs_pow2"}
    dynamic = {"dynamic_quantization": True, "scale_method": "act_maxabs_pcs_pow2_weight_maxabs_pts_pow2_hw"}
    dynamic["blocklist"] = {"names": ["matmul"]}  # Neural Compressor 3.5 has no dynamic form of them
    for settings, cause in (
        ({}, None),
        (per_channel, "one scale a tensor"),
        (dynamic, "dynamic_quantization"),
        ({"scale_format": "const"}, None),
        ({"use_qdq": True}, "use_qdq"),
        ({"scale_method": "unit_scale"}, None),
    ):
        with notices() as logged:
            check_quantized(model, config(**settings), most_error=0.25, device="hpu")
        said = [line for line in logged().splitlines() if GROWS in line]
        assert [cause in line for line in said] == [True] if cause else not said, settings
    with mock.patch.dict(os.environ, RUNTIME_SCALE_PATCHING="true"), raises(InputError, match="runtime scale patching"):
        Generator(model, quant_config=config(**per_channel), device="hpu")
