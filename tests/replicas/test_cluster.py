"""A cluster of two nodes on this machine, each with one core and two of the stand-in's cards.

The driver is pytest's own process, which has no Gaudi software.
"""

import contextlib
import functools
import json
import os
import socket
import subprocess
import sys
import time

import pytest
from evaluation.local_tasks import NAMES, responses, write_tasks
from replicas import faults
from standin.child import stand_in_environment

from optimum_gen.cli import model_flags, replica_flags
from optimum_gen.cli.main import main
from optimum_gen.replicas import private

CARDS = {"first": "2,3", "second": "6,7"}
REFUSAL_SECONDS = 30


@pytest.fixture(scope="module")
def address():
    private.prepare(is_private=True)
    with contextlib.ExitStack() as stack:
        head, path = None, stand_in_environment()["PYTHONPATH"]
        for name, cards in CARDS.items():
            variables = {"PYTHONPATH": path, "HABANA_VISIBLE_MODULES": cards, "NODE_NAME": name}
            head = stack.enter_context(private.private_node({"CPU": 1, "HPU": 2}, head, **variables))
        yield head


@pytest.fixture
def run(job, address, monkeypatch):
    monkeypatch.setattr(model_flags, "start", faults.start)
    return lambda *flags: main(job.command("--ray_address", address, *flags))


def test_every_option_reaches_a_replica(run, job, original, monkeypatch):
    flags = ["--device", "cpu", "--quantize", "int4", "--assistant_model", job.folder]
    with monkeypatch.context() as alone:
        alone.setattr(model_flags, "start", faults.real_start)
        assert main(job.command(*flags)) == job.STATUS
    wanted = job.results()
    job.output.unlink()
    assert run("--replicas", 1, *flags) == job.STATUS
    assert wanted != original.results()
    assert job.results() == wanted and job.seen()[0]["has_assistant"]


@pytest.mark.parametrize(("replicas", "ranks"), [(1, 1), (2, 1), (2, 2)])
def test_results_are_identical_on_the_cpu(replicas, ranks, run, job, original):
    split = ["--replicas", replicas, "--ranks_per_replica", ranks]
    assert run("--device", "cpu", "--parallel_strategy", "tp", *split) == job.STATUS
    assert job.results() == original.results()
    seen = job.seen()
    assert [each["ranks"] for each in seen] == [ranks] * ranks * replicas
    assert len({each["node"] for each in seen}) == replicas


def test_results_are_identical_on_the_stand_in_with_graphs_and_a_killed_replica(run, job, original, capsys):
    (job.folder / "kill-0").touch()
    assert run("--replicas", 2, "--use_hpu_graphs") == job.STATUS
    printed, log = capsys.readouterr()
    assert job.results() == original.results() and "died (1 so far)" in log and printed.startswith("\nStats:")
    seen = job.seen()
    assert len({each["cards"] for each in seen}) >= 2
    for each in seen:
        assert each["device"] == "hpu" and each["cards"] in CARDS[each["node"]].split(",")
        assert each["graphs"] == each["warm"] > 0


def test_two_replicas_of_two_cards_go_on_from_the_token_at_which_a_rank_was_killed(run, job, original, monkeypatch):
    monkeypatch.setattr(replica_flags, "start", functools.partial(replica_flags.start, is_live=True))
    (job.folder / "kill-1").touch()
    assert run("--replicas", 2, "--ranks_per_replica", 2, "--use_hpu_graphs", "--warmup", 0) == job.STATUS
    assert job.results() == original.results()
    assert (job.folder / "resumed-0").exists() and (job.folder / "resumed-1").exists()
    ranks = {(each["node"], each["cards"], each["rank"]) for each in job.seen()}
    assert ranks == {(node, cards, rank) for node, cards in CARDS.items() for rank in range(2)}


def test_an_evaluation_gives_the_same_answers(job, address, tmp_path):
    def evaluate(name, *flags):
        model = ["--model_args", f"pretrained={job.folder}", "--device", "cpu", "--batch_size", "2"]
        tasks = ["--tasks", *NAMES, "--include_path", str(write_tasks(tmp_path, 2)), "--log_samples"]
        assert main(["eval", *model, *tasks, "--output_path", str(tmp_path / name), *flags]) == 0
        files = {task: next((tmp_path / name).rglob(f"samples_{task}_*")) for task in NAMES}
        samples = {task: map(json.loads, file.read_text().splitlines()) for task, file in files.items()}
        return list(map(number_or_text, responses({"samples": samples})[1]))

    def number_or_text(answer):
        with contextlib.suppress(ValueError):
            return float(answer)
        return answer

    alone = evaluate("alone")
    assert len(alone) == 30 and evaluate("two", "--replicas", "2", "--ray_address", address) == pytest.approx(alone)
    assert json.loads(next((tmp_path / "two").rglob("results*")).read_text())["config"]["model_replicas"] == 2


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--replicas", 5], "5 x 1 HPU, each on one node, but the cluster has room for 4: it has 4 HPU on 2 nodes"),
        (["--replicas", 1, "--ranks_per_replica", 4], "room for 0"),
        (["--replicas", 3, "--device", "cpu"], "3 x 1 CPU"),
    ],
)
def test_too_many_replicas_are_refused_at_once(flags, words, run, job, capsys):
    started = time.monotonic()
    assert run(*flags) == 2 and time.monotonic() - started < REFUSAL_SECONDS
    assert words in capsys.readouterr().err and not job.output.exists()


def test_a_replicas_refusal_is_the_commands(run, capsys):
    assert run("--replicas", 1, "--device", "cpu", "--lora_modules", "a=./missing") == 2
    assert "missing" in (log := capsys.readouterr().err) and "Traceback" not in log


def test_an_address_where_nothing_listens_is_refused(address, job, capsys):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        assert main(job.command("--replicas", 1, "--ray_address", f"127.0.0.1:{unused.getsockname()[1]}")) == 2
    assert "Cannot join a Ray cluster" in capsys.readouterr().err


def test_a_private_ray_refuses_a_client_without_its_token(address):
    ask = "import sys, ray._raylet as ray; ray.GcsClient(address=sys.argv[1]).internal_kv_keys(b'', None, timeout=20)"
    command = [sys.executable, "-c", ask, address]
    assert subprocess.run(command, capture_output=True).returncode == 0
    refused = subprocess.run(command, env=os.environ | {"RAY_AUTH_TOKEN": "another"}, capture_output=True, text=True)
    assert refused.returncode != 0 and "authenticat" in refused.stderr.lower()
