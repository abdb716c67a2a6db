"""The ranks of one host meet in a private folder. Here each rank is a thread."""

import contextlib
import os
import socket
import tempfile
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest import mock

import pytest
import torch.distributed as dist

from optimum_gen.errors import InputError
from optimum_gen.parallel import meeting
from optimum_gen.parallel.join import join
from optimum_gen.parallel.meeting import Meeting

TIMEOUT = 60


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """Its name is longer than a socket's address can be."""
    temporary = tmp_path / ("[long]" * 20)
    temporary.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    with mock.patch.dict(os.environ, MASTER_PORT="29511"):
        yield temporary / f"optimum-gen-user-{os.geteuid()}"


def test_ranks_share_and_gather_and_leave_nothing(folder):
    def run(rank):
        with contextlib.ExitStack() as cleanup:
            own = Meeting(rank, 3, TIMEOUT, cleanup)
            own.connect()
            seen = own.share(bytes([rank]) * 10**6), own.gather(rank), own.store_file
            own.barrier()
            return seen

    with ThreadPoolExecutor(3) as pool:
        shared, gathered, stores = zip(*pool.map(run, [2, 1, 0]), strict=True)
    assert set(shared) == {bytes(10**6)} and gathered == ([0, 1, 2],) * 3 and len(set(stores)) == 1
    assert folder.stat().st_mode & 0o777 == 0o700 and not any(folder.iterdir())


def test_a_slow_rank_can_use_its_store_after_the_folder_has_gone(folder):
    with contextlib.ExitStack() as cleanup:
        own = Meeting(0, 2, TIMEOUT, cleanup)
        first, slow = (dist.FileStore(own.lasting_store_path(), -1) for _ in range(2))
        slow.set_timeout(timedelta(seconds=1))
        first.add("finished", 1)
    assert not any(folder.iterdir())
    assert slow.add("finished", 1) == 2  # as torch does when it frees a store


def test_a_killed_jobs_socket_is_passed_over_and_a_missing_rank_is_named(folder):
    folder.mkdir(0o700)
    stale = folder / "old" / "files" / meeting._socket_name()
    stale.parent.mkdir(parents=True)
    with socket.socket(socket.AF_UNIX) as dead, meeting._short_name(stale) as address:
        dead.bind(address)
    with contextlib.ExitStack() as cleanup, pytest.raises(InputError, match="did not all come"):
        Meeting(1, 2, 0.05, cleanup)


def test_two_jobs_that_start_with_one_port_are_refused():
    with contextlib.ExitStack() as cleanup:
        Meeting(0, 2, TIMEOUT, cleanup)
        with pytest.raises(InputError, match="Another job"):
            Meeting(0, 2, TIMEOUT, cleanup)


@pytest.mark.parametrize("flaw", ["open to others", "a link", "another user's"])
def test_a_folder_that_others_could_enter_is_refused(folder, flaw, monkeypatch, tmp_path):
    if flaw == "a link":
        folder.symlink_to(tmp_path)
    elif flaw == "open to others":
        folder.mkdir()
        folder.chmod(0o777)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with contextlib.ExitStack() as cleanup, pytest.raises(InputError, match="only you can open"):
        Meeting(0, 2, TIMEOUT, cleanup)


@pytest.mark.parametrize(
    "variables",
    [
        {"LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "node-1", "TORCHELASTIC_USE_AGENT_STORE": "True"},
        {"LOCAL_SIZE": "2", "MASTER_ADDR": "127.0.0.1"},
        {"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_LOCAL_SIZE": "2"},
        {"MASTER_ADDR": "localhost"},
        {"LOCAL_WORLD_SIZE": "8", meeting.JOB_VARIABLE: "a replica among others"},
    ],
)
def test_under_every_launcher_one_hosts_store_is_a_private_file(folder, variables):
    for name in ("LOCAL_WORLD_SIZE", "LOCAL_SIZE", "MASTER_ADDR"):
        os.environ.pop(name, None)
    os.environ.update(variables, RANK="0", WORLD_SIZE="2")
    with mock.patch.object(dist, "init_process_group", side_effect=InterruptedError) as start:
        with pytest.raises(InterruptedError):
            join("gloo", use_deepspeed=False)
        assert os.path.realpath(start.call_args.kwargs["store"].path).startswith(f"{folder}/")
    assert not any(folder.iterdir())
