"""Quantized checkpoints on the stand-in, in bfloat16."""

import tempfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
from gaudi_standin import stats

from optimum_gen import SamplingParams
from optimum_gen.devices.hpu.device import HpuDevice
from optimum_gen.devices.hpu.quantized import Fp8Linear
from optimum_gen.diagnostics import self_check
from optimum_gen.diagnostics.quantized import LAYOUTS
from optimum_gen.options import Options
from optimum_gen.startup.build import build
from optimum_gen.startup.local import open_run
from support.adapters import check_mixed, write_adapter
from support.checker import check_generator
from support.plain import Generator
from support.quantized import dequantized, held_bytes, planned_bytes, rewrite, write


def case_the_card_holds_what_the_plan_says():
    for layout in LAYOUTS:
        with tempfile.TemporaryDirectory() as folder:
            startup = open_run(
                Options(device="hpu", dtype="bfloat16", use_hpu_graphs=False), write(Path(folder), layout)
            )
            held = held_bytes(build(startup).engine.decoder.model)
        assert held == pytest.approx(planned_bytes(startup.source, startup.device), rel=0.005), (layout, held)


def case_adapters_and_pages_meet_no_new_shape_after_warm_up():
    with tempfile.TemporaryDirectory() as root:
        model, adapter = Path(root, "model"), Path(root, "own")
        base = dequantized(write(model, "GPTQ, reordered"))
        references = {None: base, "own": write_adapter(base, adapter, 3, size=0.03)}
        options = {"adapters": {"own": adapter}, "batch_size": 2, "max_length": 16, "page_size": 8}
        generator = Generator.from_pretrained(model, device="hpu", use_hpu_graphs=True, **options)
    generator.warm_up()
    with stats.counting() as added:
        generator.generate([[5, 6, 7], [8]], SamplingParams(max_new_tokens=3, adapter="own"))
    assert added["replays"] > 0 == added["graphs"] == added["cpu_fallbacks"], added
    check_mixed(generator, references)


def case_peft_model_meets_no_new_shape_after_warm_up():
    with tempfile.TemporaryDirectory() as root:
        model, adapter = Path(root, "model"), Path(root, "own")
        expected = write_adapter(dequantized(write(model, "NVFP4")), adapter, 3, size=0.03)
        options = {"peft_model": str(adapter), "batch_size": 2, "max_length": 16}
        generator = Generator.from_pretrained(model, device="hpu", use_hpu_graphs=True, **options)
    generator.warm_up()
    with stats.counting() as added:
        generator.generate([[5, 6, 7], [8]], SamplingParams(max_new_tokens=3))
    assert added["replays"] > 0 == added["graphs"] == added["cpu_fallbacks"], added
    check_generator(generator, expected, (((7, 3), 2),))


def case_modelopt_and_fbgemm_take_the_fp8_operators():
    for fields in ({"quant_method": "modelopt", "quant_algo": "FP8"}, {"quant_method": "fbgemm_fp8"}):
        with tempfile.TemporaryDirectory() as folder:
            write(Path(folder), "FP8", "mixtral")
            rewrite(Path(folder), lambda _tensors, config, fields=fields: config.update(fields))
            generator = Generator.from_pretrained(folder, device="hpu", dtype="bfloat16", use_hpu_graphs=True)
        layer = generator.model.model.layers[0]
        assert isinstance(layer.self_attn.o_proj, Fp8Linear)
        assert layer.block_sparse_moe.arrangement.operator.rounds_inputs
        with stats.counting() as added:
            generator.generate([[5, 6, 7]], SamplingParams(max_new_tokens=3, ignore_eos=True))
        assert added["replays"] > 0 == added["cpu_fallbacks"], added


def case_the_check_sees_scales_that_the_card_misreads():
    def misread(device, weight, bias, rightly=HpuDevice.quantized_linear):
        return rightly(device, replace(weight, scales=weight.scales.roll(1, 0)), bias)

    for path in self_check.paths("use_hpu_graphs", ["llama"]):
        if "quantized" in path.name and ("bf16" in path.name or "MXFP4" in path.name):
            right = self_check.run_path(path, "hpu")
            with mock.patch.object(HpuDevice, "quantized_linear", misread):
                wrong = self_check.run_path(path, "hpu")
            assert (right.passed, wrong.passed, wrong.error) == (True, False, None), (right, wrong)
