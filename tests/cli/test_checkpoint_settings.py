"""Commands and jobs take what their flags and records leave unset from the checkpoint."""

import json

import pytest

from optimum_gen import Generator, InputError, SamplingParams
from optimum_gen.cli import generate
from support.checkpoints import save_tiny

CHAT = [{"role": "user", "content": "hi"}]


def save(folder, **settings):
    save_tiny(folder, num_hidden_layers=1, max_position_embeddings=130)
    (folder / "generation_config.json").write_text(json.dumps({"suppress_tokens": [2], "eos_token_id": 2} | settings))
    return str(folder)


def job(tmp_path, model, record, *flags, habana_defaults=False):
    prompts, results = tmp_path / "prompts.jsonl", tmp_path / "results.jsonl"
    prompts.write_text(json.dumps(record))
    results.unlink(missing_ok=True)
    files = ["--prompt_file", str(prompts), "--output_file", str(results)]
    assert generate.main([model, "--device", "cpu", *files, *flags], habana_defaults) == 0
    return json.loads(results.read_text())


def test_a_job_and_a_batch_line_sample_as_python_does(tmp_path):
    model = save(tmp_path / "model", top_k=3, temperature=1.5, repetition_penalty=1.2, max_new_tokens=12)
    [expected] = Generator.from_pretrained(model, device="cpu").generate("hi", SamplingParams(do_sample=True, seed=27))
    assert job(tmp_path, model, {"prompt": "hi"}, "--do_sample")["text"] == expected.text
    line = {"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": {"prompt": "hi"}}
    assert job(tmp_path, model, line)["response"]["body"]["choices"][0]["text"] == expected.text


@pytest.mark.parametrize("beams", [1, 3])
def test_one_pass_prints_what_python_gives(beams, tmp_path):
    model = save(tmp_path / "model", num_beams=beams, max_new_tokens=9)
    [expected] = Generator.from_pretrained(model, device="cpu").generate("hi")
    assert generate.main([model, "--device", "cpu", "--prompt", "hi", "--output_dir", str(tmp_path)]) == 0
    assert json.dumps(expected.text)[1:-1] in json.dumps(json.loads((tmp_path / "results.json").read_text()))


def test_verify_refuses_a_checkpoints_beams(tmp_path):
    with pytest.raises(InputError, match="Add --num_beams 1"):
        generate.main([save(tmp_path, num_beams=2), "--device", "cpu", "--prompt", "hi", "--verify"])


def test_a_jobs_chat_runs_to_its_end(tmp_path):
    result = job(tmp_path, save(tmp_path / "model"), {"messages": CHAT})
    assert result["prompt_tokens"] + result["completion_tokens"] == 130


def test_run_generation_keeps_optimum_habanas_defaults(tmp_path):
    model = save(tmp_path / "model", top_k=1, num_beams=2, max_new_tokens=5)
    params = SamplingParams(do_sample=True, seed=27, top_k=0, num_beams=1, max_new_tokens=100)
    [expected] = Generator.from_pretrained(model, device="cpu").generate("hi", params)
    assert job(tmp_path, model, {"prompt": "hi"}, "--do_sample", habana_defaults=True)["text"] == expected.text
