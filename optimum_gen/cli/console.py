"""Who prints, and where: results to stdout and the log to stderr, from rank 0 alone."""

import argparse
import collections
import contextlib
import io
import logging
import os
import sys
from collections.abc import Iterator

from optimum_gen.parallel.placement import read_placement

SECRETS = ("token", "api_key")


@contextlib.contextmanager
def console(args: argparse.Namespace) -> Iterator[None]:
    speaks = read_placement().rank == 0 or getattr(args, "verbose_workers", False)
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(logging.Formatter("%(asctime)s - %(levelname)s - %(name)s - %(message)s", "%m/%d/%Y %H:%M:%S"))
    handler.addFilter(_WarnOnce())
    logger = logging.getLogger("optimum_gen")
    with contextlib.ExitStack() as stack:
        stack.callback(logger.setLevel, logger.level)
        stack.callback(logger.removeHandler, handler)
        stack.callback(setattr, logger, "propagate", logger.propagate)
        logger.setLevel(logging.INFO if speaks else logging.ERROR)
        logger.addHandler(handler)
        logger.propagate = False  # libraries may give the root logger a handler of their own
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # a model may write what the terminal cannot show
        if not speaks:
            stack.enter_context(contextlib.redirect_stdout(stack.enter_context(open(os.devnull, "w", errors="ignore"))))
        yield


class _WarnOnce(logging.Filter):
    """Each timed call tokenizes again, and would repeat its notices."""

    def __init__(self) -> None:
        super().__init__()
        self._recent: collections.deque[str] = collections.deque(maxlen=4096)

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno != logging.WARNING:
            return True
        if record.getMessage() in self._recent:
            return False
        self._recent.append(record.getMessage())
        return True


def shows_progress() -> bool:
    return read_placement().rank == 0


def public_arguments(args: argparse.Namespace) -> dict[str, object]:
    """The parsed flags, fit to be logged or stored."""
    return {name: "***" if name in SECRETS and value else value for name, value in vars(args).items()}
