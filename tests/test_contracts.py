"""Each rule about imports fails when it is broken. `make lint` shows that they hold."""

import re
import shutil
import subprocess
import sys

import pytest

from support.checkpoints import ROOT

UPWARD = "Nothing imports upward"
# By contract: a module, and an import that it may not make.
BREAKS = {
    UPWARD: [
        ("optimum_gen.text.chat", "optimum_gen.engine.shapes"),
        ("optimum_gen.loading.checkpoint", "optimum_gen.fp8.config"),
        ("optimum_gen.loading.files", "optimum_gen.planning.cards"),
        ("optimum_gen.fallback.drivers", "optimum_gen.replicas.routing"),
        ("optimum_gen.server.errors", "optimum_gen.diagnostics.tiny"),
        ("optimum_gen.replicas.routing", "optimum_gen.jobs.spool"),
        ("optimum_gen.replicas.ranks", "optimum_gen.startup.build"),
        ("optimum_gen.planning.pool", "optimum_gen.startup.state"),
        ("optimum_gen.startup.state", "optimum_gen.generator"),
    ],
    "Only the engine and startup.build import the core, the runner and the scheduler": [
        ("optimum_gen.generator", "optimum_gen.engine.core"),
        ("optimum_gen.jobs.output", "optimum_gen.engine.runner"),
        ("optimum_gen.planning.cards", "optimum_gen.engine.scheduler"),
    ],
    "Only the engines import Sequence and the scheduler's other states": [
        ("optimum_gen.generator", "optimum_gen.engine.sequence"),
        ("optimum_gen.replicas.flight", "optimum_gen.engine.state"),
        ("optimum_gen.jobs.output", "optimum_gen.engine.beam"),
        ("optimum_gen.startup.build", "optimum_gen.engine.scoring"),
    ],
    "The scheduler, the pages and the config need no torch": [
        ("optimum_gen.config", "torch"),
        ("optimum_gen.cache.pages", "torch"),
        ("optimum_gen.engine.scheduler", "optimum_gen.sampling.noise"),
    ],
    "No protocol imports another": [("optimum_gen.server.protocols.responses", "optimum_gen.server.protocols.chat")],
    "Families use only the shared layers": [("models.llama", "optimum_gen.model.decoder")],
    "Only devices.hpu imports habana_frameworks": [("optimum_gen.layers.norm", "habana_frameworks")],
    "Only parallel imports deepspeed": [("optimum_gen.layers.norm", "deepspeed")],
    "Only fp8 imports neural_compressor": [("optimum_gen.layers.norm", "neural_compressor")],
    "Only replicas imports ray": [("optimum_gen.jobs.job", "ray"), ("optimum_gen.replicas.fleet", "ray")],
    "Only fallback.habana imports optimum": [("optimum_gen.layers.norm", "optimum")],
}


def test_every_contract_has_a_break():
    names = re.findall(r'contracts]]\nname = "(.*)"', (ROOT / "pyproject.toml").read_text())
    assert sorted(names) == sorted(BREAKS)


def test_no_contract_has_an_exception():
    settings = (ROOT / "pyproject.toml").read_text().partition("[tool.importlinter]")[2]
    assert not re.search(r"ignored?_imports", settings)
    assert " : " not in settings  # between two layers, it would let each import the other


@pytest.mark.parametrize("contract", BREAKS)
def test_a_contract_names_the_imports_that_break_it(contract, tmp_path):
    for folder in ("optimum_gen", "models"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__"))
    settings = (ROOT / "pyproject.toml").read_text()
    (tmp_path / "pyproject.toml").write_text(
        settings.replace(f'name = "{contract}"', f'id = "it"\nname = "{contract}"')
    )
    for module, imported in BREAKS[contract]:
        with (tmp_path / f"{module.replace('.', '/')}.py").open("a") as file:
            file.write(f"import {imported}\n")
    program = "from importlinter.cli import lint_imports_command; lint_imports_command()"
    command = [sys.executable, "-c", program, "--no-cache", "--contract", "it"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    report = " ".join(result.stdout.split())
    assert result.returncode == 1 and f"{contract} BROKEN" in report, result.stdout + result.stderr
    for module, imported in BREAKS[contract]:
        assert f"{module} -> {imported}" in report


@pytest.mark.parametrize(("folder", "status"), [("optimum_gen/loading", 1), ("models", 0)])
@pytest.mark.parametrize(
    "line",
    ["from optimum_gen.models import llama", "from optimum_gen import models as llama", "from models import llama"],
)
def test_only_a_family_imports_a_family(folder, status, line):
    command = [sys.executable, "-m", "ruff", "check", "--no-cache", "--stdin-filename", f"{folder}/new.py"]
    code = f"{line}\n\nprint(llama)\n"
    result = subprocess.run(command, input=code, cwd=ROOT, capture_output=True, text=True, check=False)
    assert (result.returncode, "TID251" in result.stdout) == (status, bool(status)), result.stdout + result.stderr


def test_the_layers_hold_for_imports_of_types_too(tmp_path):
    """The settings leave those out, since they load no torch. They must not hide a cycle."""
    settings = (ROOT / "pyproject.toml").read_text()
    strict = settings.replace("exclude_type_checking_imports = true", "exclude_type_checking_imports = false")
    assert strict != settings
    (tmp_path / "strict.toml").write_text(strict.replace(f'name = "{UPWARD}"', f'id = "it"\nname = "{UPWARD}"'))
    program = "from importlinter.cli import lint_imports_command; lint_imports_command()"
    command = [sys.executable, "-c", program, "--no-cache", "--config", tmp_path / "strict.toml", "--contract", "it"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert f"{UPWARD} KEPT" in result.stdout, result.stdout + result.stderr
