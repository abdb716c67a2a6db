"""Keeps Python's garbage collector from walking torch and transformers again and again."""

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


@contextlib.contextmanager
def importing(owns_process: bool) -> Iterator[None]:
    """For a block whose objects last as long as the process. They join the oldest generation without being walked.

    In a process that is ours they are never walked, which also spares it most of a second when it exits.
    """
    was_enabled, has_frozen = gc.isenabled(), gc.get_freeze_count() > 0
    gc.disable()
    try:
        yield
    finally:
        if owns_process:
            gc.freeze()
        elif not has_frozen:  # what the program has frozen must stay so
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()


def spare_what_is_loaded() -> None:
    """Or each full collection would stop all streams."""
    gc.collect()
    gc.freeze()
