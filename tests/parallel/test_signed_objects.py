"""Objects between hosts are read only if they carry the job's signature. A list stands in for the network."""

import contextlib
import pickle
from unittest import mock

import pytest

from optimum_gen.parallel import signed_objects
from optimum_gen.parallel.store import SECRET_VARIABLE


@pytest.fixture
def wire():
    return []


@pytest.fixture
def rank_with(monkeypatch, wire):
    def broadcast(tensor, src, group):
        if group == src:
            wire.append(tensor.clone())
        else:
            tensor.copy_(wire.pop(0))

    def rank_with(secret, rank):
        monkeypatch.setenv(SECRET_VARIABLE, secret)
        dist = mock.Mock(get_rank=lambda: rank, new_group=lambda **_: rank, broadcast=broadcast)
        monkeypatch.setattr(signed_objects, "dist", dist)
        return signed_objects.SignedObjects(contextlib.ExitStack())

    return rank_with


def test_a_signed_object_arrives_once(rank_with, wire):
    sender, receiver = rank_with("ours", 0), rank_with("ours", 1)
    sender.share({"prompt": "Köln"})
    wire *= 2
    assert receiver.share(None) == {"prompt": "Köln"}
    with pytest.raises(RuntimeError, match="not signed"):
        receiver.share(None)


def test_an_object_under_another_secret_is_never_unpickled(rank_with):
    rank_with("theirs", 0).share("anything")
    with mock.patch.object(pickle, "loads") as loads, pytest.raises(RuntimeError, match=SECRET_VARIABLE):
        rank_with("ours", 1).share(None)
    assert not loads.called
