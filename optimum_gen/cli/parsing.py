"""argparse, made to fail like the rest of the product: with one message and exit status 2."""

import argparse
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from optimum_gen.cli.help_screens import HELP_FLAGS, HelpScreens
from optimum_gen.errors import InputError
from optimum_gen.keywords import foreign
from optimum_gen.keywords.declaring import BOOLEANS, Option, declared


def with_underscores(flag: str) -> str:
    return flag[:2] + flag[2:].replace("-", "_")


class Parser(HelpScreens):
    """In a flag's name, hyphens and underscores are the same."""

    def parse_known_args(self, *args: Any, **kwargs: Any) -> Any:
        parsed, unknown = super().parse_known_args(*args, **kwargs)
        for flag in (argument.partition("=")[0] for argument in unknown if argument.startswith("-")):
            for advice in self._advice(with_underscores(flag).lstrip("-")):
                raise InputError(f"There is no {flag} here. {advice}")
        return parsed, unknown

    def _advice(self, name: str) -> Iterator[str]:
        known = [flag.lstrip("-") for flag in self._option_string_actions]
        yield from foreign.advice_for(name, known)
        if name in foreign.CARD_COUNTS:
            yield "Use `optimum-gen spawn --world_size N` in front of the command."
        if "model_args" in known and any(name in names for names in foreign.ADVICE.values()):
            yield "Model settings go in --model_args, as in dtype=bfloat16,max_length=4096; sampling in --gen_kwargs."

    def _parse_optional(self, arg_string: str) -> Any:
        """argparse asks here whether an argument is a flag. It takes values from the arguments as they were given."""
        flag, equals, value = arg_string.partition("=")
        if flag.startswith("--") and flag not in (known := self._option_string_actions):
            alike = [name for name in known if with_underscores(name).startswith(with_underscores(flag))]
            if exact := [name for name in alike if len(name) == len(flag)]:
                arg_string = exact[0] + equals + value
            elif set(alike) == set(HELP_FLAGS) and "--help".startswith(flag):
                arg_string = "--help"
            elif alike:
                arg_string = min(alike, key=len)[: len(flag)] + equals + value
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
    if text.lower() not in BOOLEANS:
        raise argparse.ArgumentTypeError(f"expected true or false, got {text!r}")
    return BOOLEANS[text.lower()]


SWITCH: dict[str, Any] = {"action": "store_true"}
# Some releases of optimum-habana gave these switches a value.
SWITCH_OR_VALUE: dict[str, Any] = {"nargs": "?", "const": True, "default": False, "type": yes_or_no, "metavar": "BOOL"}


def add_declared(parser: argparse.ArgumentParser, cls: type, title: str) -> None:
    """A flag for each of the options of `cls` that has help."""
    for name, each in declared(cls).items():
        if each.help:
            keywords = _flag_keywords(each) | each.flag
            default = f"the checkpoint's, else {each.fallback}" if each.fallback is not None else "%(default)s"
            is_stated = each.fallback is not None or (keywords["default"] is not None and each.type is not bool)
            text = f"{each.help} (default: {default})" if is_stated and "default:" not in each.help else each.help
            group(parser, each.group or title)(f"--{name}", *filter(None, [each.alias]), help=text, **keywords)


def group(parser: argparse.ArgumentParser, title: str) -> Callable[..., object]:
    """What adds a flag under this heading of --help."""
    found = [each for each in parser._action_groups if each.title == title]
    return (found[0] if found else parser.add_argument_group(title)).add_argument


def _flag_keywords(option: Option) -> dict[str, Any]:
    common = {"default": None if option.default in (dataclasses.MISSING, ()) else option.default}
    if bool in option.types and "nargs" not in option.flag:
        return SWITCH | common
    common["choices"] = choices = option.choices
    if bool in option.types:
        read = {"type": lambda text: text.lower() if text.lower() in (choices or ()) else yes_or_no(text)}
        return SWITCH_OR_VALUE | common | read | ({"metavar": None} if choices else {})
    if int in option.types:
        return common | {"type": at_least(option.least or 0, option.most or math.inf), "metavar": "N"}
    if float in option.types:
        return common | {"type": float, "metavar": "X"}
    is_text = option.type in (str, str | None)
    return common if is_text else common | {"nargs": "+", "action": "extend", "metavar": "TEXT"}
