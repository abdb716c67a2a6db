"""Files and folders that the product writes."""

import fcntl
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from optimum_gen.errors import InputError

DRAFT_PREFIX = "optimum-gen-unfinished-"  # not hidden, so that whoever looks for lost disk space sees it
ACCESS_LIST = "system.posix_acl_access"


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


def write_atomically(path: Path, text: str, beside: Path | None = None) -> None:
    """Write a file so that a reader, or a run that is killed, sees the old one or the new one and never half of either.

    It gets the permissions of `beside`, the file that it accompanies, or else those of the file that it replaces.
    """
    target = Path(os.path.realpath(path))  # a link stays a link
    with _explaining(path), draft_folder(target.parent) as draft:
        written = draft / target.name
        written.write_text(text, encoding="utf-8")
        publish(written, target, beside)


def require_new_folder(path: Path) -> None:
    """Refuse now if `new_folder` would refuse at the end of a long run."""
    target = path.resolve()
    _remove_abandoned_drafts(target)
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{path} exists already. Name a new or empty folder.")
    require_writable(target / DRAFT_PREFIX if target.exists() else target)


@contextmanager
def new_folder(path: Path, last: str) -> Iterator[Path]:
    """A folder to fill, whose files reach `path` only once all of them are written.

    An empty folder at `path` is kept, with its mode and owner: it may be a mount point or a shell's working directory.
    The files then arrive one by one, and the one named `last`, by which a reader knows the folder, after the others.
    """
    require_new_folder(path)
    target = path.resolve()
    is_kept = target.exists()
    with _explaining(path), draft_folder(target if is_kept else target.parent) as draft:
        yield draft
        if is_kept:
            for file in sorted(draft.iterdir(), key=lambda file: file.name == last):
                file.replace(target / file.name)
        else:
            draft.replace(target)


@contextmanager
def draft_folder(parent: Path) -> Iterator[Path]:
    """A temporary folder in `parent` that no other user can look into, for files that are not whole yet.

    A run that is killed cannot remove its draft, so the next one that writes to `parent` does.
    """
    _remove_abandoned_drafts(parent)
    with (
        tempfile.TemporaryDirectory(prefix=DRAFT_PREFIX, dir=parent, ignore_cleanup_errors=True) as private,
        Path(private, "lock").open("wb") as lock,
    ):
        with suppress(OSError):  # where the file system has no locks, no draft is ever taken for abandoned
            fcntl.flock(lock, fcntl.LOCK_EX)
        draft = Path(private, "files")
        draft.mkdir()
        yield draft


def publish(written: Path, target: Path, beside: Path | None = None) -> None:
    """Move a file from a draft folder to `target`, with the permissions of `beside` or of the file that it replaces."""
    with written.open("rb") as file:
        os.fsync(file.fileno())
    for model in (beside, target):
        if model is not None and model.exists():
            copy_permissions(model, written)
            break
    written.replace(target)


def copy_permissions(model: Path, file: Path) -> None:
    """Open `file` to the users who can open `model`, and to no others."""
    wanted = model.stat()
    mode = wanted.st_mode & 0o777
    with suppress(OSError):  # only root can give a file away
        os.chown(file, wanted.st_uid, -1)
    with suppress(OSError):  # only a member can give it to a group
        os.chown(file, -1, wanted.st_gid)
    if hasattr(os, "getxattr"):  # Linux
        with suppress(OSError):  # a list inherited from the folder may name users whom `model` keeps out
            os.removexattr(file, ACCESS_LIST)
        with suppress(OSError):  # most files have none
            os.setxattr(file, ACCESS_LIST, os.getxattr(model, ACCESS_LIST))
    if file.stat().st_gid != wanted.st_gid:
        mode &= ~stat.S_IRWXG  # these rights were meant for another group
    if file.stat().st_mode & 0o777 != mode:  # some file systems have one mode for all files, and refuse chmod
        file.chmod(mode)


@contextmanager
def as_private_as(model: Path) -> Iterator[None]:
    """For files that a library writes: those made inside are closed to whoever cannot read `model`, if it is a file."""
    usual = os.umask(0o077)  # the only way to read it
    mode = model.stat().st_mode if os.path.isfile(model) else 0o777
    closed_to_group = 0 if mode & stat.S_IRGRP else stat.S_IRWXG
    closed_to_others = 0 if mode & stat.S_IROTH else stat.S_IRWXO
    os.umask(usual | closed_to_group | closed_to_others)
    try:
        yield
    finally:
        os.umask(usual)


def _remove_abandoned_drafts(parent: Path) -> None:
    """A draft's `files` folder is made after its lock is taken, so a free lock beside one means its writer is dead."""
    for private in list(parent.glob(f"{DRAFT_PREFIX}*")):
        with suppress(OSError):  # it is in use, or another user's
            if (private / "files").exists():
                with (private / "lock").open("r+b") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(private)


@contextmanager
def _explaining(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}.") from error
