"""`optimum-gen check`: the first thing to run on a new machine."""

import argparse
import contextlib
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

from optimum_gen import __version__
from optimum_gen.cli.console import console
from optimum_gen.cli.parsing import Parser, at_least
from optimum_gen.devices import names_gaudi, open_device
from optimum_gen.devices.hpu import clearances
from optimum_gen.devices.hpu.environment import torch_allows_lazy_mode
from optimum_gen.errors import InputError
from optimum_gen.files.folders import require_writable, write_atomically
from optimum_gen.options import DEVICES, Options
from optimum_gen.parallel.launch.hardware import choose_device
from optimum_gen.parallel.placement import read_placement
from optimum_gen.progress import Progress

FORMAT_VERSION = 1
MODE_VARIABLE = "PT_HPU_LAZY_MODE"
COULD_NOT_START = "the process could not start, for the reason that it printed"
GATED_PATHS = "gated operator"
GATED_SECONDS = 900  # enough to start, and to compile a few small models
Report = dict[str, Any]


def build_parser() -> Parser:
    parser = Parser(
        prog="optimum-gen check",
        usage="%(prog)s [MODEL] [flags]",
        examples=[
            "optimum-gen check",
            "optimum-gen check MODEL --json check.json",
            "optimum-gen check --families llama",
        ],
        description="Run small models through every kernel, cache mode and graph mode, and compare each with the CPU.",
    )
    add = parser.add_argument
    add(
        "model",
        nargs="?",
        metavar="MODEL",
        help="test a few random layers with this model's sizes; reads only config.json",
    )
    add("--device", "-d", choices=DEVICES, help="the device to test (default: the one that generation would use)")
    add("--families", nargs="+", metavar="MODEL_TYPE", help="test only these model types (default: all)")
    add("--json", "--output_file", type=Path, metavar="FILE", help="also write the results here")
    add("--world_size", type=at_least(1), metavar="N", help="also check N ranks (default: 2, if there are two cards)")
    add("--paths", nargs="+", metavar="TEXT", help="run only the tests with one of these in their name")
    add("--model_revision", default="main", help="a branch, tag or commit of MODEL")
    add("--subfolder", default="", metavar="PATH", help="where MODEL lies inside its repository or folder")
    add("--token", help="a Hub access token, for a private or gated MODEL (default: HF_TOKEN)")
    add(
        "--time_limit",
        type=at_least(1),
        default=GATED_SECONDS,
        metavar="SECONDS",
        help=f"the time allowed to an operator that is reported to hang (default: {GATED_SECONDS})",
    )
    add("--gated", choices=clearances.GATED, help=argparse.SUPPRESS)  # the operator that this child tries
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

    if args.gated:
        return _finish([_check(args)], args.json)

    ranks = _count_ranks(args)
    # A process is fixed in one mode, and owns its card until it ends.
    chooses_mode = names_gaudi(args.device) and MODE_VARIABLE not in os.environ and torch_allows_lazy_mode()
    modes = [{MODE_VARIABLE: "1"}, {MODE_VARIABLE: "0"}] if chooses_mode else [{}]
    tries_gated = names_gaudi(args.device) and not args.is_part and _selects(args, GATED_PATHS)
    if chooses_mode or tries_gated or (names_gaudi(args.device) and ranks > 1):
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
    if not passed and not args.is_part and not tries_gated:
        raise InputError("--paths names only paths for several ranks. Add --world_size 2.")
    if len(runs) > 1:
        print(f"In all {len(runs)} runs together, {sum(passed)} of {len(passed)} paths agree with the CPU.")
    # Last, since a hang may leave the card in need of a reset.
    gated = [_try_gated(args, mode, name) for mode in started for name in clearances.GATED] if tries_gated else []
    return _finish(runs, args.json, gated)


def _selects(args: argparse.Namespace, path: str) -> bool:
    return not args.paths or any(text in path for text in args.paths)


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


def _finish(runs: list[Report], file: Path | None, gated: list[Report] | None = None) -> int:
    passed = all(outcome["passed"] for run in runs for outcome in run["results"])
    if file:
        report = {"format_version": FORMAT_VERSION, "passed": passed, "runs": runs}
        if gated:
            report["gated_operators"] = gated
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
    versions = {"optimum-gen": __version__} | {name: _version(name) for name in ("torch", "transformers")}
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
    if args.gated:
        paths = self_check.gated_paths
    families = families or self_check.default_model_types()
    all_paths = [*self_check.paths(graph_flag, families), *self_check.rank_paths(graph_flag, families)]
    names = list(dict.fromkeys(path.name for path in all_paths))
    if device.name == "hpu":
        names.append(GATED_PATHS)
    for text in args.paths or []:
        if not any(text in name for name in names):
            raise InputError(f"No path has {text!r} in its name. They are: {'; '.join(names)}.")
    for name, value in environment.items():
        print(f"{name:<16}{value}")
    print(f"\n{'path':<50}{'family':<18}{'difference':<12}{'limit':<8}result")

    outcomes = []
    for path in paths(graph_flag, families):
        if not _selects(args, path.name):
            continue
        if args.gated:
            clearances.revoke(args.gated, environment)  # first, since this path may never end
        logging.disable(logging.WARNING)  # advice on settings, which are the check's and not the user's
        try:
            with (
                clearances.on_trial(args.gated) if args.gated else contextlib.nullcontext(),
                Progress(f"Checking {path.name}", shown=placement.rank == 0),
            ):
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
    report: Report = {"environment": environment, "results": results, "cpu_fallbacks": fallbacks}
    if args.gated:
        from optimum_gen.devices.hpu.operators import PASSED

        report["was_used"] = any(name == args.gated for name, _ in PASSED)
    return report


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


def _run_child(
    args: argparse.Namespace, mode: dict[str, str], ranks: int, flags: list[str], seconds: int | None = None
) -> tuple[int, list[Report]]:
    """The exit status of a check in another process, and the runs that it reported. It is killed after `seconds`."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "check.json"
        command = [sys.executable, "-m", "optimum_gen", *(["spawn", "--world_size", str(ranks)] if ranks > 1 else [])]
        command += ["check", "--world_size", "1", "--is_part", "--json", str(file), *flags]
        command += ["--device", args.device] if args.device else []
        command += ["--families", *args.families] if args.families else []
        if args.model is not None:
            command += [f"--model_revision={args.model_revision}", f"--subfolder={args.subfolder}", "--", args.model]
        secret = {"HF_TOKEN": args.token} if args.token else {}  # `ps` would show a flag
        status = subprocess.run(command, env=os.environ | mode | secret, check=False, timeout=seconds).returncode
        return status, json.loads(file.read_text())["runs"] if file.exists() else []


def _try_gated(args: argparse.Namespace, mode: dict[str, str], name: str) -> Report:
    """Clear a gated operator if its paths pass in time. Otherwise it stays off, which fails no check."""
    runs: list[Report] = []
    try:
        status, runs = _run_child(args, mode, 1, ["--gated", name], args.time_limit)
    except subprocess.TimeoutExpired:
        obstacle = f"it did not finish in {args.time_limit} s (--time_limit). The card may need a reset"
    else:
        if status != 0:
            obstacle = "it failed a path above" if runs else f"the process ended with status {status}"
        elif not runs[0]["was_used"]:
            obstacle = "no model of this check uses it with this release"
        elif not clearances.grant(name, runs[0]["environment"]):
            obstacle = "the release of the Gaudi software is unknown"
        else:
            obstacle = ""
    verdict = f"was not cleared: {obstacle}" if obstacle else "passed, and is now on for this card, release and mode"
    print(f"The gated operator {name} {verdict}.\n", flush=True)
    return {"operator": name, "mode": mode, "cleared": not obstacle, "obstacle": obstacle or None, "runs": runs}


def _check_in_child(args: argparse.Namespace, mode: dict[str, str], ranks: int) -> list[Report]:
    status, runs = _run_child(args, mode, ranks, ["--paths", *args.paths] if args.paths else [])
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
