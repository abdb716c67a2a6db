"""Long work is seen to go on: as a bar on a terminal, and as a rare line in a log."""

import contextlib
import io
import logging
import threading

import pytest

from optimum_gen import progress
from optimum_gen.progress import Progress, tracked


class Screen(io.StringIO):
    """A stderr that lets a test wait for a text."""

    def __init__(self, is_terminal, awaited):
        super().__init__()
        self.isatty, self._awaited, self.has_come = lambda: is_terminal, awaited, threading.Event()

    def write(self, text):
        count = super().write(text)
        if self._awaited in text:
            self.has_come.set()
        return count


@pytest.fixture(autouse=True)
def hasty(monkeypatch):
    monkeypatch.setattr(progress, "LOG_SECONDS", 0.01)
    monkeypatch.setattr(progress, "REDRAW_SECONDS", 0.01)
    monkeypatch.setattr(progress.logger, "isEnabledFor", lambda level: level > logging.INFO)


@pytest.mark.parametrize(("is_terminal", "awaited"), [(True, "1/3 shapes"), (False, "Warming up: 1 of 3 shapes, ")])
def test_progress_shows_in_the_middle_of_a_long_step(is_terminal, awaited):
    threads = threading.active_count()
    with contextlib.redirect_stderr(Screen(is_terminal, awaited)) as screen:
        for number in tracked(range(3), "Warming up", "shapes", shown=True):
            assert number != 1 or screen.has_come.wait(60)
    assert ("\r" in screen.getvalue()) == is_terminal
    assert not is_terminal or not screen.getvalue().split("\r")[-2].strip()  # the bar is wiped
    assert threading.active_count() <= threads + is_terminal  # tqdm keeps one of its own


def test_short_work_leaves_a_log_alone_and_a_library_user_sees_nothing(monkeypatch):
    monkeypatch.setattr(progress, "LOG_SECONDS", 600)
    for is_terminal, shown in ((False, True), (True, None)):
        with contextlib.redirect_stderr(Screen(is_terminal, "")) as screen, Progress("Loading", shown=shown):
            pass
        assert screen.getvalue() == ""
