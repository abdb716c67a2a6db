"""Batch jobs through the command line, on a tiny checkpoint."""

import ast
import gc
import json
import math
import random
import signal
import subprocess
import sys

import datasets
import pytest
from standin.child import stand_in_environment

from optimum_gen import Generator, SamplingParams
from optimum_gen.cli.main import main, run
from optimum_gen.engine.core import EngineCore
from optimum_gen.engine.runner import Runner
from optimum_gen.engine.sequence import Sequence
from optimum_gen.engine.shapes import slots
from optimum_gen.generator import BATCHES_HELD
from support.checker import plain_greedy, tiny_model
from support.checkpoints import ROOT, byte_tokenizer, save_tiny

TOKENIZER = byte_tokenizer()
CHAT = [{"role": "user", "content": "Hi"}]
# The first takes longest, so that the others finish before their turn.
SAMPLED = [{"prompt": "same", "max_new_tokens": count} for count in (40, 3, 9, 4, 12, 5, 7, 3, 8)]
# The command, sent SIGKILL in the middle of a step once six prompts have finished.
KILLED = """
import os, signal, sys
from optimum_gen.cli.main import main, run
from optimum_gen.engine.core import EngineCore

def step(engine, real=EngineCore.step, finished=[]):
    news = real(engine)
    if len(finished) >= 6:
        os.kill(os.getpid(), signal.SIGKILL)
    finished.extend(output for output in news if output.is_last)
    return news

EngineCore.step = step
main(sys.argv[1:])
"""


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    return folder, save_tiny(folder)


@pytest.fixture
def job(checkpoint, tmp_path, monkeypatch):
    """Runs the command in a folder of its own, with `rows` in in.jsonl."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")

    def job(flags, rows=None, command="generate"):
        if rows is not None:
            (tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return run(command, [str(checkpoint[0]), "--device", "cpu", *flags.split()])

    return job


@pytest.fixture
def no_weights(monkeypatch):
    monkeypatch.setattr(Generator, "from_startup", lambda _: pytest.fail("the weights were loaded"))


def results(name="out.jsonl"):
    with open(name, encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def expected(model, tokens, count):
    made = plain_greedy(model, tokens, count)
    made = made[: made.index(2) + 1] if 2 in made else made
    text = TOKENIZER.decode(made, skip_special_tokens=True)
    counts = {"prompt_tokens": len(tokens), "completion_tokens": len(made)}
    return {"text": text, "token_ids": made, "finish_reason": "eos" if 2 in made else "length"} | counts


def test_results_match_transformers_in_input_order(job, checkpoint, capsys):
    rows = [{"id": "x", "prompt": "café", "max_new_tokens": 20}, {"messages": CHAT}, "plain"]
    assert job("--prompt_file in.jsonl --batch_size 2 --max_new_tokens 4", rows) == 0
    model, encode = checkpoint[1], TOKENIZER.encode
    output = capsys.readouterr()
    assert [json.loads(line) for line in output.out.splitlines()] == [
        {"id": "x", "prompt": "café"} | expected(model, encode("café"), 20),
        {"id": 2, "prompt": None, "messages": CHAT} | expected(model, encode("<user>Hi</s><assistant>"), 4),
        {"id": 3, "prompt": "plain"} | expected(model, encode("plain"), 4),
    ]
    assert "3 of 3 answers were cut" in output.err
    assert "\r" not in output.err  # a log gets no progress bar


def test_a_job_stops_at_eos(job, checkpoint, tmp_path):
    [first] = plain_greedy(checkpoint[1], TOKENIZER.encode("a"), 1)
    save_tiny(tmp_path / "model", eos_token_id=first)
    (tmp_path / "in.txt").write_text("a\n")
    assert main(["generate", "model", "-d", "cpu", "--prompt_file", "in.txt", "--output_file", "out.jsonl"]) == 0
    assert [(each["token_ids"], each["finish_reason"]) for each in results()] == [([first], "eos")]


def test_a_prompt_that_is_too_long_fails_alone(job, request):
    flags = "--prompt_file in.jsonl --output_file out.jsonl --max_new_tokens 6"
    assert job(flags, ["a" * 250, "b" * 251, "c"]) == 3
    assert ["error" in each for each in results()] == [False, True, False]
    assert "251 tokens" in results()[1]["error"]
    request.getfixturevalue("no_weights")
    assert job(flags + " --resume") == 3
    assert len(results()) == 3


def test_a_prompt_without_a_right_answer_fails_alone(job, tmp_path, capsys):
    model = save_tiny(tmp_path / "model", tie_word_embeddings=False)
    model.model.embed_tokens.weight.data[TOKENIZER.encode("!")[-1]] = math.nan
    model.save_pretrained("model")
    (tmp_path / "in.txt").write_text("a\n!\nb\n")
    command = ["generate", "model", "-d", "cpu", "--max_new_tokens", "1", "--batch_size", "2"]
    assert main([*command, "--prompt_file", "in.txt", "--output_file", "out.jsonl"]) == 3
    assert ["NaN" in each.get("error", "") for each in results()] == [False, True, False]
    assert [len(each.get("token_ids", ())) for each in results()] == [1, 0, 1]
    for flags in ([], ["--stream"]):
        assert main([*command, "--prompt", "!", *flags]) == 1
        assert "NaN" in capsys.readouterr().err.rpartition("\nerror: ")[2]


def test_a_chat_may_have_typed_parts_and_ends_at_the_tokenizers_eos(job, monkeypatch):
    submit, submitted = EngineCore.submit, []
    monkeypatch.setattr(
        EngineCore, "submit", lambda engine, key, request: submitted.append(request) or submit(engine, key, request)
    )
    rows = [{"messages": CHAT}, {"messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]}, "plain"]
    assert job("--prompt_file in.jsonl --output_file out.jsonl --max_new_tokens 3", rows) == 0
    assert results()[0]["token_ids"] == results()[1]["token_ids"]
    assert [each.params.is_chat for each in submitted] == [True, True, False]


def test_truncation_is_recorded(job):
    flags = "--prompt_file in.jsonl --output_file out.jsonl --max_new_tokens 1 --max_input_tokens 3"
    assert job(flags, ["abcdef", "ab", {"messages": CHAT}]) == 3
    assert [each.get("truncated_prompt") for each in results()] == ["abc", None, None]


def test_samples_depend_on_neither_batching_nor_resuming(job, monkeypatch, capsys):
    flags = "--prompt_file in.jsonl --do_sample --ignore_eos --output_file"
    assert job(f"{flags} whole.jsonl", SAMPLED) == 0
    assert len({tuple(each["token_ids"][:3]) for each in results("whole.jsonl")}) == len(SAMPLED)

    step, finished = EngineCore.step, []

    def interrupted_step(engine):
        if len(finished) == 4:
            raise KeyboardInterrupt
        return counted_step(engine)

    def counted_step(engine):
        news = step(engine)
        finished.extend(output for output in news if output.is_last)
        return news

    monkeypatch.setattr(EngineCore, "step", interrupted_step)
    assert job(f"{flags} out.jsonl --batch_size 2") == 130
    assert f"4 of {len(SAMPLED)} prompts are done. Run the same command with --resume" in capsys.readouterr().err
    assert results() == []
    monkeypatch.setattr(EngineCore, "step", counted_step)
    assert job(f"{flags} out.jsonl --batch_size 2") == 2
    assert job(f"{flags} out.jsonl --resume --temperature 0.5") == 2
    assert job(f"{flags} out.jsonl --resume --batch_size 3") == 0
    assert len(finished) == len(SAMPLED)
    assert results() == results("whole.jsonl")


def test_after_sigkill_resuming_redoes_nothing_and_loses_nothing(job, checkpoint, monkeypatch):
    rows = [SAMPLED[1], SAMPLED[3], {"prompt": "slow", "max_new_tokens": 90}, *SAMPLED[1:]]
    flags = "--prompt_file in.jsonl --do_sample --ignore_eos --batch_size 2 --output_file"
    assert job(f"{flags} whole.jsonl", rows) == 0
    command = [sys.executable, "-c", KILLED, "generate", checkpoint[0], "-d", "cpu", *flags.split(), "out.jsonl"]
    killed = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert results() == results("whole.jsonl")[:2]  # the other four wait in the journal, behind the slow one

    submit, submitted = EngineCore.submit, []
    monkeypatch.setattr(
        EngineCore, "submit", lambda engine, key, request: submitted.append(request) or submit(engine, key, request)
    )
    assert job(f"{flags} out.jsonl --resume") == 0
    assert len(submitted) == len(rows) - 6
    assert results() == results("whole.jsonl")


@pytest.mark.parametrize(
    ("flags", "rows", "message"),
    [
        ("--output_file out.jsonl", None, "--output_file needs --prompt_file or --dataset_name"),
        ("--resume", None, "--resume needs"),
        ("--column_name a", None, "--column_name needs"),
        ("--encoding utf-8", None, "--encoding needs --prompt_file"),
        ("--prompt_file in.jsonl --dataset_max_samples 2", None, "needs --dataset_name"),
        ("--prompt_file in.jsonl --run_partial_dataset", None, "needs --dataset_name"),
        ("--prompt_file in.jsonl --dataset_name a", None, "not both"),
        ("--prompt_file in.jsonl --resume", None, "--resume needs --output_file"),
        ("--prompt_file in.jsonl --prompt a", None, "--prompt does not go with"),
        ("--prompt_file in.jsonl --stream", None, "--stream does not go with"),
        ("--prompt_file in.jsonl --do_sample --num_return_sequences 2", None, "one result for each prompt"),
        ("--prompt_file in.jsonl", None, "Cannot read in.jsonl"),
        ("--prompt_file in.jsonl --encoding hex", ["a"], "not a text encoding"),
        ("--prompt_file in.jsonl --output_file in.jsonl", ["a"], "in.jsonl exists"),
        ("--prompt_file in.jsonl --output_file .", ["a"], "it is a folder"),
        ("--prompt_file in.jsonl --output_file out.jsonl", ["a", {"prompt": 5}], "in.jsonl, line 2"),
        ("--prompt_file in.jsonl --output_file out.jsonl", ["a", "\ud800"], "line 2: Prompt 2 is not valid Unicode"),
        ("--prompt_file in.jsonl", [{"prompt": "a", "num_beams": 2, "num_return_sequences": 2}], "line 1: A job"),
        ("--dataset_name in.jsonl --column_name b", [{"a": "x"}], "it has no 'b'"),
        ("--dataset_name in.jsonl", [{"a": "x"}, {"a": ""}], "in.jsonl, row 2"),
    ],
)
def test_refusals_come_before_the_weights(job, no_weights, capsys, tmp_path, flags, rows, message):
    assert job(flags, rows) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.glob("out*"))


def test_flags_that_cannot_act_get_a_notice(job, capsys):
    assert job("--prompt_file in.jsonl --max_new_tokens 1 --warmup 2 --n_iterations 3 --output_dir x", ["a"]) == 0
    assert "--warmup --n_iterations --output_dir" in capsys.readouterr().err
    flags = "--prompt_file in.jsonl --max_new_tokens 1 --include_end_string --top_k 3 --keep_columns Topic tpoic"
    assert job(flags, [{"prompt": "a", "topic": "b"}]) == 0
    err = capsys.readouterr().err
    assert all(part in err for part in (": --include_end_string\n", ": --top_k\n", "its prompt: 'tpoic'\n"))
    assert job(flags, ["a", {"prompt": "a", "stop_token_ids": [7], "do_sample": True}]) == 0
    assert "No effect" not in capsys.readouterr().err


def test_a_constraint_does_not_keep_a_prompt_from_being_cut(job):
    flags = "--prompt_file in.jsonl --output_file out.jsonl --use_chat_template --max_input_tokens 6 --choices x"
    assert job(flags, ["a long prompt"]) == 0
    assert [(each["truncated_prompt"], each["message"]["content"]) for each in results()] == [("a l", "x")]


def test_a_dataset_run_keeps_the_labels_and_counts_real_tokens(job, checkpoint, capsys):
    texts = [f"a question of more than sixteen tokens, number {number}" for number in range(3)]
    test = datasets.Dataset.from_dict({"temperature": [-4] * 3, "question": texts, "answer": ["no"] * 3})
    datasets.DatasetDict(train=datasets.Dataset.from_dict({"question": ["no"]}), test=test).save_to_disk("data")
    flags = "--dataset_name data --column_name question --batch_size 2 --max_new_tokens 3"
    assert job(flags, command="run_generation") == 0
    lines = capsys.readouterr().out.splitlines()

    def after(label):
        return [line.removeprefix(label) for line in lines if line.startswith(label)]

    made = [expected(checkpoint[1], TOKENIZER.encode(text), 3) for text in texts]
    wholes = [text + each["text"] for text, each in zip(texts, made, strict=True)]
    assert after("Batch n°") == ["1", "2"]
    assert list(map(ast.literal_eval, after("Input: "))) == [texts[:2], texts[2:]]
    assert list(map(ast.literal_eval, after("Output: "))) == [wholes[:2], wholes[2:]]
    [throughput], [runtime] = after("Throughput (including tokenization) = "), after("Total runtime for dataset: ")
    assert float(throughput.split()[0]) * float(runtime) == pytest.approx(sum(len(each["token_ids"]) for each in made))
    assert len(after("Max memory allocated") + after("Graph compilation duration")) == 2


def test_part_of_a_dataset(job):
    datasets.Dataset.from_dict({"text": [f"row {number}" for number in range(1, 31)]}).to_parquet("data.parquet")

    def rows(name, flags):
        assert job(f"--dataset_name data.parquet --max_new_tokens 1 --output_file {name} {flags}") == 0
        assert all(each["prompt"] == f"row {each['id']}" for each in results(name))
        return [each["id"] for each in results(name)]

    sample = rows("a", "--dataset_max_samples 5")
    assert len(sample) == 5
    assert sorted(sample) == sample == rows("b", "--dataset_max_samples 5")
    assert sample != rows("c", "--dataset_max_samples 5 --seed 1")
    assert rows("d", "--run_partial_dataset --n_iterations 2 --batch_size 2") == [1, 2, 3, 4]


def test_refilling_takes_nearly_the_least_possible_steps():
    """The model is made to walk up its vocabulary, so a prompt's one token decides when it reaches EOS or a stop."""
    words = [f"[{number}]" for number in range(257)]
    tokenizer = byte_tokenizer(words)
    size, first = len(tokenizer), len(tokenizer) - len(words)
    shape = {"vocab_size": size, "num_hidden_layers": 1, "max_position_embeddings": 512}
    model = tiny_model("llama", **shape, eos_token_id=size - 1, tie_word_embeddings=False, seed=1)
    for name, parameter in model.model.named_parameters():
        if "o_proj" in name or "down_proj" in name:
            parameter.zero_()
    model.model.norm.weight.fill_(1)
    embeddings = model.model.embed_tokens.weight
    model.lm_head.weight.copy_((embeddings / embeddings.norm(dim=1, keepdim=True)).roll(1, 0))
    generator = Generator(model, tokenizer, device="cpu", batch_size=8)

    lengths = [random.Random(index).randint(8, 256) for index in range(200)]
    tasks = [
        ([size - 1 - length], SamplingParams(max_new_tokens=300))
        if index % 2
        else ([first], SamplingParams(max_new_tokens=300, end_strings=[words[length]]))
        for index, length in enumerate(lengths)
    ]
    keyed = ((index, [generator.processor.request(*task)]) for index, task in enumerate(tasks))
    completions = {index: output.result[0] for index, [output] in generator.as_finished(keyed)}
    assert [len(completions[index].token_ids) for index in range(200)] == lengths
    assert {each.finish_reason for each in completions.values()} == {"eos", "end_string"}
    least = math.ceil(sum(length - 1 for length in lengths) / 8)  # a first token comes from its prompt's step
    assert least <= generator.engine.decode_steps <= 1.15 * least


def test_only_a_few_batches_are_held():
    generator = Generator(tiny_model("llama"), device="cpu", batch_size=2)
    gc.collect()
    before, taken = sum(type(each) is Sequence for each in gc.get_objects()), []
    params = SamplingParams(max_new_tokens=2)
    keyed = (taken.append(key) or (key, [generator.processor.request([5], params)]) for key in range(100))
    for done, _ in enumerate(generator.as_finished(keyed)):
        assert len(taken) - done <= BATCHES_HELD * 2
        if done == 90:
            gc.collect()
            assert sum(type(each) is Sequence for each in gc.get_objects()) - before <= BATCHES_HELD * 2 + 2
    assert done == 99


def test_two_gaudi_ranks_with_graphs_read_standard_input(job, checkpoint):
    """On the stand-in. The long prompt comes late, and must find its cache and graphs ready."""
    rows = [*SAMPLED, {"prompt": "x" * 300}, {"prompt": "y" * 100, "max_new_tokens": 3}]
    flags = "--do_sample --ignore_eos --batch_size 2 --prompt_file"
    assert job(f"{flags} in.jsonl --output_file out.jsonl", rows) == 3
    launch = [sys.executable, ROOT / "scripts/gaudi_spawn.py", "--world_size", "2"]
    speed = "--use_hpu_graphs --bucket_size 64 --bucket_internal --parallel_strategy tp --verbose"
    with open("in.jsonl") as stdin:
        done = subprocess.run(
            [
                *launch,
                ROOT / "scripts/run_generation.py",
                checkpoint[0],
                *f"{speed} {flags} - --output_file two.jsonl".split(),
            ],
            stdin=stdin,
            capture_output=True,
            encoding="utf-8",
            env=stand_in_environment(PT_HPU_LAZY_MODE=1),
            timeout=600,
        )
    assert done.returncode == 3, done.stderr
    # Several Gaudi cards run in bfloat16, where a draw may differ.
    shapes = [(each["id"], len(each.get("token_ids", ()))) for each in results("two.jsonl")]
    assert shapes == [(each["id"], len(each.get("token_ids", ()))) for each in results()]
    assert "warm-up" in done.stderr
    assert "not covered by warm-up" not in done.stderr


def test_short_chats_in_slots_do_not_warm_up_a_whole_long_context(tmp_path, monkeypatch):
    save_tiny(tmp_path / "model", max_position_embeddings=8192)
    (tmp_path / "template.jinja").write_text("{% for message in messages %}{{ message.content }}{% endfor %}")
    record = {"messages": CHAT, "allowed_token_ids": [7], "stop_token_ids": [7]}
    (tmp_path / "in.jsonl").write_text(json.dumps(record))
    capacities, reserve = set(), Runner.reserve

    def noting(runner, capacity):
        capacities.add(capacity)
        return reserve(runner, capacity)

    monkeypatch.setattr(Runner, "reserve", noting)
    monkeypatch.chdir(tmp_path)
    flags = "--device cpu --bucket_internal --bucket_size 512 --chat_template template.jinja --prompt_file in.jsonl"
    assert main(["generate", "model", *flags.split()]) == 0
    assert capacities == {slots.SHORTEST_OPEN_SLOT}
