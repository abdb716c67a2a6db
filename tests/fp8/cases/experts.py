"""Experts that Neural Compressor quantizes, where its fused op cannot serve. On the stand-in, in either mode."""

from unittest import mock

import habana_frameworks.torch.core  # noqa: F401
import torch
from fp8.workflow import PARAMS, PROMPTS, check_quantized, config, measure, notices, quantized_linears, scratch_folder
from gaudi_standin import settings, stats
from torch._dynamo.utils import counters

from optimum_gen.devices.hpu import operators
from optimum_gen.devices.kernels import Kernels
from optimum_gen.layers.moe import MoeBlock
from optimum_gen.options import Options
from support.checker import tiny_model
from support.plain import Generator

DYNAMIC = {
    "dynamic_quantization": True,
    "scale_method": "act_maxabs_pcs_pow2_weight_maxabs_pts_pow2_hw",
    "blocklist": {"names": ["matmul"]},
}


def bytes_of_one_token(generator):
    """Also holds the block to its own patched layers, called one by one."""
    [block] = [module for module in generator.model.modules() if isinstance(module, MoeBlock)]
    for tokens in (12, 1):
        routing = torch.rand(tokens, block.num_experts).topk(2).indices
        inputs = [
            each.to("hpu") for each in (torch.randn(tokens, block.mixture.hidden_size), routing, routing * 0 + 0.5)
        ]
        with torch.no_grad():
            expected = Kernels(Options(use_hpu_graphs=True)).experts(block, *inputs).cpu()
            with stats.counting() as added:
                result = block.call_dynamic_moe_op(*inputs)
        torch.testing.assert_close(result.cpu(), expected, atol=1e-4, rtol=1e-4)
        assert not added["cpu_fallbacks"] and not added["syncs"], added
    return added["bytes_heavy"]


@scratch_folder()
def case_one_token_reads_only_its_own_fp8_experts():
    torch.manual_seed(0)
    for model_type, quant_config in (("gpt_oss", "unit_scale_quant"), ("mixtral", config(**DYNAMIC))):
        models = (tiny_model(model_type, num_local_experts=count, num_hidden_layers=1) for count in (8, 16))
        few, many = (bytes_of_one_token(Generator(each, quant_config=quant_config, device="hpu")) for each in models)
        assert 0 < few == many, model_type


@scratch_folder()
def case_gathered_experts_keep_their_own_scales_beside_plain_ones():
    model = tiny_model("gpt_oss", num_local_experts=24, num_hidden_layers=1)
    measure(model, PROMPTS[:1], device="hpu")
    some_left = {"blocklist": {"names": [r"experts\.[15]\."]}}
    for method in ("act_maxabs_pow2_weights_pcs_maxabs_pow2", "maxabs_arbitrary"):
        generator = Generator(model, quant_config=config(scale_method=method, **some_left), device="hpu")
        assert sum(".experts." in path for path in quantized_linears(generator)) == 3 * 22
        bytes_of_one_token(generator)
    counters.clear()
    in_graphs, plain = (
        Generator(model, quant_config=config(**some_left), device="hpu", use_hpu_graphs=each) for each in (True, False)
    )
    assert in_graphs.generate(PROMPTS[:1], PARAMS) == plain.generate(PROMPTS[:1], PARAMS)
    assert not counters["graph_break"], counters["graph_break"]


@scratch_folder()
def case_a_wrong_fp8_op_for_experts_is_caught_at_load():
    def zeros(self, hidden, routing, weights):
        return hidden * 0

    model, options = tiny_model("mixtral", num_hidden_layers=1), {"device": "hpu", "use_hpu_graphs": not settings.LAZY}
    measure(model, device="hpu")
    planted = mock.patch("optimum_gen.fp8.experts.FusedBlock._mix_chosen", zeros)
    with planted, mock.patch.object(operators, "PASSED", set()), notices() as logged:
        check_quantized(model, **options)
    assert "mixture_of_experts.fp8 differs from plain ops" in logged()
