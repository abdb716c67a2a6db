"""The real Gaudi back end, on the stand-in."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from standin.child import Launch, stand_in_environment

from optimum_gen import InputError
from optimum_gen.devices.hpu import environment
from optimum_gen.options import Options
from support.checkpoints import save_tiny

HERE = Path(__file__).parent
SHARED = {"EXPERIMENTAL_WEIGHT_SHARING": "mine", "GAUDI_STANDIN_MEMORY": 2**28, "timeout": 900}
EITHER_MODE = [HERE / f"hpu_{kind}cases.py" for kind in ("", "quantized_", "operator_", "projection_", "expert_")]
LAUNCHES = [
    Launch("lazy", *EITHER_MODE, HERE / "hpu_lazy_cases.py", EXPECTED_MODE="lazy, HPU graphs", **SHARED),
    # With public PyTorch, --use_hpu_graphs has to compile.
    Launch("eager", *EITHER_MODE, public_torch=True, EXPECTED_MODE="eager, hpu_backend", **SHARED),
    Launch("graphs", HERE / "hpu_graph_cases.py", HERE / "hpu_page_cases.py", PT_HPU_LAZY_MODE=1, timeout=900),
    Launch(
        "ranks", HERE / "hpu_rank_cases.py", HERE / "hpu_draft_cases.py", ranks=2, GLOO_SOCKET_IFNAME="lo", timeout=900
    ),
    Launch("settings", HERE / "hpu_settings_cases.py", PT_HPU_LAZY_MODE=1),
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
