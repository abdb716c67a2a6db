"""`optimum-gen check`: the first thing to run on a new machine."""

import dataclasses
import importlib.metadata
import json
import logging
import os
import platform
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from optimum_gen.cli.parsing import Parser
from optimum_gen.devices import names_gaudi, open_device
from optimum_gen.devices.hpu.environment import torch_allows_lazy_mode
from optimum_gen.errors import InputError
from optimum_gen.folders import require_writable, write_atomically
from optimum_gen.options import DEVICES, Options

FORMAT_VERSION = 1
MODE_VARIABLE = "PT_HPU_LAZY_MODE"
COULD_NOT_START = "the process could not start, for the reason that it printed"
Report = dict[str, Any]


def main(argv: list[str] | None = None) -> int:
    parser = Parser(
        prog="optimum-gen check",
        description="Run tiny models through every kernel, cache mode and graph mode, and compare each with the CPU.",
    )
    parser.add_argument("--device", "-d", choices=DEVICES, help="default: the one that generation would use")
    parser.add_argument("--families", nargs="+", metavar="MODEL_TYPE", help="default: all")
    parser.add_argument("--json", "--output_file", type=Path, metavar="FILE", help="also write the results here")
    args = parser.parse_args(argv)
    if args.json:
        require_writable(args.json)

    if names_gaudi(args.device) and MODE_VARIABLE not in os.environ and torch_allows_lazy_mode():
        # A process is fixed in one mode, and owns the card until it ends.
        runs = [run for mode in ("1", "0") for run in _check_in_child(mode, args.families)]
        if all(run["results"][0].get("error") == COULD_NOT_START for run in runs):
            raise InputError("The check could not start, for the reason above.")
    else:
        runs = [_check(args.device, args.families)]

    passed = [outcome["passed"] for run in runs for outcome in run["results"]]
    if len(runs) > 1:
        print(f"In both modes together, {sum(passed)} of {len(passed)} paths agree with the CPU.")
    if args.json:
        report = {"format_version": FORMAT_VERSION, "passed": all(passed), "runs": runs}
        write_atomically(args.json, json.dumps(report, indent=2) + "\n")
    return 0 if all(passed) else 1


def _check(device_name: str | None, families: list[str] | None) -> Report:
    device = open_device(Options(device=device_name, use_hpu_graphs=True))
    from optimum_gen import registry
    from optimum_gen.diagnostics import self_check

    for name in families or []:
        registry.find_family(name)
    logging.getLogger("transformers").setLevel(logging.ERROR)
    versions = {name: _version(name) for name in ("optimum-gen", "torch", "transformers")}
    environment = device.describe() | {"Python": platform.python_version()} | versions
    for name, value in environment.items():
        print(f"{name:<16}{value}")
    print(f"\n{'path':<50}{'family':<14}{'difference':<12}{'limit':<8}result")

    outcomes, graph_flag = [], "torch_compile" if device.compiles else "use_hpu_graphs"
    for path in self_check.paths(graph_flag, families or self_check.default_model_types()):
        outcome = self_check.run_path(path, device.name)
        figures = " " * 20 if outcome.difference is None else f"{outcome.difference:<12.1e}{outcome.tolerance:<8}"
        verdict = "ok" if outcome.passed else f"FAILED {outcome.error or ''}"
        print(f"{outcome.path:<50}{outcome.model_type:<14}{figures}{verdict}".rstrip(), flush=True)
        outcomes.append(outcome)
    print(f"\n{sum(outcome.passed for outcome in outcomes)} of {len(outcomes)} paths agree with the CPU.\n")
    return {"environment": environment, "results": [dataclasses.asdict(outcome) for outcome in outcomes]}


def _check_in_child(mode: str, families: list[str] | None) -> list[Report]:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "check.json"
        command = [sys.executable, "-m", "optimum_gen", "check", "--device", "hpu", "--json", str(file)]
        command += ["--families", *families] if families else []
        status = subprocess.run(command, env=os.environ | {MODE_VARIABLE: mode}, check=False).returncode
        if file.exists():
            return json.loads(file.read_text())["runs"]
    crash = f"the process ended with status {status} in the path after the last one shown"
    error = COULD_NOT_START if status == 2 else crash
    print(f"\n{MODE_VARIABLE}={mode}: FAILED {error}\n", flush=True)
    return [{"environment": {MODE_VARIABLE: mode}, "results": [{"path": "all", "passed": False, "error": error}]}]


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"
