"""Gaudi with no options given, in the mode that EXPECTED_MODE names. Only a child process can import this."""

import contextlib
import io
import os
import tempfile
from pathlib import Path

from optimum_gen import Generator, SamplingParams
from optimum_gen.cli.main import main
from optimum_gen.devices import open_device
from optimum_gen.options import Options

open_device(Options())  # before torch is imported, as a command does it

from transformers import OlmoConfig, OlmoForCausalLM  # noqa: E402

from support.checker import plain_greedy  # noqa: E402
from support.checkpoints import byte_tokenizer, save_tiny  # noqa: E402


def log_of(*command):
    with contextlib.redirect_stderr(io.StringIO()) as log:
        assert main(list(command)) == 0, log.getvalue()
    return log.getvalue()


def case_python_takes_the_fast_path():
    with tempfile.TemporaryDirectory() as folder:
        model = save_tiny(folder)
        generator = Generator.from_pretrained(folder)
        [completion] = generator.generate([[5, 6, 7]], SamplingParams(max_new_tokens=3, ignore_eos=True))
    assert completion.token_ids == plain_greedy(model, [5, 6, 7], 3)
    assert (generator.options.dtype, generator.device.describe()["mode"]) == ("float32", os.environ["EXPECTED_MODE"])
    assert generator.graphs_built > 0


def case_a_float16_checkpoint_runs_in_bfloat16_without_a_warning():
    with tempfile.TemporaryDirectory() as folder:
        model = save_tiny(folder).half()
        model.save_pretrained(folder)
        log = log_of("generate", folder, "--prompt", "hi", "--max_new_tokens", "2")
    assert "This float16 checkpoint runs in bfloat16" in log
    assert "WARNING" not in log
    assert Generator(model).options.dtype == "bfloat16"


def case_a_model_without_a_family_runs():
    tokenizer = byte_tokenizer()
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    with tempfile.TemporaryDirectory() as folder:
        OlmoForCausalLM(OlmoConfig(vocab_size=len(tokenizer), eos_token_id=2, **sizes)).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        log = log_of("generate", folder, "--prompt", "hi", "--max_new_tokens", "2")
    assert log.count("WARNING") == log.count("has no family") == 1


def case_calibrating_needs_no_flag():
    with tempfile.TemporaryDirectory() as folder:
        before = os.getcwd()
        os.chdir(folder)
        try:
            save_tiny("model")
            Path("texts.txt").write_text("the first text\nanother one\n")
            log = log_of("calibrate", "model", "--prompt_file", "texts.txt", "--max_divergence=99")
        finally:
            os.chdir(before)
    assert "This float32 checkpoint runs in bfloat16" in log
    assert "No effect" not in log
