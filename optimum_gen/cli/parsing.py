"""argparse, made to fail like the rest of the product: with one message and exit status 2."""

import argparse
import dataclasses
import math
import re
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Any, NoReturn

from optimum_gen.cli.help_screens import HELP_FLAGS, HelpScreens
from optimum_gen.cli.spellings import FLAG, TranslatingParser, also_spelled, with_underscores
from optimum_gen.errors import InputError
from optimum_gen.keywords import foreign
from optimum_gen.keywords.declaring import BOOLEANS, Option, declared

# As in vLLM, a small letter is a power of 1,000 and a capital one of 1,024.
MULTIPLES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}
WHOLE_NUMBER = re.compile(r"([+-]?\d+(?:_\d+)*(?:\.\d+(?=[kmg]))?)([kmgKMG]?)")


class Parser(TranslatingParser, HelpScreens):
    """In a flag's name, hyphens and underscores are the same."""

    def parse_known_args(self, *args: Any, **kwargs: Any) -> Any:
        parsed, unknown = super().parse_known_args(*args, **kwargs)
        flags = dict.fromkeys(argument.partition("=")[0] for argument in unknown if FLAG.match(argument))
        if any(self.advice(flag) or with_underscores(flag) in self.needless for flag in flags):
            raise InputError("\n".join(self.refusal(flag, flag) for flag in flags))
        return parsed, unknown

    def values_set_by(self, argv: Sequence[str] | None) -> dict[str, Any]:
        """Only the values that these arguments set, even if one of them equals its default."""
        unset: list[Any] = []  # a list, since a flag that takes several values extends a copy of it
        names = {action.dest for action in self._actions} | set(self._defaults)
        args = self.parse_args(argv, argparse.Namespace(**dict.fromkeys(names, unset)))
        given = {name: value for name, value in vars(args).items() if value is not unset}
        if given.get("model") is None:  # argparse always sets a positional argument
            given.pop("model", None)
        return given

    def refusal(self, flag: str, as_written: str) -> str:
        """Why an unknown flag cannot be used, and what to do about it."""
        if allowed := self.needless.get(with_underscores(flag)):
            return f"{as_written} can only be {' or '.join(allowed)} here. {self.advice(flag)}".rstrip()
        return f"There is no {as_written} here. {self.advice(flag)}".rstrip()

    def advice(self, flag: str) -> str:
        """What to use in place of another runner's flag. It is empty if nothing is known."""
        name = with_underscores(flag).lstrip("-").partition(".")[0]  # vLLM sets a key of a JSON flag after a dot
        return next(self._advice(name), "")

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
        match = WHOLE_NUMBER.fullmatch(text.strip())
        number = int(Fraction(Decimal(match[1])) * MULTIPLES[match[2]]) if match else None
        if number is None or number < least:
            raise argparse.ArgumentTypeError(f"expected a whole number of at least {least}, got {text!r}")
        if number > most:
            raise argparse.ArgumentTypeError(f"the limit is {most:,}")
        return number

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
            flags = filter(None, [f"--{name}", each.alias])
            action = group(parser, each.group or title)(*flags, help=text, **keywords)
            if each.vllm is not None:
                also_spelled(action, each.vllm)


def group(parser: argparse.ArgumentParser, title: str) -> Callable[..., argparse.Action]:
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
