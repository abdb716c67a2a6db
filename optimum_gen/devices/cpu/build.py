"""Compiles kernels/ for this processor, once, and keeps the result on disk."""

import contextlib
import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Callable, Iterator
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
    flags = _flags()
    try:
        return _load(cache_folder(), _cached_stem(flags), flags)
    except OSError:
        pass  # the cache cannot be written or run from, which costs only a build each time
    try:
        with tempfile.TemporaryDirectory() as folder:
            return _load(Path(folder), "cpu-kernels", flags)
    except OSError as error:
        raise BuildError(f"The CPU kernels could not be loaded ({error}).") from error


@contextlib.contextmanager
def building_meanwhile() -> Iterator[None]:
    """If the cache lacks the library, compile it while the block runs. A failure is left to `load_library`."""
    flags = _flags()
    stem = _cached_stem(flags)
    with contextlib.ExitStack() as stack:
        finish = None
        with contextlib.suppress(BuildError, OSError):
            if not any(cache_folder().glob(f"{stem}-*.so")):
                finish = stack.enter_context(_building(cache_folder(), stem, flags))
        yield
        if finish is not None:
            with contextlib.suppress(BuildError, OSError):
                finish()


def _flags() -> list[str]:
    return [*FLAGS, *instruction_sets.compiler_flags(instruction_sets.chosen())]


def _cached_stem(flags: list[str]) -> str:
    sources = [path.read_text() for path in sorted(SOURCES.iterdir())]
    key = hashlib.sha256("\n".join([*sources, *flags, _processor_features()]).encode()).hexdigest()
    return f"cpu-kernels-{key[:16]}"


def _load(folder: Path, stem: str, flags: list[str]) -> ctypes.CDLL:
    """A library's name ends in its checksum, because loading a damaged one can crash or compute wrong numbers."""
    for library in folder.glob(f"{stem}-*.so"):
        with contextlib.suppress(OSError):
            if library.name == _checked_name(stem, library):
                return ctypes.CDLL(str(library.absolute()))
            library.unlink()
    with _building(folder, stem, flags) as finish:
        return ctypes.CDLL(str(finish().absolute()))


def _checked_name(stem: str, library: Path) -> str:
    return f"{stem}-{hashlib.sha256(library.read_bytes()).hexdigest()[:16]}.so"


@contextlib.contextmanager
def _building(folder: Path, stem: str, flags: list[str]) -> Iterator[Callable[[], Path]]:
    """Start the compiler. Yields the function that waits for it, puts the library in `folder` and returns its path."""
    compiler = _find_compiler()
    folder.mkdir(parents=True, exist_ok=True)
    with draft_folder(folder) as draft:  # ranks may build at the same time
        built = draft / f"{stem}.so"
        with _running([*compiler, *flags, str(SOURCES / "library.cpp"), "-o", str(built)]) as process:

            def finish() -> Path:
                output, _ = process.communicate()
                if process.returncode or not built.exists():
                    errors = [line for line in output.splitlines() if "error" in line]
                    cause = errors[0] if errors else f"exit status {process.returncode}"
                    raise BuildError(f"The C++ compiler {compiler[0]} could not build the CPU kernels ({cause}).")
                library = folder / _checked_name(stem, built)
                publish(built, library)
                return library

            yield finish


@contextlib.contextmanager
def _running(command: list[str]) -> Iterator[subprocess.Popen[str]]:
    """A process that ends with the block. It has a group of its own, so that its children end too."""
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace", start_new_session=True
    ) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGTERM)


def _find_compiler() -> list[str]:
    candidates = [shlex.split(os.environ["CXX"])] if os.environ.get("CXX") else [["g++"], ["c++"], ["clang++"]]
    compiler = next((command for command in candidates if shutil.which(command[0])), None)
    if compiler is None:
        raise BuildError("No C++ compiler was found: install g++, or name one in CXX.")
    return compiler


def _processor_features() -> str:
    """A home folder may be shared by machines with different vector units."""
    return platform.machine() + (cpuinfo.field("flags", "Features") or platform.node())
