"""The jobs and the checkpoints that release 81ad12a stored."""

import json
import shutil
from pathlib import Path

import pytest
import transformers
from released.compare import assert_kept
from released.stored_files import JOBS, STORED, job_command, saved_answers
from safetensors.torch import load_file, save_file

from optimum_gen.cli.main import main


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))
    monkeypatch.delenv("QUANT_CONFIG", raising=False)


def read_lines(file):
    return [json.loads(line) for line in Path(file).read_text().splitlines()]


def answer(result):
    return result["response"]["body"]["choices"][0]["text"] if "response" in result else result["token_ids"]


def resume(name, *flags):
    [origin] = read_lines(STORED / name / "results.jsonl.origin")
    is_comparable = origin["fingerprint"]["transformers"] == transformers.__version__
    return main([*job_command(name), "--resume", *flags, *([] if is_comparable else ["--same_model"])])


@pytest.mark.parametrize("has_journal", [True, False])
@pytest.mark.parametrize("name", JOBS)
def test_a_job_goes_on_with_the_precision_and_the_defaults_that_it_began_with(name, has_journal):
    results, prompts = Path(name, "results.jsonl"), Path(name, "prompts.jsonl")
    if not has_journal:  # as it was when the job of one prompt had ended
        Path(name, "results.jsonl.pending").unlink()
        results.write_text(results.read_text().splitlines(keepends=True)[0])
    records = prompts.read_text().splitlines(keepends=True)
    for count in (3, len(records)):  # the second run reads the record that the first one wrote
        prompts.write_text("".join(records[:count]))
        assert resume(name) == 0
    whole = read_lines(f"{name}/whole.jsonl")
    assert_kept(whole, read_lines(results), varying={"id", "created"})
    assert list(map(answer, read_lines(results))) == list(map(answer, whole))  # none is longer than it was


def test_a_job_still_refuses_other_flags_and_weights(capsys):
    assert resume("adapted", "--bf16") == resume("adapted", "--top_k", "2") == 2
    assert "--dtype (then float32, now bfloat16)" in capsys.readouterr().err
    for file, part in (("adapter/adapter_model.safetensors", "adapter"), ("model/model.safetensors", "weights")):
        save_file({name: tensor * 2 for name, tensor in load_file(file).items()}, file, {"format": "pt"})
        assert resume("adapted") == 2
        assert f"What differs: sampled {part}" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["int8", "fp8"])
def test_a_saved_checkpoint_gives_the_same_answers(kind):
    assert_kept(json.loads(Path("answers.json").read_text())[kind], saved_answers(kind))
