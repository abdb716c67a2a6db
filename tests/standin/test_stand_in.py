"""The stand-in's own tests. The cases are in cases/, and run in child processes."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from standin.child import Launch, stand_in_environment


def files(*names):
    return [Path(__file__).parent / "cases" / f"{name}.py" for name in names]


EITHER_MODE = ("device", "kernels", "signatures", "meter")
LAUNCHES = [
    Launch("lazy", *files(*EITHER_MODE, "graphs", "lazy"), PT_HPU_LAZY_MODE=1),
    Launch("eager", *files(*EITHER_MODE, "eager"), public_torch=True, GAUDI_STANDIN_CARD="GAUDI3"),
    Launch(
        "lazy-ranks", *files("hccl", "hccl_lazy"), ranks=2, PT_HPU_LAZY_MODE=1, PT_HPU_ENABLE_LAZY_COLLECTIVES="true"
    ),
    Launch("eager-ranks", *files("deepspeed_eager", "hccl"), ranks=2),
    Launch("1.19", *files("release_1_19"), GAUDI_STANDIN_RELEASE="1.19", GAUDI_STANDIN_MEMORY=2**20),
]


@pytest.mark.parametrize(("launch", "case"), [case for launch in LAUNCHES for case in launch.cases()])
def test_case(launch, case):
    launch.check(case)


def run_python(code, **variables):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=stand_in_environment(**variables), capture_output=True, text=True, timeout=120)


def test_lazy_mode_refuses_public_torch():
    result = run_python("import habana_frameworks.torch.core", public_torch=True, PT_HPU_LAZY_MODE=1)
    assert "AssertionError: Lazy mode needs Intel's PyTorch fork" in result.stderr


@pytest.mark.parametrize(("public_torch", "build"), [(False, "hpu.standin"), (True, "cpu")])
def test_the_build_shows_in_torchs_metadata(public_torch, build):
    result = run_python("from importlib.metadata import version; print(version('torch'))", public_torch=public_torch)
    assert result.stdout.strip().partition("+")[2] == build


def test_each_rank_writes_its_counters_at_exit(tmp_path):
    code = "import torch; torch.ones(2, device='hpu').sum().item()"
    result = run_python(code, GAUDI_STANDIN_STATS=tmp_path / "stats.json", GAUDI_STANDIN_TRACE="syncs", RANK=1)
    counts = json.loads((tmp_path / "stats.json.1").read_text())
    assert (counts["ops"], counts["syncs"], counts["graphs"]) == (2, 1, 0)
    assert "syncs: aten._local_scalar_dense.default, at <string>:1" in result.stderr


def test_a_process_without_cards_finds_none_and_keeps_anothers_counters(tmp_path):
    stats = tmp_path / "stats.json"
    stats.write_text("written by rank 0")
    code = "import torch; print(torch.hpu.is_available(), torch.hpu.device_count()); torch.ones(1, device='hpu')"
    result = run_python(code, GAUDI_STANDIN_CARDS=0, GAUDI_STANDIN_STATS=stats)
    assert result.stdout.split() == ["False", "0"]
    assert "Device not found" in result.stderr
    assert stats.read_text() == "written by rank 0"


def test_a_launch_reports_failures_and_crashes_case_by_case(tmp_path):
    file = tmp_path / "mixed.py"
    file.write_text("import os\ndef case_bad(): 1 / 0\ndef case_good(): pass\ndef case_crash(): os._exit(1)\n")
    launch = Launch("mixed", file)
    launch.check("mixed.case_good")
    with pytest.raises(pytest.fail.Exception, match="ZeroDivisionError"):
        launch.check("mixed.case_bad")
    with pytest.raises(pytest.fail.Exception, match="ended before this case"):
        launch.check("mixed.case_crash")
