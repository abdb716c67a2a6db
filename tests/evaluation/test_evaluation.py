"""The real harness on local tasks, with its own `hf` model as the reference."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import lm_eval
import pytest
import torch
from evaluation.local_tasks import FACTS, NAMES, metrics, responses, write_tasks
from lm_eval.api.instance import Instance
from lm_eval.api.registry import get_model
from lm_eval.tasks import TaskManager

from optimum_gen import Generator, InputError
from optimum_gen.cli import main as cli
from optimum_gen.cli.report import to_json
from optimum_gen.diagnostics.tiny import tiny_model
from optimum_gen.engine.runner import Runner
from optimum_gen.engine.shapes import SCORE_TOKENS
from optimum_gen.errors import GenerationError
from optimum_gen.evaluation import OptimumGenLM
from support.adapters import write_adapter
from support.chats import chat_tokenizer
from support.checkpoints import ROOT, SMOLLM, save_tiny
from support.scripted import scripted_model
from support.tokenizers import KINDS, make_tokenizer

CONTEXT = 512  # the tasks' passage has about 430 tokens


@pytest.fixture(scope="module", autouse=True)
def quick_harness():
    """Indexing the harness's own tasks and listing the installed packages would take seconds in every run."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TaskManager, "__init__", functools.partialmethod(TaskManager.__init__, include_defaults=False))
        patch.setattr("lm_eval.evaluator.add_env_info", lambda results: None)
        yield


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    save_tiny(folder, max_position_embeddings=CONTEXT)
    return str(folder)


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    return str(write_tasks(tmp_path_factory.mktemp("tasks"), sentences=5))


def evaluate(name, model, tasks, model_args="", **keywords):
    plain = "use_hpu_graphs=False," if name == "optimum-gen" and "use_hpu_graphs" not in model_args else ""
    return lm_eval.simple_evaluate(
        model=name,
        model_args=f"pretrained={model},dtype=float32,{plain}{model_args}",
        device="cpu",
        tasks=NAMES,
        task_manager=TaskManager(include_path=tasks),
        **keywords,
    )


@pytest.fixture(scope="module")
def reference(model, tasks):
    return evaluate("hf", model, tasks)


@pytest.fixture
def no_weights(monkeypatch):
    monkeypatch.setattr(Generator, "from_startup", lambda _: pytest.fail("the weights were loaded"))


def assert_same(results, reference):
    (numbers, others), (expected_numbers, expected_others) = responses(results), responses(reference)
    assert numbers == pytest.approx(expected_numbers, abs=1e-3, rel=0)
    assert others == expected_others
    assert metrics(results) == pytest.approx(metrics(reference), abs=1e-5, rel=0)
    assert numbers and any(isinstance(other, str) and other for other in others)


def requests(*arguments):
    return [Instance("loglikelihood", {}, each, index) for index, each in enumerate(arguments)]


@pytest.mark.parametrize(
    "model_args",
    [
        "batch_size=1",
        "batch_size=8",
        "batch_size=3,bucket_size=16,prefill_chunk=24",
        "batch_size=auto,reuse_cache=True",
    ],
)
def test_scores_match_hf(model, tasks, reference, model_args):
    assert len(reference["samples"]["local_choice"][0]["arguments"][0][0]) > 384
    assert_same(evaluate("optimum-gen", model, tasks, model_args), reference)


@pytest.mark.parametrize(
    ("model_args", "keywords"),
    [
        ("max_length=50", {}),  # contexts are cut, and perplexity takes several windows
        ("max_length=512", {"apply_chat_template": True, "num_fewshot": 1, "system_instruction": "Be brief."}),
        ("", {"gen_kwargs": "num_beams=2,repetition_penalty=1.3", "limit": 2}),
    ],
    ids=["short", "chat", "beams"],
)
def test_settings_match_hf(model, tasks, model_args, keywords):
    ours = evaluate("optimum-gen", model, tasks, model_args, batch_size=2, **keywords)
    assert_same(ours, evaluate("hf", model, tasks, model_args, **keywords))


@pytest.mark.slow
def test_a_real_model_matches_hf(tmp_path):
    tasks = str(write_tasks(tmp_path, sentences=1, facts=FACTS[:2]))
    assert_same(evaluate("optimum-gen", SMOLLM, tasks, batch_size=8), evaluate("hf", SMOLLM, tasks))


def test_a_context_is_computed_once_and_logits_in_parts(model, monkeypatch):
    steps, original = [], Runner.run

    def record(runner, batch, *others):
        steps.append((batch.shape, sum(len(work.tokens) for work in batch.rows.values())))
        return original(runner, batch, *others)

    monkeypatch.setattr(Runner, "run", record)
    lm = OptimumGenLM(model, device="cpu", batch_size=2)
    lm.loglikelihood(requests(*[(letter * 100, choice) for choice in ("ab", "cd", "ef") for letter in "xyz"]))
    assert sum(tokens for _, tokens in steps) <= 3 * (100 + 3 * 2)
    lm.loglikelihood_rolling(requests(("x" * 500,), ("y" * 500,)))
    assert max(shape.rows * shape.query_len for shape, _ in steps if shape.kind == "score") <= SCORE_TOKENS


def test_odd_requests(model):
    lm, hf = OptimumGenLM(model, device="cpu"), get_model("hf")(model, device="cpu", dtype="float32")
    odd = requests(("", "no context"), ("ends in spaces  ", "x"), ("<s>has its own BOS", "x"))
    assert [score for score, _ in lm.loglikelihood(odd)] == pytest.approx([score for score, _ in hf.loglikelihood(odd)])
    assert lm.loglikelihood(requests(("nothing follows", ""))) == [(0.0, True)]
    assert lm.loglikelihood_rolling(requests(("",))) == [0.0]
    assert OptimumGenLM(model, device="cpu", add_bos_token=True).tok_encode("a") == [1, *lm.tok_encode("a")]
    with pytest.raises(InputError, match="continuation has 513 tokens"):
        lm.loglikelihood(requests(("a", "b" * 513)))


def ours_and_hf(model, tokenizer, **arguments):
    return [kind(model, tokenizer=tokenizer, device="cpu", **arguments) for kind in (OptimumGenLM, get_model("hf"))]


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_tokenizer_matches_hf(kind):
    tokenizer = make_tokenizer(kind)
    ours, hf = ours_and_hf(tiny_model("llama", vocab_size=len(tokenizer)), tokenizer)
    pairs = requests(("the sky is ", "blue"), ("the ca", "ts."), ("", " blue"), ("<s>the", " 日"), ("a\n", "blue"))
    (scores, _), (expected, _) = (zip(*lm.loglikelihood(pairs), strict=True) for lm in (ours, hf))
    assert scores == pytest.approx(expected, abs=1e-3)
    [swallowed] = ours.worker.generator.score([("the cat", "s")])
    assert ours.loglikelihood(requests(("the cat", "s")))[0][0] == pytest.approx(swallowed.logprob)
    asked = requests(*[(text, {"until": ["\n"], "max_gen_toks": 9}) for text in ("the sky", "<s>the sky", "é")])
    assert ours.generate_until(asked) == hf.generate_until(asked)


@pytest.mark.parametrize(
    ("model_type", "fields", "limit"),
    [
        ("llama", {"max_position_embeddings": 16, "rope_scaling": {"rope_type": "linear", "factor": 4.0}}, 16),
        ("bloom", {}, 2048),
    ],
)
def test_the_context_limit_is_hfs(model_type, fields, limit):
    tokenizer = make_tokenizer("gemma")
    model = tiny_model(model_type, vocab_size=len(tokenizer), **fields)
    if model_type == "bloom":
        vars(model.config).pop("max_position_embeddings", None)
    ours, hf = ours_and_hf(model, tokenizer)
    assert ours.max_length == hf.max_length == limit
    assert OptimumGenLM(model, tokenizer=tokenizer, device="cpu", max_length=4 * limit).max_length == 4 * limit
    cached, text = [], requests(("a cat is blue." * 5,))
    ours.cache_hook.add_partial = lambda *entry: cached.append(entry)
    [total] = ours.loglikelihood_rolling(text)
    assert [total] == pytest.approx(hf.loglikelihood_rolling(text), abs=1e-3)
    assert cached == [("loglikelihood_rolling", text[0].args, total)]


@pytest.mark.parametrize(
    ("arguments", "settings", "stored", "answer"),
    [
        ({}, {"until": ["<|endoftext|>"]}, {}, "the sky"),
        ({"think_end_token": 3}, {}, {}, "sky is"),
        ({"think_end_token": "3", "enable_thinking": True}, {}, {}, "sky is"),
        ({"parallelize": False, "truncation": True}, {"top_k": -1, "top_p": 0}, {}, "the sky is"),
        ({}, {"until": [" the"]}, {}, "the sky is"),
        ({}, {"min_length": 9}, {}, "the sky is blue"),
        ({}, {"max_length": 5}, {}, "the sky"),
    ],
)
def test_generation_ends_as_with_hf(arguments, settings, stored, answer):
    tokenizer = make_tokenizer("llama_metaspace", additional_special_tokens=["<|endoftext|>"])
    pieces = ["▁the", "<user>", "▁sky", "<|endoftext|>", "▁is", "</s>", "▁blue", "</s>"]
    model = scripted_model({2: tokenizer.convert_tokens_to_ids(pieces)}, len(tokenizer))
    model.generation_config.update(**stored)
    asked = requests(("the", {"until": [], "max_gen_toks": 10} | settings))
    ours, hf = ours_and_hf(model, tokenizer, **arguments)
    assert ours.generate_until(asked) == hf.generate_until(asked) == [answer]


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("arguments", [{}, {"think_end_token": "</think>"}])
def test_stop_strings_act_behind_the_reasoning(special, arguments):
    tokenizer = chat_tokenizer("may think", ["<think>", "</think>"], special)
    script = tokenizer.encode("<think>x\n\ny</think>\n\nz\n\nw", add_special_tokens=False)
    model = scripted_model({len(tokenizer.encode("x")): script}, len(tokenizer))
    lm = OptimumGenLM(model, tokenizer=tokenizer, device="cpu", **arguments)
    assert lm.generate_until(requests(("x", {"until": ["\n\n"], "max_gen_toks": 30}))) == ["z"]


@pytest.mark.parametrize("analysis", ["", "<|channel|>analysis<|message|>x<|end|><|start|>assistant"])
def test_an_answer_loses_the_name_of_its_channel(analysis):
    markers = ["<|channel|>", "<|message|>", "<|start|>", "<|end|>"]
    tokenizer = chat_tokenizer("may think", markers, True)
    tokenizer.chat_template = "{# <|channel|>final #}{{ messages[0].content }}"
    script = tokenizer.encode(f"{analysis}<|channel|>final<|message|>z\n\nw", add_special_tokens=False)
    model = scripted_model({len(tokenizer.encode("x")): script}, len(tokenizer))
    lm = OptimumGenLM(model, tokenizer=tokenizer, device="cpu")
    assert lm.generate_until(requests(("x", {"until": ["\n\n"], "max_gen_toks": len(script)}))) == ["z"]


def test_a_named_model_takes_hfs_arguments(model, tmp_path):
    tokenizer = make_tokenizer("gemma", words=())
    tokenizer.chat_template = "{{ messages[0].content }}{{ enable_thinking }}"
    tokenizer.save_pretrained(tmp_path)
    place = {"subfolder": Path(model).name, "tokenizer": str(tmp_path), "use_fast_tokenizer": True}
    lm = OptimumGenLM(str(Path(model).parent), device="cpu", dtype="auto", enable_thinking=False, **place)
    assert lm.apply_chat_template([{"role": "user", "content": "a"}]) == "aFalse"
    lm = OptimumGenLM(model, device="cpu", chat_template="[{{ messages[0].content }}]")
    assert lm.apply_chat_template([{"role": "user", "content": "a"}]) == "[a]"
    with pytest.raises(InputError, match="gaudi_spawn"):
        OptimumGenLM(model, parallelize=True)


def test_nan_logits_stop_an_evaluation():
    tokenizer = make_tokenizer("gemma")
    model = scripted_model({}, len(tokenizer))
    model.lm_head.weight.fill_(torch.nan)
    lm = OptimumGenLM(model, tokenizer=tokenizer, device="cpu")
    with pytest.raises(GenerationError, match="NaN"):
        lm.generate_until(requests(("a", {"until": [], "max_gen_toks": 2})))
    with pytest.raises(GenerationError, match="NaN"):
        lm.loglikelihood(requests(("a", "b")))


def test_results_hold_null_for_what_json_lacks():
    results = {"perplexity": torch.inf, "samples": [(-torch.inf, "NaN"), {torch.nan}]}
    assert json.loads(to_json(results, 2, list)) == {"perplexity": None, "samples": [[None, "NaN"], [None]]}


def test_draws_differ_between_repeats_and_not_between_batches(model):
    settings = {"until": [], "temperature": 1.0, "max_gen_toks": 12}
    asked = requests(("a", settings), ("b", settings), ("b", settings))
    texts = OptimumGenLM(model, device="cpu").generate_until(asked)
    assert texts[1] != texts[2]
    assert OptimumGenLM(model, device="cpu", batch_size=2).generate_until(asked[1:]) == texts[1:]


def test_cached_requests_need_no_model(model, tasks, reference, tmp_path, request):
    evaluate("optimum-gen", model, tasks, use_cache=str(tmp_path / "cache"))
    request.getfixturevalue("no_weights")
    assert_same(evaluate("optimum-gen", model, tasks, use_cache=str(tmp_path / "cache")), reference)


def test_eval_takes_the_harness_arguments(model, tasks, reference, tmp_path, capsys):
    config = tmp_path / "config.yaml"
    config.write_text(f"batch_size: 2\nmodel_args: pretrained={model},token=hf_secret,device=cpu\n")
    flags = ["--config", config, "--tasks", "local_*", "--include_path", tasks, "-o", tmp_path / "out", "--log_samples"]
    assert cli.main(["eval", *map(str, flags)]) == 0
    [file] = tmp_path.glob("out/*/results*.json")
    results = json.loads(file.read_text())
    assert metrics(results) == pytest.approx(metrics(reference), abs=1e-5)
    assert (results["config"]["model"], results["max_length"]) == ("optimum-gen", CONTEXT)
    assert (results["model_source"], results["model_name"]) == ("optimum-gen", model)
    output = capsys.readouterr()
    assert "|local_choice" in output.out
    assert "hf_secret" not in output.out + output.err + file.read_text()


def script_flags(model, tasks, output):
    common = ["--model_name_or_path", model, "-d", "cpu", "--include_path", tasks, "--tasks", *NAMES]
    return [*common, "-o", str(output), "--log_samples"]


def test_run_lm_eval_takes_optimum_habanas_command_line(model, tasks, reference, tmp_path, capsys):
    output = tmp_path / "new" / "results.json"
    theirs = "--buckets 16 32 --batch_size 4 --use_kv_cache --trim_logits --warmup 0 --token hf_secret --show_config"
    assert cli.run("run_lm_eval", script_flags(model, tasks, output) + theirs.split()) == 0
    results = json.loads(output.read_text())
    assert_same(results, reference)
    assert (results["args"]["buckets"], results["args"]["token"]) == ([16, 32], "***")
    assert results["duration"] > 0
    printed = capsys.readouterr()
    assert "Max memory allocated                = " in printed.out
    assert printed.out.endswith(output.read_text())
    assert "--buckets has no effect" in printed.err and "decide: --warmup\n" in printed.err


def test_run_lm_eval_passes_samples_and_the_context_limit(model, tasks, tmp_path):
    flags = ["--tasks", "local_choice", "--samples", '{"local_choice": [2]}', "--metadata", '{"max_length": 40}']
    assert cli.run("run_lm_eval", script_flags(model, tasks, tmp_path / "out.json") + flags) == 0
    results = json.loads((tmp_path / "out.json").read_text())
    assert ([each["doc_id"] for each in results["samples"]["local_choice"]], results["max_length"]) == ([2], 40)


def test_run_lm_eval_writes_into_a_pipe_and_does_not_replace_it(model, tasks, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as processor:
        flags = [*script_flags(model, tasks, pipe), "--tasks", "local_choice", "--limit", "1"]
        assert cli.run("run_lm_eval", flags) == 0
        assert pipe.is_fifo()
        assert "local_choice" in json.load(processor)["results"]


@pytest.mark.parametrize(
    ("command", "flags", "message"),
    [
        ("run_lm_eval", "--tasks nowhere", "Tasks not found: nowhere"),
        ("run_lm_eval", "--include_path nowhere", "not a folder"),
        ("run_lm_eval", '--limit 1 --samples {"a":[1]}', "not both"),
        ("run_lm_eval", "--samples nowhere.json", "Cannot read nowhere.json"),
        ("run_lm_eval", "--fewshot_as_multiturn", "needs --apply_chat_template"),
        ("run_lm_eval", '--metadata {"max_length":513}', "from 2 to 512"),
        ("run_lm_eval", "--tasks local_generation --gen_kwargs typical_p=0.5", "'typical_p' is not supported"),
        ("run_lm_eval", "--tasks local_generation --gen_kwargs max_gen_toks=512", "no room"),
        ("run_lm_eval", "--tasks local_generation --gen_kwargs skip_special_tokens=False", "tokens' is not supported"),
        ("run_lm_eval", "-o .", "it is a folder"),
        ("eval", "--tasks nowhere", "Tasks not found: nowhere"),
        ("eval", "--model hf", "Drop --model"),
        ("eval", "--model_args bucket_sise=8", "Did you mean 'bucket_size'"),
        ("eval", "--log_samples", "--output_path"),
        ("eval", "--batch_size many", "batch_size must be a whole number"),
    ],
)
def test_refusals_come_before_the_weights(model, tasks, no_weights, tmp_path, capsys, command, flags, message):
    usual = ["--model_args", f"pretrained={model}", "--device", "cpu", "--include_path", tasks, "--tasks", NAMES[0]]
    usual = usual if command == "eval" else script_flags(model, tasks, tmp_path / "out.json")
    assert cli.run(command, usual + flags.split()) == 2
    assert message in capsys.readouterr().err


def test_adapters_that_no_request_could_choose_are_refused(tmp_path):
    write_adapter(save_tiny(tmp_path), tmp_path / "lora", 2)
    with pytest.raises(InputError, match="takes no --lora_modules"):
        OptimumGenLM(str(tmp_path), device="cpu", adapters={"a": tmp_path / "lora"})


def on_two_ranks(folder, *arguments, **variables):
    command = [sys.executable, ROOT / "scripts/gaudi_spawn.py", "--world_size", "2", *arguments]
    done = subprocess.run(command, cwd=folder, env=os.environ | variables, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    return done


def test_run_lm_eval_measures_for_fp8_on_two_ranks(model, tasks, reference, tmp_path):
    flags = [*script_flags(model, tasks, "out.json"), "--batch_size", "8", "--parallel_strategy", "tp"]
    config = str(ROOT / "quantization_config/maxabs_measure.json")
    done = on_two_ranks(tmp_path, ROOT / "scripts/run_lm_eval.py", *flags, QUANT_CONFIG=config)
    assert_same(json.loads((tmp_path / "out.json").read_text()), reference)
    assert done.stdout.count("Max memory allocated") == 1
    assert {file.stem[-3:] for file in tmp_path.glob("hqt_output/*.npz")} == {"0_2", "1_2"}


def test_ranks_that_each_run_the_harness_share_rank_zeros_cache(model, tasks, reference, tmp_path):
    """One process has cached a part, so rank 0 starts with answers that rank 1 lacks."""
    evaluate("optimum-gen", model, tasks, use_cache=str(tmp_path / "cache"), limit=1)
    on_two_ranks(tmp_path, Path(__file__).with_name("each_rank.py"), model, tasks, *NAMES, "--device", "cpu")
    assert_same(json.loads((tmp_path / "out.json").read_text()), reference)
