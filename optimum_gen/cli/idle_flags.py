"""Finds the flags that were given to a run in which they cannot act."""

import argparse
import logging
from collections.abc import Callable

from optimum_gen.keywords.declaring import declared

logger = logging.getLogger(__name__)


def added(parser: argparse.ArgumentParser, *adders: Callable[[argparse.ArgumentParser], None]) -> list[argparse.Action]:
    known = len(parser._actions)
    for add_flags in adders:
        add_flags(parser)
    return parser._actions[known:]


def given(args: argparse.Namespace, *adders: Callable[[argparse.ArgumentParser], None]) -> list[str]:
    """Those of the flags that `adders` declare whose values are not their defaults."""
    actions = added(argparse.ArgumentParser(), *adders)
    defaults = {each.dest: each.default for each in actions} | getattr(args, "script_defaults", {})
    return [each.option_strings[0] for each in actions if getattr(args, each.dest, each.default) != defaults[each.dest]]


def warn(cls: type, values: object, is_met: dict[str, bool]) -> None:
    """Name the options of `cls` that are set in `values`, by the first of their needs that is not met."""
    idle: dict[str, list[str]] = {}
    for name, each in declared(cls).items():
        lacking = [need for need in each.needs if not is_met[need]]
        if lacking and getattr(values, name, each.default) != each.default:
            idle.setdefault(lacking[0], []).append(f"--{name}")
    for need, flags in idle.items():
        logger.warning("No effect here, for lack of %s: %s", need, " ".join(flags))
