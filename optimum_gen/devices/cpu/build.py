"""Compiles kernels/ for this processor, once, and keeps the result on disk."""

import contextlib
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
from optimum_gen.files.folders import cache_folder, draft_folder, publish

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
        return _load(cache_folder(), f"cpu-kernels-{key[:16]}", flags)
    except OSError:
        pass  # the cache cannot be written or run from, which costs only a build each time
    try:
        with tempfile.TemporaryDirectory() as folder:
            return _load(Path(folder), "cpu-kernels", flags)
    except OSError as error:
        raise BuildError(f"The CPU kernels could not be loaded ({error}).") from error


def _load(folder: Path, stem: str, flags: list[str]) -> ctypes.CDLL:
    """A library's name ends in its checksum, because loading a damaged one can crash or compute wrong numbers."""
    for library in folder.glob(f"{stem}-*.so"):
        with contextlib.suppress(OSError):
            if library.name == _checked_name(stem, library):
                return ctypes.CDLL(str(library.absolute()))
            library.unlink()
    folder.mkdir(parents=True, exist_ok=True)
    with draft_folder(folder) as draft:  # ranks may build at the same time
        built = draft / f"{stem}.so"
        _compile(built, flags)
        library = folder / _checked_name(stem, built)
        publish(built, library)
    return ctypes.CDLL(str(library.absolute()))


def _checked_name(stem: str, library: Path) -> str:
    return f"{stem}-{hashlib.sha256(library.read_bytes()).hexdigest()[:16]}.so"


def _compile(target: Path, flags: list[str]) -> None:
    candidates = [shlex.split(os.environ["CXX"])] if os.environ.get("CXX") else [["g++"], ["c++"], ["clang++"]]
    compiler = next((command for command in candidates if shutil.which(command[0])), None)
    if compiler is None:
        raise BuildError("No C++ compiler was found: install g++, or name one in CXX.")
    command = [*compiler, *flags, str(SOURCES / "library.cpp"), "-o", str(target)]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode or not target.exists():
        errors = [line for line in result.stderr.splitlines() if "error" in line]
        cause = errors[0] if errors else f"exit status {result.returncode}"
        raise BuildError(f"The C++ compiler {compiler[0]} could not build the CPU kernels ({cause}).")


def _processor_features() -> str:
    """A home folder may be shared by machines with different vector units."""
    return platform.machine() + (cpuinfo.field("flags", "Features") or platform.node())
