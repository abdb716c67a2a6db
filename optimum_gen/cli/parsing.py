"""argparse, made to fail like the rest of the product: with one message and exit status 2."""

import argparse
import math
from collections.abc import Callable
from typing import Any, NoReturn

from optimum_gen.cli.foreign_flags import advice
from optimum_gen.errors import InputError

TRUE, FALSE = ("true", "1", "t", "y", "yes"), ("false", "0", "f", "n", "no")


def with_underscores(flag: str) -> str:
    return flag[:2] + flag[2:].replace("-", "_")


class Parser(argparse.ArgumentParser):
    """In a flag's name, hyphens and underscores are the same."""

    def parse_known_args(self, *args: Any, **kwargs: Any) -> Any:
        parsed, unknown = super().parse_known_args(*args, **kwargs)
        for flag in (argument.partition("=")[0] for argument in unknown):
            if remedy := advice(with_underscores(flag), self._option_string_actions):
                raise InputError(f"There is no {flag} here. {remedy}")
        return parsed, unknown

    def _parse_optional(self, arg_string: str) -> Any:
        """argparse asks here whether an argument is a flag. It takes values from the arguments as they were given."""
        flag, equals, value = arg_string.partition("=")
        known = self._option_string_actions
        if flag.startswith("--") and not any(name.startswith(flag) for name in known):
            alike = sorted(
                (name for name in known if with_underscores(name).startswith(with_underscores(flag))), key=len
            )
            arg_string = alike[0][: len(flag)] + equals + value if alike else arg_string
        return super()._parse_optional(arg_string)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See --help.")


def at_least(least: int, most: float = math.inf) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not text.strip().lstrip("+-").isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"expected a whole number of at least {least}, got {text!r}")
        if int(text) > most:
            raise argparse.ArgumentTypeError(f"the limit is {most:,}")
        return int(text)

    return whole_number


def yes_or_no(text: str) -> bool:
    if text.lower() not in TRUE + FALSE:
        raise argparse.ArgumentTypeError(f"expected true or false, got {text!r}")
    return text.lower() in TRUE


SWITCH: dict[str, Any] = {"action": "store_true"}
# Some releases of optimum-habana gave these switches a value.
SWITCH_OR_VALUE: dict[str, Any] = {"nargs": "?", "const": True, "default": False, "type": yes_or_no, "metavar": "BOOL"}
