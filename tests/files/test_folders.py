"""What the product writes is whole, is as private as what it replaces or accompanies, and leaves no litter."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from optimum_gen.errors import InputError
from optimum_gen.files.folders import as_private_as, draft_folder, new_folder, write_atomically


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def mode_of(path):
    return path.stat().st_mode & 0o777


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o664])
def test_a_file_keeps_its_mode_and_gives_it_to_its_companions(tmp_path, mode):
    results, origin = tmp_path / "results", tmp_path / "results.origin"
    write_atomically(results, "old")
    write_atomically(origin, "old")
    assert mode_of(results) == 0o644
    results.chmod(mode)

    write_atomically(results, "new")
    write_atomically(origin, "new", beside=results)
    write_atomically(tmp_path / "results.pending", "new", beside=results)

    assert names_in(tmp_path) == ["results", "results.origin", "results.pending"]
    assert {(mode_of(file), file.read_text()) for file in tmp_path.iterdir()} == {(mode, "new")}


def test_what_a_library_writes_beside_a_private_file_is_private(tmp_path):
    (tmp_path / "results").touch(0o600)
    with as_private_as(tmp_path / "results"):
        (tmp_path / "samples").touch()
    with as_private_as(tmp_path / "missing"):
        (tmp_path / "other").touch()
    assert [mode_of(tmp_path / name) for name in ("samples", "other")] == [0o600, 0o644]


def test_a_draft_is_private_and_survives_other_writers(tmp_path):
    with draft_folder(tmp_path) as draft:
        write_atomically(tmp_path / "other", "text")
        assert draft.is_dir() and mode_of(draft.parent) == 0o700


def test_an_empty_folder_is_filled_in_place(tmp_path, monkeypatch):
    folder = tmp_path / "out"
    folder.mkdir(0o700)
    inode = folder.stat().st_ino
    monkeypatch.chdir(folder)
    with new_folder(Path("."), last="config.json") as draft:
        (draft / "config.json").write_text("{}")
    assert names_in(Path(".")) == ["config.json"]
    assert (folder.stat().st_ino, mode_of(folder)) == (inode, 0o700)


def test_a_folder_that_is_being_filled_is_refused(tmp_path):
    with new_folder(tmp_path, last="a"), pytest.raises(InputError, match="exists already"):
        new_folder(tmp_path, last="a").__enter__()


KILLED = """
import os, pathlib, signal, sys
from optimum_gen.files.folders import new_folder
with new_folder(pathlib.Path(sys.argv[1]), last="a") as draft:
    (draft / "half").write_text("")
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.parametrize("exists", [False, True])
def test_what_a_killed_run_leaves_is_visible_and_the_next_run_removes_it(tmp_path, exists):
    folder = tmp_path / "out"
    if exists:
        folder.mkdir()
    assert subprocess.run([sys.executable, "-c", KILLED, folder]).returncode == -signal.SIGKILL
    assert folder.exists() == exists
    assert list(tmp_path.rglob("half")) and not list(tmp_path.rglob(".*"))

    with new_folder(folder, last="a") as draft:
        (draft / "a").write_text("")
    assert sorted(tmp_path.rglob("*")) == [folder, folder / "a"]
