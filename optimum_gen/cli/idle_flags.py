"""Finds the flags that were given to a run in which they cannot act."""

import argparse
from collections.abc import Callable


def given(args: argparse.Namespace, *adders: Callable[[argparse.ArgumentParser], None]) -> list[str]:
    """Those of the flags that `adders` declare whose values are not their defaults."""
    parser = argparse.ArgumentParser(add_help=False)
    for add_flags in adders:
        add_flags(parser)
    actions = parser._actions
    return [each.option_strings[0] for each in actions if getattr(args, each.dest, each.default) != each.default]
