"""Objects between hosts are read only if they carry the job's signature. A list stands in for the network."""

import contextlib
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from optimum_gen.errors import InputError
from optimum_gen.parallel import signed_objects
from optimum_gen.parallel.job_secret import job_secret
from optimum_gen.parallel.store import SECRET_VARIABLE


@pytest.fixture
def wire():
    return []


@pytest.fixture
def start_job(monkeypatch, wire):
    """Starts a rank for each secret, and returns the future of each one's `SignedObjects`."""

    def broadcast(tensor, src, group):
        if group == src:
            wire.append(tensor.clone())
        else:
            tensor.copy_(wire.pop(0))

    def start_job(*secrets):
        own, offered, barrier = threading.local(), {}, threading.Barrier(len(secrets), timeout=60)

        def all_gather(received, tensor, group):
            offered[group] = tensor
            barrier.wait()
            received[:] = [offered[rank] for rank in range(len(secrets))]
            barrier.wait()

        def join(rank):
            own.rank = rank
            return signed_objects.SignedObjects(contextlib.ExitStack())

        dist = mock.Mock(get_rank=lambda: own.rank, get_world_size=lambda: len(secrets), new_group=lambda **_: own.rank)
        dist.broadcast, dist.all_gather = broadcast, all_gather
        monkeypatch.setattr(signed_objects, "dist", dist)
        monkeypatch.setattr(signed_objects, "job_secret", lambda: secrets[own.rank])
        with ThreadPoolExecutor(len(secrets)) as threads:
            return [threads.submit(join, rank) for rank in range(len(secrets))]

    return start_job


def test_a_signed_object_arrives_once(start_job, wire):
    sender, receiver = (rank.result() for rank in start_job(b"ours", b"ours"))
    sender.share({"prompt": "Köln"})
    wire *= 2
    assert receiver.share(None) == {"prompt": "Köln"}
    with pytest.raises(RuntimeError, match="not signed"):
        receiver.share(None)


@pytest.mark.parametrize("secret", [b"theirs", b"ours"])
def test_an_object_of_another_job_is_never_unpickled(start_job, secret):
    start_job(secret, secret)[0].result().share("anything")
    receiver = start_job(b"ours", b"ours")[1].result()
    with mock.patch.object(pickle, "loads") as loads, pytest.raises(RuntimeError, match="not signed"):
        receiver.share(None)
    assert not loads.called


def test_with_different_secrets_every_rank_refuses_to_start(start_job):
    for rank in start_job(b"ours", b"ours", b"theirs"):
        with pytest.raises(InputError, match=SECRET_VARIABLE):
            rank.result()


@pytest.fixture
def secret_file(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv(SECRET_VARIABLE, "")
    return tmp_path / ".config/optimum_gen/job_secret"


def test_without_the_variable_ranks_that_share_a_home_share_a_private_secret(secret_file, monkeypatch):
    with ThreadPoolExecutor(8) as threads:
        [secret] = set(threads.map(lambda _: job_secret(), range(8)))
    assert len(secret) == 64 and secret_file.stat().st_mode & 0o777 == 0o600
    assert list(secret_file.parent.iterdir()) == [secret_file]
    monkeypatch.setenv(SECRET_VARIABLE, "given")
    assert job_secret() == b"given"


@pytest.mark.parametrize("spoil", [lambda path: path.chmod(0o644), lambda path: path.write_text("\n")])
def test_a_secret_that_others_could_know_is_refused(secret_file, spoil):
    job_secret()
    spoil(secret_file)
    with pytest.raises(InputError, match=SECRET_VARIABLE):
        job_secret()


def test_a_home_that_cannot_hold_a_secret_is_refused(secret_file):
    secret_file.parents[1].write_text("not a folder")
    with pytest.raises(InputError, match=SECRET_VARIABLE):
        job_secret()
