"""Reads a prompt from standard input."""

import contextlib
import os
import select
import stat
import sys

from optimum_gen.cli.terminal import note
from optimum_gen.errors import InputError
from optimum_gen.files.text import decode_text

MOST_BYTES = 8 << 20  # more than a million tokens
PATIENCE_SECONDS = 3.0


def is_terminal() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()


def is_piped() -> bool:
    """Whether standard input is a pipe or a file. A terminal, /dev/null and a closed descriptor are not."""
    if sys.stdin is None:
        return False
    try:
        mode = os.fstat(sys.stdin.fileno()).st_mode
    except (OSError, ValueError):
        return False
    return stat.S_ISFIFO(mode) or stat.S_ISREG(mode) or stat.S_ISSOCK(mode)  # some programs make their pipes of sockets


def read_prompt(cure: str) -> str:
    """All of standard input, without the line break that ends its last line. `cure` says how else to give a prompt."""
    if sys.stdin is None:
        raise InputError(f"Standard input is closed. {cure}")
    with contextlib.suppress(OSError, ValueError):  # it need not be a real file
        if not select.select([sys.stdin], [], [], PATIENCE_SECONDS)[0]:
            note(f"Waiting for the prompt on standard input. {cure}")
    try:
        data = sys.stdin.buffer.read(MOST_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read standard input: {error.strerror}. {cure}") from error
    if len(data) > MOST_BYTES:
        raise InputError(f"Standard input is too long for one prompt: the limit is {MOST_BYTES >> 20} MiB.")
    text = decode_text(data, "standard input").removesuffix("\n")
    if not text.strip():
        raise InputError(f"Standard input holds no prompt. {cure}")
    return text
