"""`make test-formats`: files that each format's own package wrote, against that package's dequantized model."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from standin.child import WITHOUT_STAND_IN, Launch, stand_in_environment
from transformers import AutoModelForCausalLM

from support.checker import check_generator
from support.checkpoints import ROOT, byte_tokenizer
from support.plain import Generator

HERE = Path(__file__).parent
PACKAGES = ROOT / ".venv/formats"
NAMES = list(runpy.run_path(HERE / "write.py")["WRITERS"])
LAZY = {"PT_HPU_LAZY_MODE": 1, "PT_HPU_ENABLE_LAZY_COLLECTIVES": "true", "GLOO_SOCKET_IFNAME": "lo"}
DEEPSEEK = "fp8-blocks-deepseek_v3"
ON_TWO_CARDS = [DEEPSEEK, "mxfp4-gpt_oss", "gptq-shuffled", "modelopt-nvfp4-qwen2_moe"]
LAUNCHES = {
    **{Launch(f"cpu{n}", HERE / "compare.py", ranks=n, timeout=900, **WITHOUT_STAND_IN): NAMES for n in (1, 2, 3)},
    Launch("gaudi", HERE / "compare.py", timeout=900, **LAZY): NAMES,
    Launch("gaudi2", HERE / "compare.py", ranks=2, timeout=900, **LAZY): ON_TWO_CARDS,
}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    assert PACKAGES.is_dir(), "run `make test-formats`, which installs requirements/formats.txt"
    folder = tmp_path_factory.mktemp("written")
    variables = {"PYTHONPATH": str(PACKAGES), "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    subprocess.run([sys.executable, HERE / "write.py", folder, *NAMES], env=os.environ | variables, check=True)
    return folder


@pytest.mark.parametrize(
    ("launch", "case"), [launch.case("compare", name) for launch, names in LAUNCHES.items() for name in names]
)
def test_logits_are_those_of_the_package(written, launch, case):
    launch.variables |= {"WRITTEN": written, "NAMES": json.dumps(LAUNCHES[launch])}
    launch.check(case)


def test_nf4_while_loading_is_that_of_bitsandbytes(written):
    reference = AutoModelForCausalLM.from_pretrained(written / "nf4/plain")
    check_generator(Generator.from_pretrained(written / "nf4/original", device="cpu", quantize="nf4"), reference)
    assert not torch.equal(
        reference.model.layers[0].mlp.up_proj.weight,
        AutoModelForCausalLM.from_pretrained(written / "nf4/original").model.layers[0].mlp.up_proj.weight,
    )


def test_the_deepseek_r1_command_of_optimum_habana(written):
    byte_tokenizer().save_pretrained(written / DEEPSEEK)
    spawn = [sys.executable, ROOT / "scripts/gaudi_spawn.py", "--use_deepspeed", "--world_size", "2"]
    flags = "--bf16 --trim_logits --batch_size 1 --use_hpu_graphs --use_kv_cache --parallel_strategy ep"
    shorter = "--max_new_tokens 4 --warmup 1 --n_iterations 1"
    command = [*spawn, ROOT / "scripts/run_generation.py", "--model_name_or_path", written / DEEPSEEK]
    command += [*flags.split(), *shorter.split(), "--prompt", "DeepSpeed is a machine learning framework"]
    run = subprocess.run(command, env=stand_in_environment(**LAZY), capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "output 1.1: ('DeepSpeed is a machine learning framework" in run.stdout
    assert "Throughput" in run.stdout
    assert "dequantized" not in run.stderr
