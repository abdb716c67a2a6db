"""Lets the scripts in this folder run from a clone, whether or not the package is installed."""

# This file must parse on old Pythons, so that they reach the package's version check.
import importlib.util
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

if importlib.util.find_spec("optimum_gen") is None:
    sys.path.insert(0, str(ROOT))


def run(command: str) -> int:
    from optimum_gen.cli import main

    return main.run(command, sys.argv[1:])
