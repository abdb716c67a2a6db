"""Files and folders that the product writes."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from optimum_gen.errors import InputError


def cache_folder() -> Path:
    """Where compiled code is kept between runs."""
    if chosen := os.environ.get("OPTIMUM_GEN_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "optimum_gen"


def require_writable(path: Path) -> None:
    """Make the folder of `path`, and refuse now if the file could not be written at the end of a long run."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=path.parent):
            pass
    except OSError as error:
        cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise InputError(f"Cannot write to the folder {path.parent}: {cause}.") from error
    if path.is_dir():
        raise InputError(f"Cannot write {path}: it is a folder.")
    if path.exists() and not path.is_file():  # an atomic write would put a file in the place of /dev/null
        raise InputError(f"Cannot write {path}: it is not a plain file.")


def write_atomically(path: Path, text: str) -> None:
    """A reader, or a run that is killed, sees the old file or the new one and never half of either."""
    target = Path(os.path.realpath(path))  # a link stays a link
    partial = target.with_name(f".{target.name}.{os.getpid()}.partial")
    try:
        with partial.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from error
    finally:
        partial.unlink(missing_ok=True)


def require_new_folder(path: Path) -> None:
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"{path} exists already. Name a new or empty folder.")
    require_writable(path.resolve().with_name(f".{path.resolve().name}.partial"))


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """A folder to fill, which becomes `path` only once it is whole."""
    require_new_folder(path)
    target = path.resolve()
    with tempfile.TemporaryDirectory(".partial", f".{target.name}.", target.parent) as private:
        (draft := Path(private, target.name)).mkdir()
        yield draft
        try:
            draft.replace(target)
        except OSError as error:
            raise InputError(f"Cannot write {path}: {error.strerror}.") from error
