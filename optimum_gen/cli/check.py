"""`optimum-gen check`: the first thing to run on a new machine."""

import argparse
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

from optimum_gen.cli.console import console
from optimum_gen.cli.parsing import Parser, at_least
from optimum_gen.devices import names_gaudi, open_device
from optimum_gen.devices.hpu.environment import torch_allows_lazy_mode
from optimum_gen.errors import InputError
from optimum_gen.files.folders import require_writable, write_atomically
from optimum_gen.options import DEVICES, Options
from optimum_gen.parallel.launch.hardware import choose_device
from optimum_gen.parallel.placement import read_placement

FORMAT_VERSION = 1
MODE_VARIABLE = "PT_HPU_LAZY_MODE"
COULD_NOT_START = "the process could not start, for the reason that it printed"
Report = dict[str, Any]


def build_parser() -> argparse.ArgumentParser:
    parser = Parser(
        prog="optimum-gen check",
        description="Run small models through every kernel, cache mode and graph mode, and compare each with the CPU.",
    )
    add = parser.add_argument
    add("model", nargs="?", metavar="MODEL", help="use a few random layers of its widths; reads only config.json")
    add("--device", "-d", choices=DEVICES, help="default: the one that generation would use")
    add("--families", nargs="+", metavar="MODEL_TYPE", help="default: all")
    add("--json", "--output_file", type=Path, metavar="FILE", help="also write the results here")
    add("--world_size", type=at_least(1), metavar="N", help="also check N ranks (default: 2, if there are two cards)")
    add("--paths", nargs="+", metavar="TEXT", help="only the paths with one of these in their name")
    add("--model_revision", default="main", help="a branch, tag or commit of MODEL")
    add("--subfolder", default="", metavar="PATH", help="where MODEL lies inside its repository or folder")
    add("--token", help="for a private or gated MODEL (default: HF_TOKEN)")
    add("--is_part", action="store_true", help=argparse.SUPPRESS)  # of a check whose other parts may have the paths
    return parser


def main(argv: list[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    if args.model is not None and args.families:
        raise InputError("Give MODEL or --families, not both.")
    if args.json:
        require_writable(args.json)
    placement = read_placement()
    if placement.size > 1:
        with console(args):
            return _check_as_rank(args)

    ranks = _count_ranks(args)
    # A process is fixed in one mode, and owns its card until it ends.
    chooses_mode = names_gaudi(args.device) and MODE_VARIABLE not in os.environ and torch_allows_lazy_mode()
    modes = [{MODE_VARIABLE: "1"}, {MODE_VARIABLE: "0"}] if chooses_mode else [{}]
    if chooses_mode or (names_gaudi(args.device) and ranks > 1):
        runs = [run for mode in modes for run in _check_in_child(args, mode, 1)]
    else:
        runs = [_check(args)]
    errors = ([outcome.get("error") for outcome in run["results"]] for run in runs)
    started = [mode for mode, each in zip(modes, errors, strict=True) if COULD_NOT_START not in each]
    if not started:
        raise InputError("The check could not start, for the reason above.")
    if ranks > 1:
        runs += [run for mode in started for run in _check_in_child(args, mode, ranks)]

    passed = [outcome["passed"] for run in runs for outcome in run["results"]]
    if not passed and not args.is_part:
        raise InputError("--paths names only paths for several ranks. Add --world_size 2.")
    if len(runs) > 1:
        print(f"In all {len(runs)} runs together, {sum(passed)} of {len(passed)} paths agree with the CPU.")
    return _finish(runs, args.json)


def _count_ranks(args: argparse.Namespace) -> int:
    if args.world_size == 1:
        return 1
    try:
        device = choose_device(["--device", args.device or ""], args.world_size or 2)
    except InputError:  # too few cards
        if args.world_size:
            raise
        return 1
    return args.world_size or (1 if device == "cpu" else 2)


def _finish(runs: list[Report], file: Path | None) -> int:
    passed = all(outcome["passed"] for run in runs for outcome in run["results"])
    if file:
        report = {"format_version": FORMAT_VERSION, "passed": passed, "runs": runs}
        write_atomically(file, json.dumps(report, indent=2, allow_nan=False) + "\n")
    return 0 if passed else 1


def _check(args: argparse.Namespace) -> Report:
    device = open_device(Options(device=args.device, dtype="float32", use_hpu_graphs=True))
    import transformers

    from optimum_gen.diagnostics import self_check, trials
    from optimum_gen.diagnostics.few_layers import few_layer_model
    from optimum_gen.loading.files import ModelFiles
    from optimum_gen.model import registry

    logging.getLogger("transformers").setLevel(logging.ERROR)
    transformers.logging.disable_progress_bar()
    versions = {name: _version(name) for name in ("optimum-gen", "torch", "transformers")}
    environment = device.describe() | {"Python": platform.python_version()} | versions
    model, families, placement = None, args.families, read_placement()
    for name in families or []:
        registry.find_family(name)
    if args.model is not None:
        files = ModelFiles(args.model, args.model_revision, args.token, subfolder=args.subfolder)
        model = few_layer_model(files, placement.size)
        families = [model.config.model_type]
        environment["model"] = f"{args.model}, as {model.config.num_hidden_layers} random layers"
    paths, goes_on = self_check.paths, Exception
    if placement.size > 1:
        paths, goes_on = self_check.rank_paths, trials.Mismatch  # after any other error, the ranks are out of step
        library = "torch.distributed" if trials.parallel_strategy() == "tp" else f"DeepSpeed {_version('deepspeed')}"
        environment["ranks"] = f"{placement.size}, over {device.collective_backend} and {library}"
    graph_flag = "torch_compile" if device.compiles else "use_hpu_graphs"
    names = [path.name for each in (self_check.paths, self_check.rank_paths) for path in each(graph_flag, [""])]
    for text in args.paths or []:
        if not any(text in name for name in names):
            raise InputError(f"No path has {text!r} in its name. They are: {'; '.join(names)}.")
    for name, value in environment.items():
        print(f"{name:<16}{value}")
    print(f"\n{'path':<50}{'family':<18}{'difference':<12}{'limit':<8}result")

    outcomes = []
    for path in paths(graph_flag, families or self_check.default_model_types()):
        if args.paths and not any(text in path.name for text in args.paths):
            continue
        logging.disable(logging.WARNING)  # advice on settings, which are the check's and not the user's
        try:
            outcome = self_check.run_path(path, device.name, model, goes_on)
        finally:
            logging.disable(logging.NOTSET)
        figures = " " * 20 if outcome.difference is None else f"{outcome.difference:<12.1e}{outcome.tolerance:<8}"
        verdict = "ok" if outcome.passed else f"FAILED {outcome.error or ''}"
        line = f"{outcome.path:<50}{outcome.model_type:<18}{figures}{verdict}".rstrip()
        print(line, flush=True)
        if placement.rank and not outcome.passed:
            print(f"rank {placement.rank}: {line}", file=sys.stderr, flush=True)
        outcomes.append(outcome)
    print(f"\n{sum(outcome.passed for outcome in outcomes)} of {len(outcomes)} paths agree with the CPU.\n", flush=True)
    if fallbacks := device.cpu_fallbacks():
        print(f"These ops ran on the host, which is right but slow: {', '.join(sorted(fallbacks))}\n", flush=True)
    results = [dataclasses.asdict(outcome) for outcome in outcomes]
    return {"environment": environment, "results": results, "cpu_fallbacks": fallbacks}


def _check_as_rank(args: argparse.Namespace) -> int:
    """Each rank judges for itself. Rank 0 reports, and another's failure shows in the launcher's exit status."""
    run = _check(args)
    if not run["results"] and not args.is_part:
        raise InputError("--paths names only paths for one rank. Run it without a launcher.")
    status = _finish([run], args.json if read_placement().rank == 0 else None)
    import torch.distributed

    from optimum_gen.parallel.join import join

    join(torch.distributed.get_backend()).barrier()  # a launcher ends every rank when one exits with a failure
    return status


def _check_in_child(args: argparse.Namespace, mode: dict[str, str], ranks: int) -> list[Report]:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "check.json"
        command = [sys.executable, "-m", "optimum_gen", *(["spawn", "--world_size", str(ranks)] if ranks > 1 else [])]
        command += ["check", "--world_size", "1", "--is_part", "--json", str(file)]
        command += ["--device", args.device] if args.device else []
        command += ["--families", *args.families] if args.families else []
        command += ["--paths", *args.paths] if args.paths else []
        if args.model is not None:
            command += [f"--model_revision={args.model_revision}", f"--subfolder={args.subfolder}", "--", args.model]
        secret = {"HF_TOKEN": args.token} if args.token else {}  # `ps` would show a flag
        status = subprocess.run(command, env=os.environ | mode | secret, check=False).returncode
        runs = json.loads(file.read_text())["runs"] if file.exists() else []
    if runs and (status == 0 or not all(outcome["passed"] for outcome in runs[0]["results"])):
        return runs
    error = COULD_NOT_START if status == 2 else f"the process ended with status {status}"
    if status != 2:
        error += ", although every path shown had passed" if runs else " in the path after the last one shown"
    environment = mode | ({"ranks": str(ranks)} if ranks > 1 else {})
    label = ", ".join(f"{name}={value}" for name, value in environment.items())
    print(f"\n{label or 'One card'}: FAILED {error}\n", flush=True)
    [run] = runs or [{"environment": environment, "results": []}]
    run["results"].append({"path": "all", "passed": False, "error": error})
    return [run]


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"
