"""The product as users install it: from a wheel, away from the checkout."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import zipfile

import pytest

from optimum_gen import __version__, extras
from support.checkpoints import ROOT, save_tiny

SOURCES = {
    "optimum_gen": "optimum_gen",
    "models": "optimum_gen/models",
    "quantization_config": "optimum_gen/quantization_config",
}
AS_INSTALLED = """
import importlib.metadata, os, sys
site = os.environ["PYTHONPATH"]
[wheel] = importlib.metadata.distributions(path=[site])
status = wheel.entry_points["optimum-gen"].load()()
from optimum_gen.fp8.config import read_config
assert read_config("maxabs_measure_deepseek_fp8").measures
from optimum_gen.diagnostics import prose
assert prose.calibration_windows(lambda text: list(text.encode()), 2, 64)
files = {name: module.__file__ for name, module in sys.modules.items() if name.startswith("optimum_gen")}
assert "optimum_gen.models.starcoder2" in files and all(file.startswith(site) for file in files.values()), files
sys.exit(status)
"""


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy of the checkout, with a new package that pyproject.toml cannot know of."""
    source = tmp_path_factory.mktemp("source")
    for folder in SOURCES:
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, source)
    (source / "optimum_gen/loading/brand_new").mkdir()
    (source / "optimum_gen/loading/brand_new/__init__.py").touch()
    return source


def test_the_wheel_holds_every_file_and_generates(source, tmp_path):
    expected = {
        f"{package}/{path.relative_to(source / folder)}"
        for folder, package in SOURCES.items()
        for path in (source / folder).rglob("*")
        if path.is_file()
    }
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, source]
    subprocess.run(build, check=True, capture_output=True)
    [wheel] = tmp_path.glob(f"optimum_gen-{__version__}-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected
        archive.extractall(tmp_path / "site")

    save_tiny(tmp_path / "model", "starcoder2")
    command = [sys.executable, "-c", AS_INSTALLED, "generate", "model"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    result = subprocess.run(
        [*command, "--show_graphs_count"], cwd=tmp_path, env=environment, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stderr
    assert "Number of HPU graphs                = 1" in result.stdout


def test_messages_ask_for_the_packages_of_an_extra_and_never_for_this_project_by_name():
    declared = (ROOT / "pyproject.toml").read_text()
    for extra in extras.REQUIREMENTS:
        pip, install, *packages = shlex.split(extras.install_command(extra))
        assert (pip, install) == ("pip", "install")
        assert f"\n{extra} = {json.dumps(packages)}\n" in declared
    sources = {path: path.read_text() for path in (ROOT / "optimum_gen").rglob("*.py")}
    assert [path for path, text in sources.items() if re.search(r"pip install \W?optimum.gen", text)] == []
    named = {extra for text in sources.values() for extra in re.findall(r"install_command\(['\"]([\w-]+)", text)}
    assert named == extras.REQUIREMENTS.keys()


def test_importing_the_api_leaves_torch_for_the_device_to_import():
    program = "from optimum_gen import *; import sys; print(Generator.__name__, 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "Generator False\n"
