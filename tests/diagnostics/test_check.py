"""`optimum-gen check`, as a command."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from standin.child import stand_in_environment
from transformers import AutoConfig

from optimum_gen.cli import check
from optimum_gen.cli.main import main
from optimum_gen.diagnostics.tiny import DIMENSIONS

WITH_A_FALLBACK = """
import sys, torch
from optimum_gen.cli.main import main
torch.ones(2, 100, device="hpu").sort(stable=True)
sys.exit(main())
"""


def on_stand_in(folder, *arguments, program=("-m", "optimum_gen"), **variables):
    line = [sys.executable, *program, "check", "--json", str(folder / "check.json"), *map(str, arguments)]
    result = subprocess.run(line, env=stand_in_environment(**variables), capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    report = json.loads((folder / "check.json").read_text())
    assert report["passed"]
    assert ("ran on the host" in result.stdout) == any(run["cpu_fallbacks"] for run in report["runs"])
    assert result.stdout.count(" ok\n") == sum(len(run["results"]) for run in report["runs"]) > 0
    assert "Gaudi software  1.24" in result.stdout
    return report["runs"]


def save_config(folder, model_type, **fields):
    AutoConfig.for_model(model_type, **DIMENSIONS | fields).save_pretrained(folder)
    return str(folder)


def test_a_model_is_checked_from_its_config_on_one_card_and_on_two(tmp_path):
    model = save_config(tmp_path, "qwen2", num_hidden_layers=30, use_sliding_window=True, max_window_layers=20)
    alone, together = on_stand_in(tmp_path, model, PT_HPU_LAZY_MODE=1)
    for run in (alone, together):
        assert run["environment"]["mode"] == "lazy, HPU graphs"
        assert run["environment"]["model"] == f"{model}, as 2 random layers"
        assert run["results"][0]["model_type"] == "qwen2"
        assert not run["cpu_fallbacks"]
    assert len(alone["results"]) > 20
    assert together["environment"]["ranks"].startswith("2, over hccl and DeepSpeed")
    paths = {result["path"] for result in together["results"]}
    assert {"ranks, graphs, sampling", "ranks, graphs, beams", "ranks, pages, graphs"} < paths


def test_eager_mode_with_one_card_and_an_op_that_ran_on_the_host(tmp_path):
    flags = ["--families", "llama", "--paths", "fused attention", "vocabulary"]  # compiling all would take minutes
    [run] = on_stand_in(tmp_path, *flags, program=("-c", WITH_A_FALLBACK), PT_HPU_LAZY_MODE=0, HABANA_VISIBLE_MODULES=0)
    assert len(run["results"]) == 8
    assert ["sort" in name for name in run["cpu_fallbacks"]] == [True]
    assert run["environment"]["mode"] == "eager, hpu_backend"


def test_it_finds_a_wrong_kernel_and_a_crash_and_goes_on(tmp_path, monkeypatch, capsys):
    def crash(*_):
        raise RuntimeError("no such kernel")

    monkeypatch.setattr("optimum_gen.devices.kernels.Kernels.attention", lambda self, query, *_: query)
    monkeypatch.setattr("optimum_gen.cache.pool.Cache.grow", crash)
    flags = ["--families", "llama", "--paths", "growing", "fast softmax", "fused attention", "buckets"]
    assert main(["check", "--device", "cpu", *flags, "--json", str(tmp_path / "check.json")]) == 1
    [run] = json.loads((tmp_path / "check.json").read_text())["runs"]
    results = {result["path"]: result for result in run["results"]}
    assert results["growing cache"]["error"] == "RuntimeError: no such kernel"
    assert not results["fused attention"]["passed"]
    assert not results["bf16, fast softmax"]["passed"]
    assert not results["fused attention, long prompt"]["passed"]
    assert results["internal buckets"]["passed"]
    assert "FAILED RuntimeError: no such kernel" in capsys.readouterr().out


class Children(list):
    """Stands in for the processes that a check starts. `ends` has their status, and whether they wrote a report."""

    def __init__(self):
        self.ends = {}

    def __call__(self, line, env, check, timeout):
        if "--gated" in line:
            return subprocess.CompletedProcess(line, 2)
        child = (env.get("PT_HPU_LAZY_MODE"), int(line[line.index("--world_size") + 1]))
        self.append(child)
        self.line, self.variables = line, env
        status, writes = self.ends.get(child, (0, True))
        if writes:
            Path(line[line.index("--json") + 1]).write_text(json.dumps({"runs": [{"results": [{"passed": True}]}]}))
        return subprocess.CompletedProcess(line, status)


@pytest.fixture
def children(monkeypatch):
    monkeypatch.delenv("PT_HPU_LAZY_MODE", raising=False)
    monkeypatch.setenv("HABANA_VISIBLE_MODULES", "0,1,2,3")
    monkeypatch.setattr(check, "torch_allows_lazy_mode", lambda: True)
    monkeypatch.setattr(subprocess, "run", Children())
    return subprocess.run


@pytest.mark.parametrize(("flags", "ranks"), [([], [1, 2]), (["--world_size", "4"], [1, 4]), (["--world_size=1"], [1])])
def test_each_mode_runs_alone_and_then_on_several_cards(children, flags, ranks):
    assert main(["check", "--device", "hpu", *flags]) == 0
    assert children == [(mode, count) for count in ranks for mode in "10"]


def test_a_cpu_starts_ranks_only_on_request(children, monkeypatch):
    monkeypatch.setattr(check, "_check", lambda _: {"results": [{"passed": True}]})
    assert (main(["check", "--device", "cpu"]), children) == (0, [])
    assert (main(["check", "--device", "cpu", "--world_size", "2"]), children) == (0, [(None, 2)])


@pytest.mark.parametrize(
    ("ends", "verdicts"),
    [
        ({("1", 1): (2, False)}, [[False], [True], [True]]),  # a mode that cannot start is not tried on ranks
        ({("1", 2): (139, False)}, [[True], [True], [False], [True]]),
        ({("0", 2): (1, True)}, [[True], [True], [True], [True, False]]),  # only a rank that writes nothing failed
    ],
)
def test_a_process_that_fails_is_reported_and_hides_no_other(children, tmp_path, ends, verdicts):
    children.ends = ends
    assert main(["check", "--device", "hpu", "--json", str(tmp_path / "check.json")]) == 1
    report = json.loads((tmp_path / "check.json").read_text())
    assert [[result["passed"] for result in run["results"]] for run in report["runs"]] == verdicts
    assert not report["passed"]


def test_a_token_stays_off_command_lines_and_a_name_stays_a_name(children):
    assert main(["check", "--device", "hpu", "--token", "secret", "--model_revision=-v2", "--", "-odd name"]) == 0
    assert "secret" not in " ".join(children.line)
    assert children.variables["HF_TOKEN"] == "secret"
    args = check.build_parser().parse_args(children.line[children.line.index("check") + 1 :])
    assert (args.model, args.model_revision) == ("-odd name", "-v2")


def test_bad_requests_get_one_message(children, tmp_path, capsys):
    def refusal(*arguments):
        assert main(["check", *arguments]) == 2
        return capsys.readouterr().err.splitlines()[-1]

    assert "8 ranks need a card each" in refusal("--device", "hpu", "--world_size", "8")
    assert "not both" in refusal("any-model", "--families", "llama")
    assert "has no config.json" in refusal(str(tmp_path), "--device", "cpu")
    assert "'biogpt' has no family here" in refusal(save_config(tmp_path, "biogpt"), "--device", "cpu")
    assert "GiB of host memory" in refusal(save_config(tmp_path, "llama", hidden_size=2**20), "--device", "cpu")
    assert "No path has 'beems'" in refusal("--device", "cpu", "--paths", "beems")
    assert "Add --world_size 2" in refusal("--device", "cpu", "--families", "llama", "--paths", "ranks")
    assert "Add --world_size 2" in refusal("--device=cpu", "--families=llama", "--world_size=1", "--paths=ranks")
    children.ends = dict.fromkeys([("1", 1), ("0", 1)], (2, False))
    assert "could not start" in refusal("--device", "hpu")
