"""What release 70386aa answered and stored, and the code that its docs told users to write."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from released import usage
from released.compare import DATA, assert_kept, stored

from optimum_gen import Generator, SamplingParams
from optimum_gen.cli.main import main
from optimum_gen.diagnostics.tiny import tiny_model
from optimum_gen.jobs.records import read_records
from optimum_gen.parallel.join import join

ANSWERS = stored("answers.json")
# A count is now a counter, whose name Prometheus wants to end in _total. The changelog lists the new names.
del ANSWERS["server"]["GET /metrics"]["optimum_gen_graphs_compiled"]
ANSWERS["server"]["GET /metrics"]["optimum_gen_graphs_compiled_total"] = "counter"
TOKENS = [5, 9, 3, 7, 11]


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("QUANT_CONFIG", raising=False)


def read(file):
    return json.loads(Path(file).read_text())


def read_lines(file):
    return [json.loads(line) for line in Path(file).read_text().splitlines()]


def assert_close(ours, plain):
    torch.testing.assert_close(ours, plain, atol=1e-4, rtol=0)


def test_the_python_api_gives_the_same_answers():
    assert_kept(ANSWERS["python"], usage.python_answers(), ordered=True)


def test_the_routes_give_the_same_answers():
    answers = usage.server_answers()
    assert answers["GET /v1/models/tiny"][1]["id"] == "tiny"
    chat = "POST /v1/chat/completions"  # "message" is also where an error has its wording, which may change
    assert_kept(ANSWERS["server"][chat], answers[chat], varying={"id", "created"})
    assert_kept(ANSWERS["server"], answers, varying={"id", "created", "message"})


def test_a_timed_run_keeps_its_labels_and_results_json():
    assert_kept(ANSWERS["labels"], usage.timed_run())
    timings = {"throughput", "avg_first_token_latency", "avg_rest_token_latency", "avg_e2e_latency"}
    assert_kept(stored("results.json"), read("results.json"), varying=timings, ordered=True)


def test_the_self_check_keeps_its_report():
    usage.self_check()
    released = stored("check.json")
    varying = {"difference", *released["runs"][0]["environment"]}
    assert_kept(released, read("check.json"), varying=varying, ordered=True)


def test_a_job_writes_the_same_lines():
    assert main(usage.JOB) == 0
    assert_kept(read_lines(DATA / "whole-job.jsonl"), read_lines("job.jsonl"), ordered=True)


def test_an_interrupted_job_resumes_and_redoes_nothing():
    model = json.dumps(os.path.realpath(usage.MODEL))[1:-1]
    for name in ("job.jsonl", "job.jsonl.pending"):  # the mark tells a kept result from one that was made again
        text = (DATA / name).read_text().replace('"finish_reason"', '"kept": true, "finish_reason"')
        Path(name).write_text(text.replace(usage.MODEL_IN_JOURNAL, model))
    assert main([*usage.JOB, "--resume"]) == 2  # the journal does not record the weights
    resume = [*usage.JOB, "--resume", "--same_model"]
    assert main([*resume, "--repetition_penalty", "2"]) == 2  # the journal's settings still count
    assert main(resume) == 0
    results = read_lines("job.jsonl")
    assert_kept(read_lines(DATA / "whole-job.jsonl"), results)
    assert [result["id"] for result in results if "kept" in result] == ["first", "early"]
    assert len(results) == 4
    assert not Path("job.jsonl.pending").exists()


def test_stored_measurements_quantize_to_the_same_model():
    shutil.copytree(DATA / "measurements", "hqt_output")
    assert_kept(ANSWERS["quantized"], usage.quantized_logits())


def test_measuring_writes_the_same_files():
    usage.measure()
    for file in (DATA / "measurements").iterdir():
        assert Path("hqt_output", file.name).is_file()
        if file.suffix == ".json":
            assert_kept(read(file), read(Path("hqt_output", file.name)))


def test_the_model_takes_and_returns_a_mutable_cache():
    model = tiny_model("llama")
    generator, plain = Generator(model, device="cpu"), model(torch.tensor([TOKENS])).logits
    logits, cache, losses = generator.model([TOKENS[:4]])
    assert_close(logits, plain[:, :4])
    assert losses is None
    assert type(cache) is type(cache[0]) is list
    assert [(*tensor.shape[:2], tensor.shape[3]) for pair in cache for tensor in pair] == [(1, 2, 8)] * 4
    cache[0][0] = cache[0][0].clone()
    output = generator.model([TOKENS[4:]], positions=[4], past_key_values=cache)
    assert_close(output.logits, plain[:, 4:])
    output.past_key_values[0][1] = torch.zeros_like(output.past_key_values[0][1])
    assert (generator.model([TOKENS[4:]], [4], output.past_key_values).logits - plain[:, 4:]).abs().max() > 0.01


def test_the_engines_cache_can_be_read_and_assigned():
    generator = Generator(tiny_model("llama"), device="cpu", use_hpu_graphs=False, reuse_cache=True)
    params = SamplingParams(max_new_tokens=3)
    completions = generator.generate([TOKENS], params)
    expected = generator.model([TOKENS]).past_key_values
    for pair, expected_pair in zip(generator.past_key_values, expected, strict=True):
        assert type(pair) is list
        for tensor, expected_tensor in zip(pair, expected_pair, strict=True):
            assert_close(tensor[:, :, :5], expected_tensor[:, :, :5])
    generator.past_key_values[0][0] = generator.past_key_values[0][0].clone()
    generator.past_key_values = [tuple(pair) for pair in generator.past_key_values]
    assert generator.generate([TOKENS], params) == completions
    assert generator.graphs_built == 0


def test_expert_load_and_balance_losses():
    model = tiny_model("mixtral")
    generator = Generator(model, device="cpu", count_expert_load=True)
    generator.generate([TOKENS], SamplingParams(max_new_tokens=1))
    loads, config = generator.engine.decoder.expert_load(), model.config
    expected = (config.num_local_experts, len(TOKENS) * config.num_experts_per_tok)
    assert {layer: (len(load), sum(load)) for layer, load in loads.items()} == {0: expected, 1: expected}
    output = generator.model([TOKENS], attention_mask=[[1, 1, 1, 1, 0]], output_moe_losses=True)
    assert [loss.item() > 0 for loss in output.moe_losses] == [True, True]


def test_the_group_of_one_and_records():
    group, tensor = join("gloo", use_deepspeed=False), torch.ones(2)
    group.all_reduce(tensor)
    assert (group.rank, group.size, group.share("request"), tensor.tolist()) == (0, 1, "request", [1, 1])
    record, *_ = read_records(str(DATA / "prompts.jsonl"))
    assert (record.id, record.prompt) == ("first", "first")
