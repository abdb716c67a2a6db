"""The last line of a plan is a command. Pasted, it runs what was planned."""

import json
import shlex
from pathlib import Path

import pytest
from cli.typing_in import run

from optimum_gen.cli import model_flags, spawn
from optimum_gen.cli.commands import parser_of
from support.checkpoints import save_tiny

MODEL = "my model's $folder"
AWKWARD = (
    "--dtype bfloat16 --no-use_hpu_graphs --use_flash_attention false --quantize int8 --bucket_size=-1 --batch_size 1"
)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    save_tiny((folder := tmp_path_factory.mktemp("plans")) / MODEL, hidden_size=64)
    return folder


@pytest.fixture
def pasted(home, monkeypatch):
    """The arguments that a shell makes of a plan's command."""
    monkeypatch.chdir(home)

    def pasted(flags):
        status, out, err = run("plan", MODEL, *flags.split())
        assert status == 0, err
        program, *arguments = shlex.split(out.splitlines()[-1])
        assert program == "optimum-gen"
        return arguments

    return pasted


def test_a_timed_run_has_the_planned_sizes(pasted):
    arguments = pasted("--batch_size 3 --max_input_tokens 20 --max_new_tokens 4 --end_strings=-x --end_strings zz")
    status, out, _ = run(*arguments, "-d", "cpu", "--no-use_hpu_graphs", "--warmup", "0", "--output_dir", ".")
    assert status == 0
    assert "Generating for shape, 20" in out
    assert [len(each["token_ids"]) for each in json.loads(Path("results.json").read_text())["completions"]] == [4] * 3


def test_a_job_runs(pasted):
    Path("prompts.txt").write_text("one\ntwo\n")
    assert run(*pasted("--cards 1 --max_new_tokens 2"), "-d", "cpu", "--no-use_hpu_graphs")[0] == 0
    assert len(Path("results.jsonl").read_text().splitlines()) == 2


@pytest.mark.parametrize(
    ("flags", "command", "ranks", "replicas"),
    [
        ("", "generate", 1, None),
        ("--world_size 2", "generate", 2, None),
        ("--cards 4", "generate", 1, 4),
        ("--server --max_new_tokens 9", "serve", 1, None),
        ("--server --world_size 2 --warm_up_scoring", "serve", 2, None),
        ("--server --cards 8", "serve", 1, 8),
    ],
)
def test_the_command_has_the_plans_options_and_no_secret(pasted, flags, command, ranks, replicas):
    arguments = pasted(f"{flags} {AWKWARD} --token hf_secret")
    assert "hf_secret" not in arguments
    if ranks > 1:
        job = spawn.parse_job(arguments[1:])
        assert (arguments[0], job.world_size) == ("spawn", ranks)
        arguments = job.program[2:]
    assert arguments[0] == command
    args = parser_of(command).parse_args(arguments[1:])
    assert (model_flags.model_name(args), args.replicas, args.max_new_tokens) == (MODEL, replicas, None)
    planned = parser_of("plan").parse_args([MODEL, *AWKWARD.split()])
    assert model_flags.read_options(args) == model_flags.read_options(planned)


@pytest.mark.parametrize("flags", ["", "--bucket_size 64 --bucket_internal"])
def test_a_replica_is_planned_as_the_server_that_the_command_starts(home, flags):
    alone, replicated = (
        run("plan", str(home / MODEL), "--server", *flags.split(), *more)[1] for more in ([], ["--cards", "1"])
    )
    assert replicated.partition("Splits of")[0] == alone.partition("To run it")[0]


def test_a_run_that_does_not_fit_gets_no_command(home):
    _, out, _ = run("plan", str(home / MODEL), "--cache_tokens", str(2**40))
    assert "does not fit" in out
    assert "optimum-gen" not in out.splitlines()[-1]
