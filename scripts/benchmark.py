#!/usr/bin/env python
"""Measures this product beside its peers. Run it with nothing else running, and compare only within one run."""

import argparse
import importlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import _checkout

import optimum_gen  # noqa: F401  (it tells an old Python which version is needed)

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SECTIONS = sorted(path.stem for path in Path(__file__).with_name("benchmarks").glob("[!_]*.py"))
DEFAULT_SECTIONS = ["speed", "memory", "gaudi_counts"]
PACKAGES = (
    "optimum-gen",
    "torch",
    "transformers",
    "llama-cpp-python",
    "lm-eval",
    "openvino-genai",
    "onnxruntime-genai",
)
FORMAT_VERSION = 1
SECTION_OPTIONS = {
    "speed": ("models", "weights", "runners", "only", "rounds", "baseline", "export_only"),
    "features": ("groups",),
    "serving": ("server", "flags", "workloads", "scale"),
    "gaudi_bytes": ("cases", "by_op", "sizes_of", "rows", "context", "shared"),
}
SECTIONS_WITH_TABLES = ("speed", "features")
CHART_OPTIONS = {"speed": "chart", "serving": "serving_chart"}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "sections", nargs="*", help=f"all, or any of: {' '.join(SECTIONS)} (default: {' '.join(DEFAULT_SECTIONS)})"
    )
    parser.add_argument("--model", default=MODEL, help="a Llama-family model (default: %(default)s)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the figures here")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    add = parser.add_argument_group("speed").add_argument
    add("--chart", type=Path, metavar="FILE", help="draw the section here, as .svg or .png")
    add("--models", nargs="+", metavar="NAME", help="any of 135M, 360M and 3B, or others as for --model")
    add("--weights", nargs="+", choices=("bf16", "int8", "int4"), help="run only these sizes")
    runners = "optimum_gen, llama.cpp, OpenVINO and ONNX-Runtime (the default), transformers and defaults"
    add("--runners", nargs="+", metavar="NAME", help=f"any of {runners}. NAME=JSON tries other settings")
    add("--only", nargs="+", choices=("batch1", "batch8", "prompt128", "prompt2048"), help="run only these workloads")
    add("--rounds", type=int, choices=range(1, 100), metavar="N", help="the most turns that each runner takes")
    add("--baseline", type=Path, metavar="PATH", help="another checkout of this project, which takes turns with this")
    add("--export_only", action="store_true", default=None, help="export the models for the runners, and time nothing")
    add = parser.add_argument_group("features").add_argument
    add("--groups", nargs="+", metavar="NAME", help="run only these, such as sampling, beams, formats or server")
    add = parser.add_argument_group("serving").add_argument
    add("--serving_chart", type=Path, metavar="FILE", help="draw the section here, as .svg or .png")
    add("--server", choices=("optimum_gen", "llama-server"), help="run only this one")
    add("--flags", help="more flags for that server, as in --flags='--page_size 64'")
    add("--workloads", nargs="+", choices=("lone", "chat", "mixed", "stall"), help="run only these")
    add("--scale", type=float, help="shorten every prompt and answer to this fraction, for a trial")
    add = parser.add_argument_group("gaudi_bytes").add_argument
    add("--cases", nargs="+", metavar="NAME", help="run only these")
    add("--by_op", action="store_true", default=None, help="print what each op costs")
    add("--sizes_of", metavar="NAME", help="another model for the cases, such as gpt-oss-20b")
    add("--rows", type=int, help="another count of rows")
    add("--context", type=int, help="another length, in tokens")
    add("--shared", type=int, help="another length of the prefix that all prompts share")
    args = parser.parse_args()
    args.sections = SECTIONS if args.sections == ["all"] else args.sections or DEFAULT_SECTIONS
    unknown = set(args.sections) - set(SECTIONS)  # no walrus, which Python 3.7 could not parse to reach its message
    if unknown:
        parser.error(f"no section is called {unknown.pop()}")
    for section in SECTIONS:
        for name in (*SECTION_OPTIONS.get(section, ()), CHART_OPTIONS.get(section)):
            if name and getattr(args, name) is not None and section not in args.sections:
                parser.error(f"--{name} is for the {section} section, so name that too")
    if args.baseline and not (args.baseline / "optimum_gen" / "__init__.py").exists():
        parser.error(f"--baseline {args.baseline} is not a checkout of this project")
    if args.flags and not args.server:
        parser.error("--flags are for one server, so name it with --server")
    if args.scale is not None and not 0 < args.scale <= 1:
        parser.error("--scale must be above 0 and at most 1")
    return args


def main() -> int:
    args = parse_arguments()
    if args.child:
        section, file = args.child
        given = {name: vars(args)[name] for name in SECTION_OPTIONS.get(section, ()) if vars(args)[name] is not None}
        Path(file).write_text(json.dumps(importlib.import_module(f"benchmarks.{section}").measure(args.model, **given)))
        return 0

    results: dict[str, Any] = {"format_version": FORMAT_VERSION, "machine": describe_machine(), "sections": {}}
    print(*(f"{name}: {value}" for name, value in results["machine"].items()), sep="\n")
    for section in args.sections:
        print(f"\n{section}", flush=True)
        figures = results["sections"][section] = run_section(section)
        if figures is None:
            print("  FAILED, for the reason above", flush=True)
        elif figures:
            print(as_text(section, figures), flush=True)
        if args.json:
            args.json.write_text(json.dumps(results, indent=2) + "\n")
        if figures and section in CHART_OPTIONS and vars(args)[CHART_OPTIONS[section]]:
            draw = getattr(importlib.import_module("benchmarks._chart"), f"draw_{section}")
            draw(figures, results["machine"], vars(args)[CHART_OPTIONS[section]])
    return 0 if None not in results["sections"].values() else 1


def as_text(section: str, figures: dict[str, float]) -> str:
    if section in SECTIONS_WITH_TABLES:
        return importlib.import_module(f"benchmarks.{section}").table(figures)
    return "\n".join(f"  {name:<76}{value:>10.4g}" for name, value in figures.items())


def run_section(section: str) -> dict[str, float] | None:
    """In a process of its own, so that one section's threads and memory cannot touch the next."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "figures.json"
        command = [sys.executable, __file__, "--child", section, str(file), *sys.argv[1:]]
        subprocess.run(command, stdout=sys.stderr, check=False)
        return json.loads(file.read_text()) if file.exists() else None


def describe_machine() -> dict[str, str]:
    import importlib.metadata  # here, so that an old Python reaches the version check

    lines = Path("/proc/cpuinfo").read_text().splitlines()
    name, flags = (
        next((line.partition(":")[2] for line in lines if line.startswith(key)), "") for key in ("model name", "flags")
    )
    vectors = next((unit for unit in ("avx512_bf16", "avx512f", "avx2") if unit in flags.split()), "no AVX2")
    peers = [str(folder) for folder in _checkout.ROOT.glob(".benchmark/peers/lib/*/site-packages")]
    packages = importlib.metadata.distributions(path=peers + sys.path)  # of two with one name, ours comes last
    installed = {package.name.replace("_", "-"): package.version for package in packages}
    if os.environ.get("OPTIMUM_GEN_CPU_ISA"):
        vectors = f"held to {os.environ['OPTIMUM_GEN_CPU_ISA']}"
    processor = f"{name.strip()}, {len(os.sched_getaffinity(0))} cores, {vectors}"
    return {"processor": processor} | {package: installed.get(package, "not installed") for package in PACKAGES}


if __name__ == "__main__":
    sys.exit(main())
