"""FP8 on two stand-in cards. Each rank has a working directory of its own, as on two hosts."""

import os
from pathlib import Path

import habana_frameworks.torch.core  # noqa: F401
import torch.distributed as dist
from fp8 import workflow
from fp8.workflow import PROMPTS, check_quantized, inputs, measure, scratch_folder
from pytest import approx, raises

from optimum_gen import InputError
from optimum_gen.cli.main import main
from optimum_gen.options import Options
from optimum_gen.parallel.group import Group
from optimum_gen.parallel.join import join
from optimum_gen.startup.local import open_run
from support.checker import tiny_model
from support.checkpoints import save_tiny
from support.plain import Generator

RANK = int(os.environ["RANK"])
dist.init_process_group("hccl", init_method=os.environ["INIT_METHOD"], rank=RANK, world_size=2)
GROUP = join("hccl", use_deepspeed=False)
GRAPHS = {"device": "hpu", "use_hpu_graphs": True}


def measure_on_one_card(model):
    options = Options(quant_config="maxabs_measure", dtype="float32", **GRAPHS)
    generator = Generator.from_startup(open_run(options, model, group=Group()))
    generator.generate(PROMPTS, workflow.PARAMS)
    generator.save_measurements()
    return inputs("hqt_output/measure_hooks_maxabs_0_1.json")


@scratch_folder()
def case_two_ranks_measure_what_one_does_and_quantize_from_either():
    model = tiny_model("mixtral")
    for strategy in ("tp", "ep"):
        whole = measure_on_one_card(model)
        check_quantized(model, parallel_strategy=strategy, **GRAPHS)
        measure(model, parallel_strategy=strategy, **GRAPHS)
        if RANK == 0:
            first, second = (inputs(f"hqt_output/measure_hooks_maxabs_{rank}_2.json") for rank in range(2))
            assert first != second
            assert {key: max(first.get(key, 0), second.get(key, 0)) for key in whole} == approx(whole, rel=1e-4)
            assert not Path("hqt_output/measure_hooks_maxabs_0_1.json").exists()
        check_quantized(model, parallel_strategy=strategy, **GRAPHS)


@scratch_folder()
def case_experts_that_were_never_reached_stay_in_high_precision():
    workflow.check_unreached_experts(parallel_strategy="ep", **GRAPHS)


@scratch_folder()
def case_every_rank_refuses_alike():
    with raises(InputError, match="Measure this model first"):
        Generator(tiny_model("llama"), quant_config="maxabs_quant", **GRAPHS)
    measure(tiny_model("llama"), **GRAPHS)
    tuned = tiny_model.__wrapped__("llama")
    tuned.lm_head.weight[-1, 0] = 9  # in rank 1's slice
    with raises(InputError, match="the weights of lm_head"):
        Generator(tuned, quant_config="maxabs_quant", **GRAPHS)


@scratch_folder()
def case_calibrate_needs_its_texts_on_rank_zero_alone():
    if RANK == 0:
        save_tiny("model")
        Path("texts.txt").write_text("One to measure.\nOne to compare.\n")
    model = GROUP.share(os.path.abspath("model"))
    assert main(["calibrate", model, "--prompt_file", "texts.txt", "-d", "hpu", "--parallel_strategy", "tp"]) == 0
    assert Path("hqt_output/measure_hooks_maxabs_1_2.json").exists() == (RANK == 0)
