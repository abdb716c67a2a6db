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

import _checkout  # noqa: F401

import optimum_gen  # noqa: F401  (it tells an old Python which version is needed)

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SECTIONS = sorted(path.stem for path in Path(__file__).with_name("benchmarks").glob("[!_]*.py"))
DEFAULT_SECTIONS = ["speed", "memory", "gaudi_counts"]
PACKAGES = ("optimum-gen", "torch", "transformers", "llama-cpp-python", "lm-eval")
FORMAT_VERSION = 1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "sections", nargs="*", help=f"all, or any of: {' '.join(SECTIONS)} (default: {' '.join(DEFAULT_SECTIONS)})"
    )
    parser.add_argument("--model", default=MODEL, help="a Llama-family model (default: %(default)s)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the figures here")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw the speed section here, as .svg or .png")
    parser.add_argument("--child", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    sections = SECTIONS if args.sections == ["all"] else args.sections or DEFAULT_SECTIONS
    unknown = set(sections) - set(SECTIONS)  # no walrus, which Python 3.7 could not parse to reach its message
    if unknown:
        parser.error(f"no section is called {unknown.pop()}")
    if args.chart and "speed" not in sections:
        parser.error("--chart draws the speed section, so name that too")
    if args.child:
        args.child.write_text(json.dumps(importlib.import_module(f"benchmarks.{sections[0]}").measure(args.model)))
        return 0

    results: dict[str, Any] = {"format_version": FORMAT_VERSION, "machine": describe_machine(), "sections": {}}
    print(*(f"{name}: {value}" for name, value in results["machine"].items()), sep="\n")
    for section in sections:
        print(f"\n{section}", flush=True)
        figures = results["sections"][section] = run_section(section, args.model)
        for name, value in (figures or {}).items():
            print(f"  {name:<76}{value:>10.4g}", flush=True)
        if figures is None:
            print("  FAILED, for the reason above", flush=True)
        if args.json:
            args.json.write_text(json.dumps(results, indent=2) + "\n")
    if args.chart and results["sections"]["speed"]:
        importlib.import_module("benchmarks._chart").draw(results["sections"]["speed"], results["machine"], args.chart)
    return 0 if None not in results["sections"].values() else 1


def run_section(section: str, model: str) -> dict[str, float] | None:
    """In a process of its own, so that one section's threads and memory cannot touch the next."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "figures.json"
        command = [sys.executable, __file__, section, "--model", model, "--child", str(file)]
        subprocess.run(command, stdout=sys.stderr, check=False)
        return json.loads(file.read_text()) if file.exists() else None


def describe_machine() -> dict[str, str]:
    import importlib.metadata  # here, so that an old Python reaches the version check

    lines = Path("/proc/cpuinfo").read_text().splitlines()
    name, flags = (
        next((line.partition(":")[2] for line in lines if line.startswith(key)), "") for key in ("model name", "flags")
    )
    vectors = next((unit for unit in ("avx512_bf16", "avx512f", "avx2") if unit in flags.split()), "no AVX2")
    installed = {package.name.replace("_", "-"): package.version for package in importlib.metadata.distributions()}
    processor = f"{name.strip()}, {len(os.sched_getaffinity(0))} cores, {vectors}"
    return {"processor": processor} | {package: installed.get(package, "not installed") for package in PACKAGES}


if __name__ == "__main__":
    sys.exit(main())
