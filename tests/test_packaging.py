"""The product as users install it: from a wheel, away from the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile

from support.checkpoints import ROOT, save_tiny

SOURCES = {
    "optimum_gen": "optimum_gen",
    "models": "optimum_gen/models",
    "quantization_config": "optimum_gen/quantization_config",
}


def test_the_wheel_holds_every_file_and_generates(tmp_path):
    source = tmp_path / "source"
    for folder in SOURCES:
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, source)
    expected = {
        f"{package}/{path.relative_to(source / folder)}"
        for folder, package in SOURCES.items()
        for path in (source / folder).rglob("*")
        if path.is_file()
    }
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, source]
    subprocess.run(build, check=True, capture_output=True)
    [wheel] = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected
        archive.extractall(tmp_path / "site")

    save_tiny(tmp_path / "model", "starcoder2")
    program = (
        "import optimum_gen.models.starcoder2 as family; print(family.__file__);"
        "from optimum_gen.cli.main import main; raise SystemExit(main())"
    )
    command = [
        sys.executable,
        "-c",
        program,
        "generate",
        "model",
        "--stream",
        "--use_hpu_graphs",
        "--show_graphs_count",
    ]
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith(str(tmp_path / "site"))
    assert "Number of HPU graphs                = 1" in result.stdout


def test_importing_the_api_leaves_torch_for_the_device_to_import():
    program = "from optimum_gen import *; import sys; print(Generator.__name__, 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "Generator False\n"
