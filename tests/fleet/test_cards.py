"""A replica gets the Gaudi cards that Ray has set aside for it, by the stand-in's rules for acquiring one."""

import importlib
import os

import pytest
from standin.child import STAND_IN

from optimum_gen.replicas import cards


@pytest.fixture
def acquire(monkeypatch, tmp_path):
    """Acquires a card as a new process would, in a container that holds the modules 4 to 7."""
    path = f"{STAND_IN / 'bin'}{os.pathsep}{os.environ['PATH']}"
    variables = {"GAUDI_STANDIN_MODULES": "4,5,6,7", "GAUDI_STANDIN_LOCKS": str(tmp_path), "PATH": path}
    for name in (cards.VISIBLE_MODULES, cards.OWN_MODULE):
        monkeypatch.setenv(name, "")  # so that it is restored
        monkeypatch.delenv(name)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with monkeypatch.context() as importing:  # the whole stand-in must not stay on this process's path
        importing.syspath_prepend(STAND_IN)
        acquiring = importlib.import_module("gaudi_standin.acquiring")
    return acquiring.own_module.__wrapped__


def test_a_lone_rank_takes_its_own_card_and_not_the_first_free_one(acquire):
    os.environ[cards.VISIBLE_MODULES] = "6"
    assert acquire() == 4
    cards.claim()
    assert acquire() == 6
    with pytest.raises(RuntimeError, match="acquire failed"):
        acquire()


def test_rays_own_numbers_become_module_ids(acquire):
    os.environ.update({cards.VISIBLE_MODULES: "3,2", cards.OWN_MODULE: "2"})
    with pytest.raises(RuntimeError, match="acquire failed"):
        acquire()
    cards.translate_indices()
    cards.claim()
    assert (os.environ[cards.VISIBLE_MODULES], os.environ.get(cards.OWN_MODULE)) == ("6,7", None)


@pytest.mark.parametrize(
    ("modules", "is_supported"),
    [("5", True), ("7,6", True), ("4,5,6,7", True), ("5,6", False), ("4,7", False), ("3,4,5", False)],
)
def test_a_group_that_intel_does_not_advise_is_named(acquire, caplog, modules, is_supported):
    os.environ[cards.VISIBLE_MODULES] = modules
    cards.claim()
    assert ("Intel supports groups" not in caplog.text) == is_supported
