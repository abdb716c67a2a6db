"""The real Gaudi back end, on the stand-in."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from standin.child import Launch, stand_in_environment

from optimum_gen import InputError
from optimum_gen.cli.main import main
from optimum_gen.devices.hpu import environment
from optimum_gen.options import Options
from support.checkpoints import save_tiny

HERE = Path(__file__).parent
SHARED = {"EXPERIMENTAL_WEIGHT_SHARING": "mine", "GAUDI_STANDIN_MEMORY": 2**28, "timeout": 900}
LAUNCHES = [
    Launch("lazy", HERE / "hpu_cases.py", HERE / "hpu_lazy_cases.py", EXPECTED_MODE="lazy, HPU graphs", **SHARED),
    # With public PyTorch, --use_hpu_graphs has to compile.
    Launch("eager", HERE / "hpu_cases.py", public_torch=True, EXPECTED_MODE="eager, hpu_backend", **SHARED),
    Launch("real", HERE / "hpu_real_checkpoint_cases.py", timeout=900),
]


@pytest.mark.parametrize(("launch", "case"), [case for launch in LAUNCHES for case in launch.cases()])
def test_on_the_stand_in(launch, case):
    launch.check(case)


def command(*arguments, **variables):
    line = [sys.executable, "-m", "optimum_gen", *map(str, arguments)]
    return subprocess.run(line, env=stand_in_environment(**variables), capture_output=True, text=True, check=False)


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"GAUDI_STANDIN_CARDS": 0}, "finds no card"),
        ({"PT_HPU_LAZY_MODE": "yes"}, "must be 0 or 1"),
        ({"PT_HPU_LAZY_MODE": 1, "public_torch": True}, "needs Intel's build of PyTorch"),
    ],
)
def test_a_machine_that_cannot_run_gets_one_message(variables, message):
    result = command("generate", "any-model", **variables)
    assert result.returncode == 2
    assert message in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr


def test_the_recipe_cache_is_configured_per_rank(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {"WORLD_SIZE": "2", "RANK": "1"})
    variables = environment._defaults(Options(recipe_cache=str(tmp_path)))
    assert variables["PT_HPU_RECIPE_CACHE_CONFIG"] == f"{tmp_path}/rank-1,false,8192"
    assert variables["PT_HPU_ENABLE_LAZY_COLLECTIVES"] == "true"
    with pytest.raises(InputError, match="comma"):
        environment._defaults(Options(recipe_cache=str(tmp_path / "a,true")))


def test_the_self_check_runs_both_modes(tmp_path):
    result = command("check", "--families", "llama", "--json", tmp_path / "check.json")
    assert result.returncode == 0, result.stdout + result.stderr
    report = json.loads((tmp_path / "check.json").read_text())
    assert [run["environment"]["mode"] for run in report["runs"]] == ["lazy, HPU graphs", "eager, hpu_backend"]
    assert report["passed"]
    assert result.stdout.count(" ok\n") == sum(len(run["results"]) for run in report["runs"]) > 20
    assert "Gaudi software  1.24" in result.stdout


def test_the_self_check_finds_a_wrong_kernel_and_a_crash_and_goes_on(tmp_path, monkeypatch, capsys):
    def crash(*_):
        raise RuntimeError("no such kernel")

    monkeypatch.setattr("optimum_gen.devices.kernels.Kernels.attention", lambda self, query, *_: query)
    monkeypatch.setattr("optimum_gen.layers.kv_cache.Cache.grow", crash)
    assert main(["check", "--device", "cpu", "--families", "llama", "--json", str(tmp_path / "check.json")]) == 1
    [run] = json.loads((tmp_path / "check.json").read_text())["runs"]
    results = {result["path"]: result for result in run["results"]}
    assert results["growing cache"]["error"] == "RuntimeError: no such kernel"
    assert not results["fused attention"]["passed"]
    assert not results["bf16, fast softmax"]["passed"]
    assert results["internal buckets"]["passed"]
    assert results["graphs, sampling"]["passed"]
    assert "FAILED RuntimeError: no such kernel" in capsys.readouterr().out


def test_a_mode_that_cannot_start_does_not_hide_the_other(tmp_path, monkeypatch):
    def child(line, env, check):
        if env["PT_HPU_LAZY_MODE"] not in starting:
            return subprocess.CompletedProcess(line, 2)
        Path(line[line.index("--json") + 1]).write_text(json.dumps({"runs": [{"results": [{"passed": True}]}]}))
        return subprocess.CompletedProcess(line, 0)

    monkeypatch.delenv("PT_HPU_LAZY_MODE", raising=False)
    monkeypatch.setattr("optimum_gen.cli.check.torch_allows_lazy_mode", lambda: True)
    monkeypatch.setattr(subprocess, "run", child)
    starting = {"0"}
    assert main(["check", "--device", "hpu", "--json", str(tmp_path / "check.json")]) == 1
    runs = json.loads((tmp_path / "check.json").read_text())["runs"]
    assert [run["results"][0]["passed"] for run in runs] == [False, True]
    starting = set()
    assert main(["check", "--device", "hpu"]) == 2


def test_a_recipe_cache_that_comes_too_late_is_named(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr("importlib.util.find_spec", lambda _name: True)
    monkeypatch.setitem(sys.modules, "habana_frameworks.torch", None)
    environment.prepare(Options(recipe_cache=str(tmp_path)))
    assert "recipe_cache has no effect" in caplog.text


def test_too_low_a_compile_limit_gets_one_message(tmp_path):
    save_tiny(tmp_path, "llama")
    result = command("generate", tmp_path, "--torch_compile", "--cache_size_limit", 1, "--max_new_tokens", 2)
    assert result.returncode == 2, result.stderr
    assert "--cache_size_limit" in result.stderr.splitlines()[-1]
