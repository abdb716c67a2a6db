"""Shows that long work goes on: a bar on a terminal, and elsewhere one line now and then."""

import contextlib
import logging
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sized
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from tqdm import tqdm

logger = logging.getLogger(__name__)

T = TypeVar("T")

REDRAW_SECONDS = 0.2
LOG_SECONDS = 30.0
COUNTED_BAR = "{desc}: {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} {unit} [{elapsed}<{remaining}]"
UNCOUNTED_BAR = "{desc}... [{elapsed}]"


class Progress:
    """A block of work. `unit` is a plural. Without a `total`, only the time is shown.

    A thread of its own does the showing, so the time runs on through a long step, and `done` costs nothing to set.
    Where `shown` is None, the work is shown only if this package logs at INFO, as it does in a command's first rank.
    """

    def __init__(
        self, doing: str, total: int | None = None, unit: str = "", done: int = 0, shown: bool | None = None
    ) -> None:
        self.done = done
        self._doing, self._total, self._unit = doing, total, unit
        self._is_shown = (logger.isEnabledFor(logging.INFO) if shown is None else shown) and total != 0
        self._ended = threading.Event()
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> "Progress":
        if not self._is_shown or sys.stderr is None:
            return self
        if sys.stderr.isatty():
            thread = threading.Thread(target=self._redraw, args=[self._cleanup.enter_context(self._bar())], daemon=True)
        else:
            thread = threading.Thread(target=self._log, args=[time.monotonic()], daemon=True)
        thread.start()
        self._cleanup.callback(thread.join)
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._cleanup.close()

    def advance(self, count: int = 1) -> None:
        self.done += count

    def _bar(self) -> "tqdm[Any]":
        from tqdm import tqdm

        return tqdm(
            desc=self._doing,
            total=self._total,
            initial=self.done,
            unit=self._unit,
            bar_format=UNCOUNTED_BAR if self._total is None else COUNTED_BAR,
            leave=False,
            dynamic_ncols=True,
            miniters=0,  # so that it redraws although nothing was counted
            smoothing=0,
        )

    def _redraw(self, bar: "tqdm[Any]") -> None:
        while not self._ended.wait(REDRAW_SECONDS):
            bar.update(self.done - bar.n)

    def _log(self, started: float) -> None:
        while not self._ended.wait(LOG_SECONDS):
            count = "" if self._total is None else f"{self.done:,} of {self._total:,} {self._unit}, "
            line = f"{self._doing}: {count}{time.monotonic() - started:.0f} s so far."
            if logger.isEnabledFor(logging.INFO):
                logger.info("%s", line)
            else:
                print(line, file=sys.stderr, flush=True)


def tracked(
    items: Iterable[T], doing: str, unit: str, total: int | None = None, shown: bool | None = None
) -> Iterator[T]:
    """The items, each of which counts as done when the next is asked for."""
    if total is None and isinstance(items, Sized):
        total = len(items)
    with Progress(doing, total, unit, shown=shown) as progress:
        for item in items:
            yield item
            progress.advance()


def bars_cleared() -> contextlib.AbstractContextManager[object]:
    """A block in which lines can be printed to the terminal. The bars are drawn again below them."""
    if "tqdm" not in sys.modules or sys.stderr is None or not sys.stderr.isatty():
        return contextlib.nullcontext()
    from tqdm import tqdm

    return tqdm.external_write_mode(sys.stderr)
