"""Runs the harness for a command: on rank 0 alone, with its complaints as one message."""

import logging
import os
from collections.abc import Callable

import jinja2
import yaml  # type: ignore[import-untyped, unused-ignore]

from optimum_gen.errors import InputError, first_line
from optimum_gen.evaluation.lm import OptimumGenLM

# What the harness raises for a task, a dataset or a setting that it cannot use.
COMPLAINTS = (ValueError, KeyError, TypeError, AssertionError, OSError, jinja2.TemplateError, yaml.YAMLError)


def run_harness(lm: OptimumGenLM, evaluate: Callable[[], None]) -> None:
    """So datasets are fetched, caches written and generated code run once, however many ranks there are."""
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # some metrics fork
    if lm.worker.group.rank != 0:
        lm.worker.follow()
        return
    with lm.worker.leading():
        try:
            evaluate()
        except (InputError, BrokenPipeError):
            raise
        except COMPLAINTS as error:
            if lm.worker.is_busy or logging.getLogger("lm_eval").isEnabledFor(logging.DEBUG):
                raise
            raise InputError(
                f"lm-eval stopped with {type(error).__name__}: {first_line(error)}\n"
                "Set LMEVAL_LOG_LEVEL=DEBUG for its traceback."
            ) from error
