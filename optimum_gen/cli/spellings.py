"""Reads vLLM's spellings of our flags. Each is declared with its option, as a `Vllm`."""

import argparse
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from optimum_gen.keywords.declaring import Vllm

FLAG = re.compile(r"-[^\d.]")  # unlike a negative number
NEGATION = re.compile(r"^--no[-_]")


def with_underscores(flag: str) -> str:
    return flag[:2] + flag[2:].replace("-", "_")


def negated(flag: str) -> str:
    """`--no-name` for `--name`, and the other way round."""
    return NEGATION.sub("--", flag) if NEGATION.match(flag) else f"--no-{flag.removeprefix('--')}"


def also_spelled(action: argparse.Action, spelling: Vllm) -> None:
    """Let a flag be given as vLLM spells it, and say so in its help."""
    vars(action)["vllm"] = spelling
    if with_underscores(spelling.flag) not in action.option_strings:
        action.help = f"{action.help}; in vLLM, {spelling.flag}"


class TranslatingParser(argparse.ArgumentParser):
    """Rewrites vLLM's flags as ours before it parses. They must be given whole, so no abbreviation becomes ambiguous.

    As in vLLM, `--no-NAME` turns any switch off again.
    """

    # vLLM's flags that ask for what is always so, each with the values that do. None allows any, and () is a switch.
    needless: Mapping[str, tuple[str, ...] | None] = {}
    ignored: tuple[str, ...] = ()  # those of them that were given

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        return super().parse_known_args(list(self._translated(sys.argv[1:] if args is None else args)), namespace)

    def long_flags(self) -> list[str]:
        """Every flag in both spellings, with underscores."""
        ours = [flag for action in self._actions for flag in action.option_strings if flag.startswith("--")]
        vllms = [vars(action)["vllm"].flag for action in self._actions if "vllm" in vars(action)]
        return [with_underscores(flag) for flag in (*ours, *vllms)]

    def takes_value(self, flag: str) -> bool | None:
        """False for a switch, and None for a flag that is unknown or abbreviated."""
        for name in (flag, NEGATION.sub("--", flag)):
            action, spelling = self._find(name)
            if action is not None:
                takes_value = action.nargs != 0 and not (spelling and spelling.stands_for)
            elif (key := with_underscores(name)) in self.needless:
                takes_value = self.needless[key] != ()
            else:
                continue
            if name == flag or not takes_value:  # only a switch has a negation
                return takes_value
        return None

    def _find(self, flag: str) -> tuple[argparse.Action | None, Vllm | None]:
        """The action of a flag, and its declaration if the flag is vLLM's. Where two share a name, ours wins."""
        flag = with_underscores(flag)
        own = (action for action in self._actions if flag in map(with_underscores, action.option_strings))
        for action in [*own] or self._actions:
            spelling = getattr(action, "vllm", None)
            if spelling is not None and flag in (with_underscores(spelling.flag), spelling.short):
                return action, spelling
            if flag in map(with_underscores, action.option_strings):
                return action, None
        return None, None

    def _translated(self, arguments: Sequence[str]) -> Iterator[str]:
        index = 0
        while index < len(arguments) and arguments[index] != "--":
            argument = arguments[index]
            index += 1
            flag, equals, attached = argument.partition("=")
            takes_value = self.takes_value(flag) if flag.startswith("-") else None
            if takes_value is None or (equals and not takes_value):
                yield argument
            elif not takes_value:
                yield from self._switch(flag)
            elif equals:
                yield from self._with_value(flag, attached, [argument])
            elif index < len(arguments) and not FLAG.match(arguments[index]):
                yield from self._with_value(flag, arguments[index], [flag, arguments[index]])
                index += 1
            else:  # argparse knows whether the value may be left out
                action, spelling = self._find(flag)
                yield action.option_strings[0] if action and spelling else flag
        yield from arguments[index:]

    def _with_value(self, flag: str, value: str, as_given: list[str]) -> list[str]:
        action, spelling = self._find(flag)
        if action is None:
            allowed = self.needless[with_underscores(flag)]
            if allowed is not None and value not in allowed:
                return as_given  # it is refused together with the other unknown flags
            self.ignored += (flag,)
            return []
        if spelling is None:
            return as_given
        ours = spelling.values.get(value, value)
        if ours is None:
            return [self._flag_for_default(action)]
        return [action.option_strings[0], ours] if len(as_given) > 1 else [f"{action.option_strings[0]}={ours}"]

    def _switch(self, flag: str) -> list[str]:
        action, spelling = self._find(flag)
        is_negated = action is None
        if is_negated:
            action, spelling = self._find(negated(flag))
        if action is None:
            self.ignored += (flag,)
            return []
        own = action.option_strings[0]
        if isinstance(action, argparse.BooleanOptionalAction) and spelling is not None:
            return [negated(own) if is_negated != spelling.is_opposite else own]
        if is_negated:
            return [self._flag_for_default(action)]
        if spelling is None:
            return [flag]
        return [f"{own}={spelling.stands_for}" if spelling.stands_for else own]

    def _flag_for_default(self, action: argparse.Action) -> str:
        """A flag that undoes `action`, as when a config file has set it. It appears in no help."""
        flag = f"--default-{action.dest}"
        self._option_string_actions[flag] = argparse._StoreConstAction([flag], action.dest, const=action.default)
        return flag
