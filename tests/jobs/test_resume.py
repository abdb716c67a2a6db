"""Results are continued only by the model and the settings that began them."""

import json
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
import transformers
from safetensors.torch import load_file, save_file

from optimum_gen.cli.main import main
from optimum_gen.fp8.config import read_config
from optimum_gen.jobs import fingerprint
from support.checkpoints import save_tiny
from support.interrupting import interrupted_job

ROWS = [{"prompt": "one"}, {"prompt": "two", "max_new_tokens": 2}, {"prompt": "three"}, {"prompt": "four"}]
# As the first release wrote it, when it knew only these settings.
FIRST_SETTINGS = json.loads("""{
    "quant_config": "", "max_new_tokens": 3, "min_new_tokens": null, "do_sample": false, "temperature": null,
    "top_k": 0, "top_p": null, "min_p": null, "repetition_penalty": null, "seed": 27, "end_strings": [],
    "include_end_string": false, "ignore_eos": false, "logprobs": false, "top_logprobs": 0, "num_return_sequences": 1,
    "num_beams": 1, "length_penalty": null, "early_stopping": null, "no_repeat_ngram_size": null, "bad_words": null,
    "model_revision": "main", "peft_model": null, "bf16": false, "use_chat_template": false, "max_input_tokens": 0,
    "truncation_side": "right"
}""")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_tiny(tmp_path / "model")


def run(flags="", rows=ROWS, model="model"):
    Path("in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    usual = "-d cpu --max_new_tokens 3 --prompt_file in.jsonl --output_file out.jsonl --resume"
    return main(["generate", model, *usual.split(), *flags.split()])


def interrupt(flags=""):
    with interrupted_job(after=2):
        assert run(flags) == 130


def finish(flags=""):
    assert run(flags, ROWS[:2]) == 0


def files():
    return {path.name: path.read_bytes() for path in Path().glob("out*")}


def lines():
    return [json.loads(line, parse_constant=pytest.fail) for line in Path("out.jsonl").read_text().splitlines()]


def edit(path, **fields):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | fields))


def change_one_weight(path="model/model.safetensors", by=0.01):
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    tensors[next(name for name in sorted(tensors) if "proj" in name)][1, 1] += by
    save_file(tensors, path, {"format": "pt"})


CHANGES = {
    "weights": change_one_weight,
    "config": lambda: edit("model/config.json", rms_norm_eps=0.1),
    "generation config": lambda: edit("model/generation_config.json", repetition_penalty=1.5),
    "tokenizer": lambda: edit("model/tokenizer.json", normalizer={"type": "Lowercase"}),
}


@pytest.mark.parametrize("begin", [interrupt, finish])
@pytest.mark.parametrize("part", CHANGES)
def test_another_model_in_the_same_folder_is_refused(begin, part, capsys):
    begin()
    before = files()
    shutil.copytree("model", "original")
    CHANGES[part]()
    assert run() == run(rows=ROWS[:2]) == 2
    assert f"What differs: {part}." in capsys.readouterr().err
    assert files() == before

    os.utime("original/model.safetensors", (1, 1))
    assert run("--batch_size 2", model="original") == 0
    assert [each["id"] for each in lines()] == [1, 2, 3, 4]


@pytest.mark.parametrize("begin", [interrupt, finish])
def test_other_settings_are_refused(begin, capsys):
    begin()
    for flags, rows, message in [
        ("--repetition_penalty 2", ROWS, "repetition_penalty None, and this run has 2.0"),
        ("--bf16", ROWS, "differs: --dtype (then float32, now bfloat16)."),
        ("--ignore_generation_config all", ROWS, "ignore_generation_config None, and this run has 'all'"),
        ("--quantize int8", ROWS, "differs: --quantize (then none, now int8)."),
        ("", [ROWS[0] | {"min_new_tokens": 1}, *ROWS[1:]], "record of prompt 1"),
        ("", [ROWS[0], {"prompt": "two"}, *ROWS[2:]], "record of prompt 2"),
    ]:
        assert run(flags, rows) == 2
        assert message in capsys.readouterr().err
    assert run(rows=[*ROWS[:3], ROWS[3] | {"max_new_tokens": 1}]) == 0  # that record has not run yet


def test_an_adapter_counts_by_its_content(capsys):
    import peft

    lora = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained("model"), lora).save_pretrained("lora")
    finish("--peft_model lora")
    for copy in ("moved", "scaled"):
        shutil.copytree("lora", copy)
    change_one_weight("lora/adapter_model.safetensors")
    edit("scaled/adapter_config.json", lora_alpha=99)
    assert run() == run("--peft_model lora") == run("--peft_model scaled") == 2
    assert capsys.readouterr().err.count("What differs: adapter.") == 3
    assert run("--peft_model moved") == 0


def test_a_repositorys_own_code_counts(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    code = "from transformers import LlamaForCausalLM\n\nclass Own(LlamaForCausalLM):\n    scale = 1\n"
    Path("model/own.py").write_text(code)
    edit("model/config.json", auto_map={"AutoModelForCausalLM": "own.Own"})
    finish("--trust_remote_code")
    Path("model/own.py").write_text(code.replace("1", "20"))
    monkeypatch.setattr("optimum_gen.loading.skeleton._latest", {})  # as in a new process
    assert run("--trust_remote_code") == 2
    assert "What differs: the repository's code." in capsys.readouterr().err


def test_fp8_counts_by_its_settings_and_measurements():
    def digest(largest, **settings):
        Path("fp8.json").write_text(json.dumps({"mode": "QUANTIZE", **settings}))
        with mock.patch.object(fingerprint.store, "load", return_value={"lm_head": largest}):
            return fingerprint._digest_fp8(mock.Mock(fp8=mock.Mock(config=read_config("fp8.json"))))

    assert digest(1.0) == digest(1.0, dump_stats_path="moved/measure")
    assert len({digest(1.0), digest(2.0), digest(1.0, scale_method="maxabs_pow2")}) == 3


@pytest.mark.parametrize("chat", ["", "--use_chat_template"])
def test_a_journal_of_the_first_release_resumes_once_the_user_vouches(chat, capsys):
    assert run(chat) == 0
    whole = lines()
    Path("out.jsonl.origin").unlink()
    Path("out.jsonl").write_text(json.dumps(whole[0]) + "\n")
    header = {"format_version": 1, "settings": {"model": os.path.realpath("model"), **FIRST_SETTINGS}}
    header["settings"]["use_chat_template"] = bool(chat)
    Path("out.jsonl.pending").write_text(f"{json.dumps(header)}\n{json.dumps({'index': 2, 'result': whole[2]})}\n")
    shutil.copytree("model", "other")
    assert run(chat) == 2
    assert "If the weights are the same, add --same_model" in capsys.readouterr().err
    vouched = f"{chat} --same_model"
    assert run(vouched, model="other") == 2
    others = ("--tokenizer other", "--bf16", "--seed 1", "--chat_template {{messages[0].content}}")
    assert {run(f"{vouched} {flags}") for flags in others} == {2}
    assert run(vouched) == run(chat) == 0
    assert lines() == whole


@pytest.mark.parametrize("loss", ["deleted", "damaged", "replaced"])
def test_results_without_a_record_resume_once_the_user_vouches(loss, capsys):
    finish()
    if loss == "deleted":
        Path("out.jsonl.origin").unlink()
    elif loss == "damaged":
        edit("out.jsonl.origin", fingerprint=3)
    else:
        Path("out.jsonl").write_text("".join(json.dumps(each | {"text": "other"}) + "\n" for each in lines()))
    before = files()
    assert run() == 2
    assert "add --same_model" in capsys.readouterr().err
    assert files() == before
    assert run("--same_model") == 0
    change_one_weight()
    assert run("--same_model") == 2  # no word outweighs a record


def test_another_transformers_leaves_only_the_weights_certain(capsys):
    finish()
    stored = json.loads(Path("out.jsonl.origin").read_text())["fingerprint"]
    edit("out.jsonl.origin", fingerprint=stored | {"transformers": "4.0", "config": "other", "weights": "other"})
    assert run("--same_model") == 2
    edit("out.jsonl.origin", fingerprint=stored | {"transformers": "4.0", "config": "other"})
    assert run() == 2
    assert "under transformers 4.0, which read these differently: config. If" in capsys.readouterr().err
    assert run("--same_model") == 0


def test_a_job_that_measures_for_fp8_does_not_resume(capsys):
    finish("--quant_config maxabs_measure")
    assert run("--quant_config maxabs_measure") == 2
    assert "would miss the prompts that are done" in capsys.readouterr().err


def test_the_journal_and_the_record_are_as_private_as_the_results():
    Path("out.jsonl").touch(0o600)
    interrupt()
    assert Path("out.jsonl.pending").stat().st_mode & 0o777 == 0o600
    assert run() == 0
    assert Path("out.jsonl.origin").stat().st_mode & 0o777 == 0o600


def test_nan_in_a_chat_is_written_as_null_and_resumes():
    rows = [{"messages": [{"role": "user", "content": "NaN", "weight": value}]} for value in (float("nan"), 1e999)]
    assert run(rows=rows[:1]) == run(rows=rows) == 0
    assert [each["messages"] for each in lines()] == [[{"role": "user", "content": "NaN", "weight": None}]] * 2
