"""Who prints, and where: results to stdout and the log to stderr, from rank 0 alone."""

import argparse
import contextlib
import functools
import io
import itertools
import logging
import os
import sys
from collections.abc import Iterable, Iterator

from optimum_gen.parallel.placement import read_placement
from optimum_gen.progress import bars_cleared

SERVER_KEYS = ("api_key", "api_keys", "metrics_key")
SECRETS = ("token", *SERVER_KEYS)
# The libraries read these as they are imported. A variable that the user has set stays as it is.
QUIET = dict.fromkeys(("TRANSFORMERS_VERBOSITY", "HF_HUB_VERBOSITY", "DATASETS_VERBOSITY"), "error")
NO_BARS = dict.fromkeys(("HF_HUB_DISABLE_PROGRESS_BARS", "HF_DATASETS_DISABLE_PROGRESS_BARS"), "1")
PASSING_BARS = {"TQDM_LEAVE": ""}  # a finished bar that stayed below one of ours would be half overwritten
VERBOSE = {"LOGLEVEL": "INFO"}  # Neural Compressor's, which is otherwise held at ERROR


class _HandlerAboveBars(logging.StreamHandler):  # type: ignore[type-arg]  # not generic before Python 3.11
    def emit(self, record: logging.LogRecord) -> None:
        with bars_cleared():
            super().emit(record)


@contextlib.contextmanager
def console(
    args: argparse.Namespace, formatter: type[logging.Formatter] = logging.Formatter, libraries: Iterable[str] = ()
) -> Iterator[None]:
    """The loggers that `libraries` names are written in the same form as ours."""
    speaks = read_placement().rank == 0 or getattr(args, "verbose_workers", False)
    bars = PASSING_BARS if speaks and sys.stderr.isatty() else NO_BARS  # a download shows its bar
    variables = bars | (VERBOSE if speaks and getattr(args, "verbose", False) else QUIET)
    # Each timed call tokenizes again, and would repeat its warnings.
    repeats = functools.lru_cache(4096)(lambda message: itertools.count())
    handler = _HandlerAboveBars(sys.stderr)
    handler.setFormatter(formatter("%(asctime)s - %(levelname)s - %(name)s - %(message)s", "%m/%d/%Y %H:%M:%S"))
    handler.addFilter(lambda record: record.levelno != logging.WARNING or next(repeats(record.getMessage())) == 0)
    logger = logging.getLogger("optimum_gen")
    with contextlib.ExitStack() as stack:
        stack.callback(logger.setLevel, logger.level)
        for name in variables.keys() - os.environ.keys():
            os.environ[name] = variables[name]
            stack.callback(os.environ.pop, name, None)
        logger.setLevel(logging.INFO if speaks else logging.ERROR)
        for each in (logger, *map(logging.getLogger, libraries)):
            stack.callback(each.removeHandler, handler)
            stack.callback(setattr, each, "propagate", each.propagate)
            each.addHandler(handler)
            each.propagate = False  # libraries may give the root logger a handler of their own
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # a model may write what the terminal cannot show
        if not speaks:
            stack.enter_context(contextlib.redirect_stdout(stack.enter_context(open(os.devnull, "w", errors="ignore"))))
        yield


def shows_progress() -> bool:
    return read_placement().rank == 0


def public_arguments(args: argparse.Namespace) -> dict[str, object]:
    """The parsed flags, fit to be logged or stored."""
    return {name: "***" if name in SECRETS and value else value for name, value in vars(args).items()}
