"""Keeps Python's garbage collector from walking torch and transformers again and again, in a process that is ours."""

import contextlib
import gc
from collections.abc import Iterator

NEW_OBJECTS = 20_000  # between two collections. At Python's default, collecting takes a quarter of the imports' time


@contextlib.contextmanager
def collecting_seldom() -> Iterator[None]:
    before = gc.get_threshold()
    gc.set_threshold(NEW_OBJECTS)
    try:
        yield
    finally:
        gc.set_threshold(*before)


def spare_what_is_loaded() -> None:
    """Or each full collection would stop all streams."""
    gc.collect()
    gc.freeze()
