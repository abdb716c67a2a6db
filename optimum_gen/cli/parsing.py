"""argparse, made to fail like the rest of the product: with one message and exit status 2."""

import argparse
from collections.abc import Callable
from typing import Any, NoReturn

from optimum_gen.errors import InputError

TRUE, FALSE = ("true", "1", "t", "y", "yes"), ("false", "0", "f", "n", "no")


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See --help.")


def at_least(least: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not text.strip().lstrip("+-").isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"expected a whole number of at least {least}, got {text!r}")
        return int(text)

    return whole_number


def yes_or_no(text: str) -> bool:
    if text.lower() not in TRUE + FALSE:
        raise argparse.ArgumentTypeError(f"expected true or false, got {text!r}")
    return text.lower() in TRUE


SWITCH: dict[str, Any] = {"action": "store_true"}
# Some releases of optimum-habana gave these switches a value.
SWITCH_OR_VALUE: dict[str, Any] = {"nargs": "?", "const": True, "default": False, "type": yes_or_no, "metavar": "BOOL"}
