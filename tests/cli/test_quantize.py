import json
import math
import os
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from optimum_gen.cli.main import main
from optimum_gen.loading import saving
from support.checkpoints import save_tiny
from support.plain import Generator

TOKENS = [[5, 9, 200, 31, 77, 6, 130, 8]]


def logits(folder, **options):
    return Generator.from_pretrained(str(folder), device="cpu", **options).model(TOKENS).logits


def quantize(model, output, *flags, kind="int4"):
    plain = ["--device=cpu", "--dtype=float32", "--no-use_hpu_graphs"] if "--bf16" not in flags else ["--device=cpu"]
    if kind == "int4" and not any("calibration" in flag for flag in flags):
        plain.append("--calibration_tokens=256")
    return main(["quantize", str(model), *plain, f"--quantize={kind}", f"--output_dir={output}", *flags])


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    save_tiny(folder := tmp_path_factory.mktemp("llama"), tie_word_embeddings=True)
    return folder


@pytest.mark.parametrize(
    ("model_type", "kind", "overrides"),
    [
        ("llama", "int4", {"tie_word_embeddings": False}),  # its width of 100 fills no groups, so both sizes occur
        ("llama", "int8", {"intermediate_size": 99}),
        ("phi3", "int4", {"intermediate_size": 96}),
        ("starcoder2", "int4", {"intermediate_size": 97, "tie_word_embeddings": False}),
        ("gpt_oss", "int4", {"intermediate_size": 64}),  # its experts and their biases are stacked, and transposed
        ("granitemoe", "int8", {"tie_word_embeddings": False}),
        ("mixtral", "int4", {"intermediate_size": 64}),
    ],
)
def test_what_is_saved_answers_as_quantizing_while_loading_does(tmp_path, monkeypatch, model_type, kind, overrides):
    monkeypatch.setattr(saving, "SHARD_BYTES", 40_000)
    save_tiny(tmp_path / "plain", model_type, **overrides)
    assert quantize(tmp_path / "plain", tmp_path / "saved", "--no_perplexity", "--no_calibration", kind=kind) == 0
    assert len(list((tmp_path / "saved").glob("*.safetensors"))) > 1
    saved, plain = logits(tmp_path / "saved"), logits(tmp_path / "plain")
    torch.testing.assert_close(saved, logits(tmp_path / "plain", quantize=kind), rtol=0, atol=1e-5)
    assert 0 < (saved - plain).norm() / plain.norm() < {"int8": 0.1, "int4": 0.7}[kind]


@pytest.mark.parametrize("umask", [0o022, 0o027, 0o077])
def test_whoever_can_read_the_config_can_read_the_weights(llama, tmp_path, umask):
    usual = os.umask(umask)
    try:
        assert quantize(llama, tmp_path / "saved", "--no_perplexity") == 0
    finally:
        os.umask(usual)
    assert {file.stat().st_mode & 0o777 for file in (tmp_path / "saved").iterdir()} == {0o666 & ~umask}


def test_both_perplexities_are_those_of_the_given_text(llama, tmp_path, capsys):
    (file := tmp_path / "text.txt").write_text(text := "Rounding costs a little.")
    assert quantize(llama, tmp_path / "saved", f"--prompt_file={file}") == 0
    report = capsys.readouterr().out
    for folder, shown in zip(
        (llama, tmp_path / "saved"), re.search(r"Perplexity +(\S+) +(\S+)", report).groups(), strict=True
    ):
        generator = Generator.from_pretrained(str(folder), device="cpu")
        tokens = generator.processor.encode(text)
        [score] = generator.score([(tokens[:1], tokens[1:])])
        assert float(shown) == pytest.approx(math.exp(-score.logprob / (len(tokens) - 1)), rel=1e-4)
    before, after = map(float, re.search(r"Weights \(MiB\) +(\S+) +(\S+)", report).groups())
    assert after < 0.6 * before


def test_the_sizes_are_as_stored_whatever_the_precision_and_however_the_device_packs_them(llama, tmp_path, capsys):
    assert quantize(llama, tmp_path / "saved", "--bf16", "--use_hpu_graphs", "--max_length=32") == 0
    sizes = re.search(r"Weights \(MiB\) +(\S+) +(\S+)", capsys.readouterr().out).groups()
    original = sum(each.nbytes for each in load_file(llama / "model.safetensors").values())
    saved = (tmp_path / "saved" / "model-00001.safetensors").stat().st_size
    assert sizes == (f"{original / 2**20:.3f}", f"{saved / 2**20:.3f}")


def test_a_kept_head_stays_tied_and_the_default_text_serves(llama, tmp_path, capsys):
    (tmp_path / "saved").mkdir()
    assert quantize(llama, tmp_path / "saved", "--keep_head", "--max_length=32", kind="int8") == 0
    assert "Compared on 256 tokens" in capsys.readouterr().out
    config = json.loads((tmp_path / "saved" / "config.json").read_text())
    assert config["tie_word_embeddings"] and "lm_head" in config["quantization_config"]["ignore"]
    assert not any("lm_head" in name for name in load_file(tmp_path / "saved" / "model-00001.safetensors"))


def test_a_tied_embedding_is_stored_once_and_serves_as_the_head(llama, tmp_path):
    assert quantize(llama, tmp_path / "saved", "--no_perplexity", kind="int8") == 0
    names = load_file(tmp_path / "saved" / "model-00001.safetensors").keys()
    assert "model.embed_tokens.weight_packed" in names
    assert not any("lm_head" in name or name == "model.embed_tokens.weight" for name in names)
    saved, plain = logits(tmp_path / "saved"), logits(llama)
    assert 0 < (saved - plain).norm() / plain.norm() < 0.1


@pytest.mark.parametrize(
    ("model_type", "tied", "flags", "readers"),
    [
        ("llama", True, [], []),
        ("llama", True, ["--keep_head"], ["transformers", "vLLM", "vllm-gaudi"]),
        ("llama", True, ["--portable"], ["transformers", "vLLM", "vllm-gaudi"]),
        ("llama", False, [], ["transformers", "vLLM"]),
        ("gemma2", False, [], ["transformers"]),
        ("mixtral", False, [], ["transformers", "vLLM"]),
        ("mixtral", False, ["--no_calibration"], []),
        ("mixtral", False, ["--no_calibration", "--portable"], ["transformers", "vLLM", "vllm-gaudi"]),
    ],
)
def test_it_says_which_runners_read_the_result(tmp_path, capsys, model_type, tied, flags, readers):
    save_tiny(tmp_path / "plain", model_type, tie_word_embeddings=tied, intermediate_size=64)
    assert quantize(tmp_path / "plain", tmp_path / "saved", "--no_perplexity", *flags) == 0
    report = capsys.readouterr().out
    assert re.findall(r"(\S+) +yes", report) == ["optimum_gen", *readers]
    assert ("--portable saves" in report) == (len(readers) < 3)


def test_the_users_text_calibrates_without_the_part_that_is_scored(llama, tmp_path, capsys):
    (both := tmp_path / "both.jsonl").write_text('{"prompt": "To calibrate on."}\n{"prompt": "To score."}\n')
    (scored := tmp_path / "scored.txt").write_text("To score.")
    assert quantize(llama, tmp_path / "saved", f"--calibration_file={both}", f"--prompt_file={scored}") == 0
    assert f"Calibrated on {len('To calibrate on.')} tokens of {both}." in capsys.readouterr().out


@pytest.mark.parametrize("name", ["lm_head.weight", "model.layers.1.mlp.up_proj.weight"])
def test_a_fault_halfway_leaves_nothing_behind(tmp_path, capsys, name):
    save_tiny(tmp_path / "plain")
    tensors = load_file(file := tmp_path / "plain" / "model.safetensors")
    save_file(tensors | {name: tensors[name] / 0}, file, {"format": "pt"})
    assert quantize(tmp_path / "plain", tmp_path / "saved") == 2
    assert f"{name} holds values that are not finite" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["plain"]


def test_misuse_is_refused_before_anything_is_written(llama, tmp_path, capsys):
    save_tiny(tmp_path / "gpt2", "gpt2")
    save_tiny(tmp_path / "gpt_oss", "gpt_oss")
    (text := tmp_path / "text.txt").write_text("One text for both.")
    assert quantize(llama, tmp_path / "done", "--no_perplexity") == 0
    for model, output, flags, message in [
        (llama, llama, [], "exists already"),
        (llama, llama / "config.json", [], "exists already"),
        (llama, "new", ["--quantize=nf4"], "--quantize int8 or --quantize int4"),
        (llama, "new", ["--prompt_file=missing.txt"], "missing.txt"),
        (llama, "new", ["--calibration_file=absent.txt"], "absent.txt"),
        (llama, "new", ["--calibration_tokens=1"], "--calibration_tokens must be"),
        (llama, "new", ["--no_calibration", "--calibration_tokens=8"], "without --no_calibration"),
        (llama, "new", ["--quantize=int8", "--portable"], "--portable needs --quantize int4"),
        (llama, "new", [f"--calibration_file={text}", f"--prompt_file={text}"], "holds all of the calibration text"),
        (tmp_path / "gpt_oss", "new", ["--portable"], "no form that every runner reads"),
        (llama, "new", ["--lora_modules", "a=b"], "--peft_model merges"),
        (tmp_path / "done", "new", [], "quantized already"),
        (tmp_path / "gpt2", "new", [], "is stored transposed"),
    ]:
        assert quantize(model, tmp_path / output, *flags) == 2
        assert message in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["done", "gpt2", "gpt_oss", "text.txt"]
