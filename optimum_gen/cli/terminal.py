"""Writes a model's text and our own notes, to a terminal or a pipe."""

import os
import sys
from typing import TextIO

from optimum_gen.parallel.placement import read_placement

DIM, NORMAL = "\x1b[2m", "\x1b[0m"
# A terminal obeys these, and a model that quotes a web page could move the cursor or set the clipboard with them.
_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\n\t"}
_CONTROLS[ord("\r")] = ""  # it mostly stands before a line feed, where it means nothing


def harmless(text: str) -> str:
    """The text with its control characters spelled out. It may be applied to each piece of a stream."""
    return text.translate(_CONTROLS)


def write_text(text: str, stream: TextIO) -> None:
    """A pipe or a file gets the exact text."""
    print(harmless(text) if stream.isatty() else text, end="", file=stream, flush=True)


def write_aside(text: str) -> None:
    """Write to stderr, dimmed on a terminal, so that it stands apart from an answer. Only rank 0 does."""
    if read_placement().rank == 0:
        text = harmless(text)
        print(f"{DIM}{text}{NORMAL}" if _can_dim() else text, end="", file=sys.stderr, flush=True)


def note(line: str) -> None:
    write_aside(f"{line}\n")


def _can_dim() -> bool:
    return sys.stderr.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
