"""A run prints its answer and what needs attention."""

import argparse
import os
import subprocess
import sys

from transformers import OlmoConfig, OlmoForCausalLM

from optimum_gen.cli.console import NO_BARS, QUIET, VERBOSE, console
from support.checkpoints import byte_tokenizer, save_tiny

VARIABLES = QUIET | NO_BARS | VERBOSE


def run_command(*arguments):
    variables = {name: value for name, value in os.environ.items() if name not in VARIABLES}
    command = [sys.executable, "-m", "optimum_gen", *arguments]
    return subprocess.run(command, env=variables, capture_output=True, text=True, errors="replace", check=True)


def test_a_stream_shows_only_our_own_log_beside_its_answer(tmp_path):
    """Without a family, transformers itself loads the model, with a progress bar."""
    tokenizer = byte_tokenizer()
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = OlmoConfig(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, **sizes)
    OlmoForCausalLM(config).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    flags = ["-d", "cpu", "--stream", "--prompt", "hi", "--max_new_tokens", "2"]
    run = run_command("generate", str(tmp_path), *flags)
    assert "Stats" not in run.stdout
    assert "WARNING - optimum_gen.fallback.loading - Model type 'olmo' has no family" in run.stderr
    assert [line[:9] for line in run.stderr.splitlines() if " - optimum_gen." not in line] == ["[2 tokens"]


def test_verbose_and_the_users_own_variables_let_libraries_speak(monkeypatch):
    for name in VARIABLES:
        monkeypatch.delenv(name, raising=False)
    with console(argparse.Namespace(verbose=True)):
        assert VARIABLES.keys() & os.environ.keys() == {"LOGLEVEL", *NO_BARS}  # even a verbose log gets no bars
    monkeypatch.setenv("TRANSFORMERS_VERBOSITY", "info")
    with console(argparse.Namespace()):
        assert (os.environ["TRANSFORMERS_VERBOSITY"], os.environ["HF_HUB_VERBOSITY"]) == ("info", "error")
    assert VARIABLES.keys() & os.environ.keys() == {"TRANSFORMERS_VERBOSITY"}


def test_two_ranks_in_fp8_print_once_and_without_their_libraries(tmp_path):
    save_tiny(tmp_path)
    flags = ["-d", "cpu", "--stream", "--prompt", "hi", "--max_new_tokens", "2", "--quant_config", "unit_scale_quant"]
    run = run_command("spawn", "--world_size", "2", "--use_deepspeed", "generate", str(tmp_path), *flags)
    assert run.stderr.count("[2 tokens, ") == run.stderr.count("FP8: quantized") == 1
    others = [line.split()[0] for line in run.stderr.splitlines() if " - optimum_gen." not in line]
    assert others == ["DistributedRunner", "[2"]
