"""The package in docs/internals/extending.md, built from that page's own code blocks."""

import re
import subprocess
import sys

import pytest

from optimum_gen.model import registry
from support.checker import check_family
from support.checkpoints import ROOT

WRITE_METADATA = "from setuptools import build_meta; build_meta.prepare_metadata_for_build_wheel('.')"


@pytest.fixture
def package(tmp_path):
    """A folder with the module and the metadata that installing it would leave."""
    page = (ROOT / "docs" / "internals" / "extending.md").read_text()
    for name, text in re.findall(r"```\w+\n# (\S+)\n(.*?)```", page, re.DOTALL):
        (tmp_path / name).write_text(text)
    subprocess.run([sys.executable, "-c", WRITE_METADATA], cwd=tmp_path, check=True, capture_output=True)
    return tmp_path


def test_a_family_from_another_package_generates(package, monkeypatch):
    assert "nemotron" not in registry.model_types()
    monkeypatch.syspath_prepend(package)
    assert "nemotron" in registry.model_types()
    for options in ({}, {"use_hpu_graphs": True, "batch_size": 3}):
        generator = check_family("nemotron", device="cpu", **options)
        assert generator.engine.decoder.family is sys.modules["nemotron_family"].FAMILY
