"""Runs many test cases in one child process, or one per rank, and reports each on its own.

The stand-in cannot be uninstalled and its mode is fixed at import, so tests cannot share pytest's process with it.
A case is a top-level function named `case_*`, with no arguments, in a file that only the child imports.
"""

import ast
import gc
import importlib.metadata
import json
import os
import runpy
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

import pytest

STAND_IN = Path(__file__).resolve().parents[1] / "gaudi_standin"
# The metadata that names torch's build also gives its version, which libraries go by.
TORCH_METADATA = STAND_IN / "torch_2.7" if importlib.metadata.version("torch").startswith("2.7.") else STAND_IN
PUBLIC_TORCH = TORCH_METADATA / "public_torch"
WITHOUT_STAND_IN = {"PYTHONPATH": STAND_IN.parent, "GLOO_SOCKET_IFNAME": "lo"}  # for a Launch on the plain CPU
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE")
_SELECTED = "SELECTED_CASES"


def stand_in_environment(*, public_torch=False, **variables):
    """This process's environment, with the stand-in on the path and no Gaudi setting but those given."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("PT_", "GAUDI_STANDIN_", "DS_ACCELERATOR")) and name not in _RANK_VARIABLES
    }
    folders = dict.fromkeys([PUBLIC_TORCH if public_torch else TORCH_METADATA, STAND_IN])
    path = os.pathsep.join(map(str, [*folders, STAND_IN.parent]))
    return {**inherited, "PYTHONPATH": path, "OMP_NUM_THREADS": "1", **{k: str(v) for k, v in variables.items()}}


class Launch:
    """The cases of `files`, run when the first result is asked for. Keywords go to `stand_in_environment`.

    With several ranks, each gets RANK, LOCAL_RANK, WORLD_SIZE and, in INIT_METHOD, a file to meet at.
    `quick` names a case that stays in `make test`.
    """

    def __init__(self, name, *files, ranks=1, timeout=240, quick=None, **variables):
        self.name, self.files, self.ranks, self.timeout, self.variables = name, files, ranks, timeout, variables
        self.quick = quick
        self._reports = None
        self.selected = set()  # the only cases to run, if `pytest -k` or `-m` has left some out

    def case(self, file_stem, name):
        """A parameter like those of `cases`, for a `case_{name}` that the file makes while it is imported."""
        marks = pytest.mark.quick if name == self.quick else ()
        return pytest.param(self, f"{file_stem}.case_{name}", id=f"{self.name}-{name}", marks=marks)

    def cases(self):
        """Parameters `(launch, case)` for pytest.mark.parametrize."""
        return [
            self.case(Path(file).stem, node.name.removeprefix("case_"))
            for file in self.files
            for node in ast.parse(Path(file).read_text()).body
            if isinstance(node, ast.FunctionDef) and node.name.startswith("case_")
        ]

    def check(self, case):
        """Fails the calling test unless `case` passed on every rank."""
        if self.selected and case not in self.selected:
            self.selected, self._reports = set(), None
        if self._reports is None:
            with tempfile.TemporaryDirectory() as folder:
                self._reports = self._run(Path(folder))
        for rank, (failures, log) in enumerate(self._reports):
            failure = failures.get(case, f"the process ended before this case did:\n{log[-4000:]}")
            if failure:
                pytest.fail(f"rank {rank}: {failure}" if self.ranks > 1 else failure, pytrace=False)

    def _run(self, folder):
        processes = [self._start(folder, rank) for rank in range(self.ranks)]
        try:
            for process in processes:
                process.wait(self.timeout)
        except subprocess.TimeoutExpired:
            pass  # the cases that did not finish are reported as such
        finally:
            for process in processes:
                process.kill()
                process.wait()
        return [
            (dict(map(json.loads, (folder / f"{rank}.jsonl").read_text().splitlines())), log.read_text())
            for rank in range(self.ranks)
            for log in [folder / f"{rank}.log"]
        ]

    def _start(self, folder, rank):
        variables = {**self.variables, _SELECTED: json.dumps(sorted(self.selected))}
        if self.ranks > 1:
            variables.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=self.ranks, INIT_METHOD=(folder / "meet").as_uri())
            variables.setdefault("OPTIMUM_GEN_JOB_SECRET", folder.name)  # or one would be made in the user's home
        results = folder / f"{rank}.jsonl"
        results.touch()
        with (folder / f"{rank}.log").open("w") as log:
            command = [sys.executable, __file__, results, *self.files]
            return subprocess.Popen(command, env=stand_in_environment(**variables), stdout=log, stderr=log)


def _run_cases(results, files):
    selected = json.loads(os.environ.pop(_SELECTED, "[]"))
    for file in files:
        for name, case in runpy.run_path(file).items():
            if name.startswith("case_") and (not selected or f"{Path(file).stem}.{name}" in selected):
                try:
                    case()
                    failure = None
                except (Exception, pytest.fail.Exception):
                    failure = traceback.format_exc()
                with open(results, "a") as lines:
                    print(json.dumps([f"{Path(file).stem}.{name}", failure]), file=lines)


if __name__ == "__main__":
    gc.set_threshold(20_000)  # as in conftest.py
    _run_cases(sys.argv[1], sys.argv[2:])
