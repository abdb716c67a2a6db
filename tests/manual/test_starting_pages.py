"""Runs every command and Python example of the README and the starting pages, in order, as a user would type them.

Each page gets a folder that looks like a clone. A tiny checkpoint lies there under the name of each model on the page,
and the Hub is switched off. So an example runs as it is written, unless `CHANGES` says otherwise.
"""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from standin.child import stand_in_environment

from support.checkpoints import ROOT, save_tiny
from support.examples import examples_of

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs" / "start").glob("*.md"))]
ON_STAND_IN = ("gaudi.md", "migrating.md")
CLONE = ("Makefile", "README.md", "pyproject.toml", "requirements", "scripts")
PACKAGES = ("optimum_gen", "models", "quantization_config")
MODEL_NAME = re.compile(r"\bMODEL\b|\b[\w-]+/[\w.-]*\d[bBM]\b[\w.-]*")  # a Hub id with a size in it
DEFAULT_ADDRESS = "127.0.0.1:8000"
TIMEOUT_SECONDS = 300

# The start of a command, and what runs in its place.
CHANGES = {
    # These would set up or change an environment. tests/test_packaging.py installs the wheel.
    "make ": "make --dry-run ",
    "pip install ": "pip install --dry-run --no-index --no-build-isolation ",
    # The whole check takes minutes, and tests/diagnostics runs its paths.
    "optimum-gen check ": "PT_HPU_LAZY_MODE=1 optimum-gen check --families llama --paths reused --world_size 1 ",
    # Port 8000 may be taken. Later examples are sent to the port that the server got.
    # A card's warm-up builds hundreds of graphs, and tests/server runs it.
    "optimum-gen serve ": "optimum-gen serve --port 0 --skip_warm_up ",
    # By itself, curl exits with 0 after an HTTP error.
    "curl ": "curl --fail-with-body --noproxy '*' ",
}


class Terminal:
    """Runs examples in one folder. A server stays in the background until the next one starts, or the page ends."""

    def __init__(self, folder, environment):
        self._place = {"cwd": folder, "env": environment}
        self._server_log = folder / "server.log"
        self._server = None
        self._address = None

    def run(self, example):
        text = example.text
        for start, replacement in CHANGES.items():
            if text.startswith(start):
                text = replacement + text.removeprefix(start)
        if DEFAULT_ADDRESS in text:
            assert self._address, f"The page starts no server before this:\n{example.text}"
            text = text.replace(DEFAULT_ADDRESS, self._address)

        if example.arguments[:1] == ["serve"]:
            self._start_server(text)
            return
        interpreter = [sys.executable] if example.language == "python" else ["bash", "-o", "pipefail"]
        result = subprocess.run(
            [*interpreter, "-c", text],
            input="Hello\n" if example.arguments[:1] == ["chat"] else "",
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=TIMEOUT_SECONDS,
            **self._place,
        )
        assert result.returncode == 0, f"{text}\n{result.stdout}"
        assert "does not provide the extra" not in result.stdout  # pip only warns of that

    def _start_server(self, command):
        self.close()
        with self._server_log.open("w") as log:
            self._server = subprocess.Popen(
                ["bash", "-c", command], stdout=log, stderr=log, start_new_session=True, **self._place
            )
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while "Ready" not in (logged := self._server_log.read_text()):
            assert self._server.poll() is None and time.monotonic() < deadline, f"{command}\n{logged}"
            time.sleep(0.2)
        self._address = re.search(r"Listening on http://([\d.]+:\d+)", logged)[1]

    def close(self):
        if self._server is not None and self._server.poll() is None:
            os.killpg(self._server.pid, signal.SIGTERM)
            self._server.wait(TIMEOUT_SECONDS)


@pytest.fixture(scope="module")
def tiny_checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    save_tiny(folder, max_position_embeddings=8192)
    # A chat would otherwise run to the end of the context, since random weights seldom choose EOS.
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 2, "max_new_tokens": 4}))
    return folder


def lay_out(folder, examples, checkpoint):
    """Makes `folder` look like a clone, beside a copy of `checkpoint` for each model that the examples name."""
    for name in (*CLONE, *PACKAGES):
        (folder / name).symlink_to(ROOT / name)
    for name in {name for example in examples for name in MODEL_NAME.findall(example.text)}:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).symlink_to(checkpoint)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_example_runs(page, tiny_checkpoint, tmp_path):
    examples = examples_of(page)
    assert examples
    lay_out(tmp_path, examples, tiny_checkpoint)
    variables = {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "HF_HUB_OFFLINE": "1",
        "HF_HOME": str(tmp_path / "empty_hub"),
    }
    environment = stand_in_environment(**variables) if page.name in ON_STAND_IN else os.environ | variables

    with contextlib.closing(Terminal(tmp_path, environment)) as terminal:
        for example in examples:
            terminal.run(example)


def test_every_change_is_still_needed():
    texts = [example.text for page in PAGES for example in examples_of(page)]
    unused = [start for start in CHANGES if not any(text.startswith(start) for text in texts)]
    assert not unused
