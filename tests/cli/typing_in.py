"""Runs a command in this process, with a standard input of the test's."""

import contextlib
import io
import sys
import tempfile
from unittest import mock

from optimum_gen.cli.main import main


def run(*arguments):
    """The exit status, stdout and stderr."""
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        status = main(list(arguments))
    return status, out.getvalue(), err.getvalue()


def piped(data, *arguments):
    with tempfile.TemporaryFile("w+") as file, mock.patch.object(sys, "stdin", file):
        file.buffer.write(data)
        file.seek(0)
        return run(*arguments)


def chat(lines, *arguments):
    """What a chat prints to stdout and stderr, when these lines are typed and then Ctrl-D."""
    with (
        mock.patch("optimum_gen.cli.standard_input.is_terminal", return_value=True),
        mock.patch("builtins.input", side_effect=[*lines, EOFError]),
    ):
        status, out, err = run("chat", *arguments)
    assert status == 0, err
    return out, err
