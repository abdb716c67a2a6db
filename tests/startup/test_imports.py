"""What keeps the start short, and that it leaves a user's own program as it was."""

import gc
import importlib.util
import json
import subprocess
import sys

import pytest

from optimum_gen.engine import collector
from optimum_gen.startup.imports import UNUSED_EXTRAS
from support.checkpoints import save_tiny

REPORT = """
import gc, importlib.util, json, sys
collections = []  # while transformers' model code was being imported
gc.callbacks.append(lambda *_: collections.append("torch" in sys.modules and not has_model_code()))
has_model_code = lambda: hasattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel")
{start}
from transformers.utils import is_scipy_available
print(json.dumps(dict(
    imported=[name for name in {extras} if name in sys.modules],
    importable=[name for name in {extras} if importlib.util.find_spec(name)],
    transformers_has_scipy=is_scipy_available(),
    collections=sum(collections),
    is_collecting=gc.isenabled(),
    has_frozen=gc.get_freeze_count() > 0,
)))
"""
COMMAND = "from optimum_gen.cli.main import main; assert not main(['generate', *sys.argv[1:], '--max_new_tokens=1'])"
PROGRAM = "from optimum_gen import Generator; Generator.from_pretrained(sys.argv[1], device='cpu')"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_tiny(folder)
    return folder


def report_of(start, *arguments):
    program = REPORT.format(start=start, extras=UNUSED_EXTRAS)
    result = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


def test_a_command_imports_no_extras_of_transformers_and_collects_no_garbage_meanwhile(folder):
    report = report_of(COMMAND, folder, "--device=cpu")
    assert report["imported"] == []
    assert report["importable"] == [name for name in UNUSED_EXTRAS if importlib.util.find_spec(name)]
    assert report["collections"] == 0 and report["is_collecting"] and report["has_frozen"]


def test_a_repositorys_own_code_gets_all_of_transformers(folder):
    assert report_of(COMMAND, folder, "--device=cpu", "--trust_remote_code")["transformers_has_scipy"]


def test_a_program_keeps_all_of_transformers_and_its_collector(folder):
    report = report_of(PROGRAM, folder)
    assert report["transformers_has_scipy"]
    assert report["collections"] == 0 and report["is_collecting"] and not report["has_frozen"]


def test_a_collector_that_a_program_has_stopped_and_frozen_stays_so(monkeypatch):
    calls = []
    monkeypatch.setattr(gc, "isenabled", lambda: False)
    monkeypatch.setattr(gc, "get_freeze_count", lambda: 1)
    for name in ("disable", "enable", "freeze", "unfreeze"):
        monkeypatch.setattr(gc, name, lambda name=name: calls.append(name))
    with collector.importing(owns_process=False):
        pass
    assert calls == ["disable"]
