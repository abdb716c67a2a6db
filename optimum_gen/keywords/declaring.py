"""An option is declared once, as a dataclass's field. Its checks, flag, request field and record field follow."""

import argparse
import dataclasses
import functools
import math
import numbers
import sys
import typing
from typing import Any

from optimum_gen.errors import InputError, require_integer

BOOLEANS = dict.fromkeys(("true", "yes", "t", "y", "1"), True) | dict.fromkeys(("false", "no", "f", "n", "0"), False)
ON_OR_OFF = {"action": argparse.BooleanOptionalAction, "default": None}  # as an option's `flag`


@dataclasses.dataclass(frozen=True)
class Vllm:
    """vLLM's flag for an option that means the same there. The commands take it as another spelling."""

    flag: str
    values: dict[str, str | None] = dataclasses.field(default_factory=dict)  # ours for vLLM's; None is our default
    short: str | None = None  # such as -tp
    is_opposite: bool = False  # the switch turns our option off
    stands_for: str | None = None  # the value of our option that vLLM's switch asks for


@dataclasses.dataclass(frozen=True)
class Option:
    default: Any
    help: str = ""  # without it there is no flag
    least: int | None = None
    above: int | None = None  # in place of `least`, for a float
    most: int | None = None
    choices: tuple[Any, ...] | None = None
    fallback: Any = None  # for a value of None, if the checkpoint's generation config has none either
    needs: tuple[str, ...] = ()  # it is named in a warning where one of these is lacking
    served: bool = False  # a field of OpenAI's routes too, under this name
    group: str | None = None  # its heading in --help
    alias: str | None = None  # another flag for it
    vllm: Vllm | None = None
    flag: dict[str, Any] = dataclasses.field(default_factory=dict)  # argparse's keywords, where the flag differs
    type: Any = None  # the field's annotation

    @functools.cached_property
    def types(self) -> tuple[Any, ...]:
        return typing.get_args(self.type) or (self.type,)


def option(default: Any, help: str = "", secret: bool = False, **rules: Any) -> Any:
    """A dataclass's field. `rules` are the fields of `Option`."""
    return dataclasses.field(default=default, repr=not secret, metadata={"option": Option(default, help, **rules)})


@functools.cache
def declared(cls: Any) -> dict[str, Option]:
    return {each.name: dataclasses.replace(each.metadata["option"], type=each.type) for each in dataclasses.fields(cls)}


def check_values(instance: Any) -> None:
    for name, rules in declared(instance.__class__).items():
        value = getattr(instance, name)
        if value is None and rules.default is None:
            continue
        if isinstance(value, int) and abs(value) > sys.float_info.max:  # Python may even refuse to print it
            raise InputError(f"{name} is out of range: it has over 300 digits.")
        if isinstance(value, str) and rules.type is bool:  # "false" would be true
            raise InputError(f"{name} must be True or False; got {value!r:.60}.")
        if rules.choices and value not in rules.choices:
            raise InputError(f"{name} must be one of {', '.join(map(str, rules.choices))}; got {value!r}.")
        if float in rules.types:
            _require_number(name, value, rules)
        elif rules.least is not None:
            require_integer(name, value, rules.least, rules.most)


def _require_number(name: str, value: Any, rules: Option) -> None:
    limits = {"of at least": rules.least, "above": rules.above, "at most": rules.most}
    least, above = (-math.inf if limit is None else limit for limit in (rules.least, rules.above))
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)
    if not is_number or value < least or value <= above or (rules.most is not None and value > rules.most):
        bounds = " and ".join(f"{words} {limit}" for words, limit in limits.items() if limit is not None)
        raise InputError(f"{name} must be a number {bounds}; got {value!r}.")
