"""Reads the text files that users give us.

A file is UTF-8 unless its byte-order mark or the user says otherwise. The bytes cannot tell one older encoding from
another, so nothing is guessed.
"""

import codecs
import contextlib
import io
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from typing import IO, cast

from optimum_gen.errors import InputError

MARKED_ENCODINGS = ("utf-8-sig", "utf-16", "utf-32")
BLOCK_CHARACTERS = 1 << 20
BAD_BYTES_AS_ZERO = "optimum_gen.zero"  # no text holds a zero, so one search finds both faults
codecs.register_error(BAD_BYTES_AS_ZERO, lambda error: ("\0", cast(UnicodeDecodeError, error).end))


def read_text(path: str | os.PathLike[str], *, name: str | None = None, most: int = -1) -> str:
    """The text of a Unicode file, with line feeds for its line breaks, or its first `most` characters.

    A file that cannot be read or decoded raises an InputError, which calls it `name` or else by its path.
    """
    name = name or os.fspath(path)
    with _explaining(name), open(path, "rb") as data:
        return _decoded(data, data.peek(), name, most)


def decode_text(data: bytes, name: str) -> str:
    """As `read_text`, for bytes that are already read."""
    return _decoded(io.BytesIO(data), data, name, -1)


def _decoded(data: IO[bytes], head: bytes, name: str, most: int) -> str:
    encoding = _marked_encoding(head) or "utf-8"
    with io.TextIOWrapper(data, encoding, BAD_BYTES_AS_ZERO) as file:
        text = file.read(most)
    if line := _first_bad_line([text]):
        raise _not_text(name, line, encoding, "Save it as UTF-8.")
    return text


class TextFile:
    """A checked text file of any size. It can be read from its start many times, by one reader at a time."""

    def __init__(self, data: IO[bytes], name: str, encoding: str | None) -> None:
        self._data, self.name = data, name
        data.seek(0)
        self._encoding = _marked_encoding(data.read(4)) or encoding or "utf-8"
        try:
            line = _first_bad_line(self.pieces(BLOCK_CHARACTERS))
        except UnicodeError:  # the utf-16 codec raises this for a file without a byte-order mark
            line = 1
        if line:
            cure = "If it is not damaged, name its encoding with --encoding, such as cp1252, cp1250 or utf-16-le."
            raise _not_text(name, line, self._encoding, cure)

    def pieces(self, most: int) -> Iterator[str]:
        """Each line, with a line feed for its line break. One of more than `most` characters comes in pieces."""
        self._data.seek(0)
        text = io.TextIOWrapper(self._data, self._encoding, BAD_BYTES_AS_ZERO)
        try:
            yield from iter(lambda: text.readline(most), "")
        finally:
            if not text.closed:
                text.detach()


@contextlib.contextmanager
def open_text(path: str, encoding: str | None) -> Iterator[TextFile]:
    """The streaming form of `read_text`, for a command that has `--encoding`. `-` is standard input."""
    try:
        "a".encode("utf-8" if encoding is None else encoding)
    except (LookupError, ValueError) as error:
        raise InputError(f"--encoding {encoding} is not a text encoding. Try utf-8, utf-16 or cp1252.") from error
    if path == "-" and sys.stdin is None:
        raise InputError("Standard input is closed.")
    name = "standard input" if path == "-" else path
    with contextlib.ExitStack() as stack:
        with _explaining(name):
            data: IO[bytes] = sys.stdin.buffer if path == "-" else stack.enter_context(open(path, "rb"))
            if path == "-" or not data.seekable():  # a pipe can be read only once
                pipe, data = data, stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(pipe, data)
            file = TextFile(data, name, encoding)
        yield file


def _marked_encoding(head: bytes) -> str | None:
    """The encoding that a byte-order mark names."""
    encoding = json.detect_encoding(head)
    return encoding if encoding in MARKED_ENCODINGS else None


def _first_bad_line(pieces: Iterable[str]) -> int | None:
    line = 1
    for piece in pieces:
        good, zero, _ = piece.partition("\0")
        line += good.count("\n")
        if zero:
            return line
    return None


def _not_text(name: str, line: int, encoding: str, cure: str) -> InputError:
    encoding = encoding.removesuffix("-sig")
    return InputError(f"Cannot read {name}, line {line}: this is not {encoding} text, or holds a zero byte. {cure}")


@contextlib.contextmanager
def _explaining(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot read {name}: {error.strerror}.") from error
