"""Compiles kernels/ for this processor, once, and keeps the result on disk."""

import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from optimum_gen.devices.cpu import cpuinfo, instruction_sets
from optimum_gen.files.folders import cache_folder

SOURCES = Path(__file__).with_name("kernels")
FLAGS = (
    "-std=c++17",
    "-O2",
    "-fno-math-errno",
    "-fno-trapping-math",
    "-fno-strict-aliasing",
    "-fwrapv",
    "-fvisibility=hidden",
    "-fopenmp",
    "-shared",
    "-fPIC",
)


class BuildError(Exception):
    """The kernels cannot be built on this machine."""


def load_library() -> ctypes.CDLL:
    flags = [*FLAGS, *instruction_sets.compiler_flags(instruction_sets.chosen())]
    sources = [path.read_text() for path in sorted(SOURCES.iterdir())]
    key = hashlib.sha256("\n".join([*sources, *flags, _processor_features()]).encode()).hexdigest()
    try:
        return _load(cache_folder() / f"cpu-kernels-{key[:16]}.so", flags)
    except OSError:
        pass  # the cache cannot be written or run from, which costs only a build each time
    try:
        with tempfile.TemporaryDirectory() as folder:
            return _load(Path(folder) / "cpu-kernels.so", flags)
    except OSError as error:
        raise BuildError(f"The CPU kernels could not be loaded ({error}).") from error


def _load(path: Path, flags: list[str]) -> ctypes.CDLL:
    if path.exists():
        try:
            return ctypes.CDLL(str(path))
        except OSError:
            pass  # damaged, so build it again
    _compile(path, flags)
    return ctypes.CDLL(str(path))


def _compile(target: Path, flags: list[str]) -> None:
    candidates = [shlex.split(os.environ["CXX"])] if os.environ.get("CXX") else [["g++"], ["c++"], ["clang++"]]
    compiler = next((command for command in candidates if shutil.which(command[0])), None)
    if compiler is None:
        raise BuildError("No C++ compiler was found: install g++, or name one in CXX.")
    target.parent.mkdir(parents=True, exist_ok=True)
    # Ranks may build at the same time, so each builds aside and renames.
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        built = Path(folder) / target.name
        command = [*compiler, *flags, str(SOURCES / "library.cpp"), "-o", str(built)]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode or not built.exists():
            errors = [line for line in result.stderr.splitlines() if "error" in line]
            cause = errors[0] if errors else f"exit status {result.returncode}"
            raise BuildError(f"The C++ compiler {compiler[0]} could not build the CPU kernels ({cause}).")
        built.replace(target)


def _processor_features() -> str:
    """A home folder may be shared by machines with different vector units."""
    return platform.machine() + (cpuinfo.field("flags", "Features") or platform.node())
