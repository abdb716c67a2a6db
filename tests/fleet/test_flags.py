"""What is refused before Ray starts, the plan of a split, and that Ray stays out of other runs."""

import importlib.util
import re
import subprocess
import sys

import pytest
from transformers import AutoConfig

from optimum_gen.cli.main import main
from support.checkpoints import ROOT

MODEL, PROMPTS = (str(ROOT / "tests/released/data" / name) for name in ("model", "prompts.jsonl"))
NEED_RAY = ("replicas.cluster", "replicas.links")
JOB = ["generate", MODEL, "--device", "cpu", "--prompt_file", PROMPTS]


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ([*JOB, "--replicas", "0"], "at least 1"),
        ([*JOB, "--replicas", "5000"], "the limit is 4,096"),
        ([*JOB, "--ranks_per_replica", "2"], "--ranks_per_replica needs --replicas"),
        (["serve", MODEL, "--port", "0", "--ray_address", "auto"], "--ray_address needs --replicas"),
        ([*JOB, "--replicas", "2", "--ray_address", "ray://127.0.0.1:10001"], "HOST:PORT"),
        ([*JOB, "--replicas", "2", "--ray_address", "local"], "HOST:PORT"),
        (["generate", MODEL, "--replicas", "2"], "--replicas needs --prompt_file"),
        ([*JOB, "--replicas", "2", "--quant_config", "maxabs_measure"], "FP8 measures one copy"),
        ([*JOB, "--replicas", "2", "--show_expert_load"], "--show_expert_load counts in one copy"),
        (
            [*JOB, "--replicas", "2", "--save_quantized_model_with_inc", "--quant_config", "unit_scale_quant"],
            "same folder",
        ),
        ([*JOB, "--replicas", "2"], "pip install 'ray>="),
        (["plan", MODEL, "--cards", "8", "--world_size", "2"], "Give one of them"),
    ],
)
def test_refusals(command, words, monkeypatch, capsys):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *rest: None if name == "ray" else find(name, *rest))
    assert main(command) == 2 and words in capsys.readouterr().err


def test_replicas_refuse_a_launcher(monkeypatch, capsys):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "0")
    assert main([*JOB, "--replicas", "2"]) == 2 and "Drop the launcher" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("shape", "flags", "advice"),
    [
        ((32, 4096, 14336, 32), "--cards 8", "--replicas 8 --ranks_per_replica 1"),
        ((80, 8192, 28672, 64), "--cards 8", "--replicas 4 --ranks_per_replica 2"),
        (
            (80, 8192, 28672, 64),
            "--cards 128 --batch_size 64 --max_input_tokens 3900",
            "--replicas 32 --ranks_per_replica 4",
        ),
        # Two cards hold this model, but leave a server a batch of only 16.
        ((80, 8192, 28672, 64), "--cards 8 --server", "--replicas 2 --ranks_per_replica 4"),
        ((80, 8192, 28672, 64), "--cards 1", "use more --cards"),
    ],
)
def test_plan_recommends_the_fewest_ranks_that_fit_well(shape, flags, advice, tmp_path, capsys):
    names = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads")
    fields = dict(
        zip(names, shape, strict=True), num_key_value_heads=8, vocab_size=128256, max_position_embeddings=8192
    )
    AutoConfig.for_model("llama", torch_dtype="bfloat16", **fields).save_pretrained(tmp_path)
    assert main(["plan", str(tmp_path), *flags.split()]) == 0
    text = capsys.readouterr().out
    assert advice in text.splitlines()[-1] and "This run does not fit" not in text
    assert len(text.splitlines()) < 50
    assert re.findall(r"on (\d+) x gaudi2", text) == re.findall(r"ranks_per_replica (\d+)", advice)


def test_no_command_imports_ray_as_it_loads():
    program = """
import importlib.util, sys
from optimum_gen.cli import eval, generate, job_run, plan, run_lm_eval, serve
import optimum_gen.server.lifecycle, optimum_gen.startup.replicated
assert importlib.util.find_spec("ray") and "ray" not in sys.modules
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr


def test_a_job_without_replicas_does_not_import_ray_as_it_runs(monkeypatch):
    for name in [name for name in sys.modules if name.partition(".")[0] == "ray" or name.endswith(NEED_RAY)]:
        monkeypatch.delitem(sys.modules, name)
    assert main(JOB) == 0 and "ray" not in sys.modules
