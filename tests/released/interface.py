"""Describes functions, classes and commands as JSON, in a form in which only a break changes what was there."""

import argparse
import contextlib
import dataclasses
import enum
import inspect
import runpy
import sys
from inspect import Parameter
from unittest import mock

from optimum_gen.cli.main import main

COMMANDS = ("generate", "spawn", "eval", "serve", "calibrate", "plan", "check")
SCRIPTS = ("run_generation.py", "gaudi_spawn.py", "run_lm_eval.py", "run_server.py")
STARS = {Parameter.VAR_POSITIONAL: "*", Parameter.VAR_KEYWORD: "**"}


def describe(thing, released=None):
    """With the `released` description, it also says whether a call now needs more than it did."""
    released = released or {}
    if inspect.isfunction(thing) or inspect.ismethod(thing):
        return _signature(thing, released)
    if not inspect.isclass(thing) or not thing.__module__.startswith("optimum_gen"):
        return {}
    if issubclass(thing, enum.Enum):
        return {"fields": list(thing.__members__)}
    if issubclass(thing, Exception):
        return {"bases": {base.__name__: {} for base in thing.__mro__ if base.__module__ == "builtins"}}
    fields = [field.name for field in dataclasses.fields(thing)] if dataclasses.is_dataclass(thing) else []
    fields = fields or list(getattr(thing, "_fields", ()))
    ours = [base for base in thing.__mro__ if base.__module__.startswith("optimum_gen")]
    names = sorted({name for base in ours for name in vars(base) if not name.startswith("_")} - set(fields))
    members = {name: describe(getattr(thing, name), released.get("members", {}).get(name)) for name in names}
    return {"fields": fields, **_signature(thing, released), "members": members}


def _signature(function, released):
    parameters = inspect.signature(function).parameters.values()
    named = [each for each in parameters if each.kind not in STARS]
    needed = [each.name for each in named if each.default is Parameter.empty]
    known = released.get("keywords", needed)
    return {
        "positional": [each.name for each in named if each.kind is not Parameter.KEYWORD_ONLY],
        "keywords": {each.name: {} if each.name in needed else {"default": _value(each.default)} for each in named}
        | {STARS[each.kind]: {} for each in parameters if each.kind in STARS},
        "newly needed": " ".join(name for name in needed if name not in known),
    }


def _value(value):
    is_plain = isinstance(value, str | int | float | tuple | list | dict | None)
    return repr(value) if is_plain else type(value).__name__


def command_flags(command, scripts):
    return _flags(command_parser(command, scripts))


def command_parser(command, scripts):
    """The parser of a command, or of a script in the folder `scripts`."""
    parsers = []

    def note(parser, *_):
        parsers.append(parser)
        raise SystemExit

    with (
        mock.patch.object(argparse.ArgumentParser, "print_help", note),
        mock.patch.object(sys, "argv", [command, "--help"]),
        mock.patch.object(sys, "path", [str(scripts), *sys.path]),
        contextlib.suppress(SystemExit),
    ):
        if command in SCRIPTS:
            runpy.run_path(str(scripts / command), run_name="__main__")
        else:
            main([command, "--help"])
    return parsers[0]


def _flags(parser):
    actions = parser._actions
    return {
        "positional": [action.nargs for action in actions if not action.option_strings],
        "flags": {flag: _flag(action) for action in actions for flag in action.option_strings},
    }


def _flag(action):
    if action.default is argparse.SUPPRESS:  # a refused flag, which may come to work
        return {}
    choices = {"choices": {str(choice): {} for choice in action.choices}} if action.choices else {}
    return {"takes": action.nargs, "default": _value(action.default), "required": action.required, **choices}
