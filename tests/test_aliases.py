"""Import paths of release 70386aa whose modules have moved."""

import importlib
import importlib.util

import pytest

from optimum_gen.aliases import MOVED


@pytest.mark.parametrize("path", MOVED)
def test_an_old_path_gives_the_moved_module(path):
    old, new = importlib.import_module(f"optimum_gen.{path}"), importlib.import_module(f"optimum_gen.{MOVED[path]}")
    parent, _, name = f"optimum_gen.{path}".rpartition(".")
    assert old is new is getattr(importlib.import_module(parent), name)
    assert new.__name__ == new.__spec__.name == f"optimum_gen.{MOVED[path]}"


def test_a_path_that_never_was_is_not_found():
    assert importlib.util.find_spec("optimum_gen.engine.nonesuch") is None
