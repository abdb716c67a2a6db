"""Describes the flags of commands as JSON, in a form in which only a break changes what was there."""

import argparse
import contextlib
import runpy
import sys
from unittest import mock

from optimum_gen.cli.main import main

COMMANDS = ("generate", "spawn", "eval", "serve", "calibrate", "plan", "check")
SCRIPTS = ("run_generation.py", "gaudi_spawn.py", "run_lm_eval.py", "run_server.py")


def _value(value):
    is_plain = isinstance(value, str | int | float | tuple | list | dict | None)
    return repr(value) if is_plain else type(value).__name__


def command_flags(command, scripts):
    return _flags(_command_parser(command, scripts))


def _command_parser(command, scripts):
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
