"""FP8 on a stand-in Gaudi3 in eager mode, under torch.compile."""

import torch
from fp8.workflow import PARAMS, PROMPTS, config, inputs, measure, scratch_folder
from pytest import approx

from optimum_gen import Generator
from support.checker import tiny_model


@scratch_folder()
def case_compiled_layers_measure_and_quantize_as_plain_ones_do():
    model, prompts, options = tiny_model("mixtral"), PROMPTS[1:2], {"device": "hpu", "use_flash_attention": True}
    expected_tokens, expected_maxima = measure(model, prompts, **options), inputs()
    assert measure(model, prompts, torch_compile=True, **options) == expected_tokens
    assert inputs() == approx(expected_maxima)
    plain, compiled = (
        Generator(model, quant_config="maxabs_quant", torch_compile=on, **options) for on in (False, True)
    )
    assert compiled.generate(prompts, PARAMS) == plain.generate(prompts, PARAMS)


@scratch_folder()
def case_weights_use_the_range_of_the_card_that_the_scales_are_for():
    model = tiny_model("llama")
    measure(model, device="hpu")

    def largest(**settings):
        generator = Generator(model, quant_config=config(**settings), device="hpu")
        return generator.model.lm_head.weight.to(torch.float32).abs().max().item()

    assert largest(scale_method="maxabs_arbitrary") == 448 / 2  # half is kept as headroom
    assert largest(device_for_scales="GAUDI2") <= 240 / 2
