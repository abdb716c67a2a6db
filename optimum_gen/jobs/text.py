"""From a file's bytes to its lines, whichever way it was saved."""

import codecs
import contextlib
import io
import logging
import shutil
import sys
import tempfile
from collections.abc import Iterator
from typing import IO, cast

from optimum_gen.errors import InputError
from optimum_gen.files.charsets import SAMPLE_BYTES, guess_encoding

logger = logging.getLogger(__name__)

MAX_RECORD_CHARACTERS = 4_000_000
TOO_LARGE = f"the record has more than {MAX_RECORD_CHARACTERS:,} characters, which is the limit"
BAD_BYTES_AS_ZERO = "optimum_gen.zero"  # no text holds a zero, so one search finds both faults
codecs.register_error(BAD_BYTES_AS_ZERO, lambda error: ("\0", cast(UnicodeDecodeError, error).end))


class Malformed(Exception):
    """A fault in a file, and the line that it is on."""

    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"{line}: {cause.rstrip('.')}.")


class TextFile:
    """A file that can be read from its start any number of times, by one reader at a time."""

    def __init__(self, data: IO[bytes], name: str, encoding: str | None) -> None:
        self._data, self.name = data, name
        self._encoding = self._choose_encoding(encoding)

    def lines(self) -> Iterator[str]:
        """Each line, with its line break as a line feed."""
        for number, line in enumerate(self.pieces(), start=1):
            if len(line.removesuffix("\n")) > MAX_RECORD_CHARACTERS:
                raise Malformed(number, TOO_LARGE)
            # Files that were joined keep their byte-order marks, and DOS tools end a file with Ctrl-Z.
            yield line.lstrip("\ufeff").removesuffix("\x1a")

    def pieces(self, encoding: str | None = None) -> Iterator[str]:
        """Each line, in several pieces if it is longer than a record may be."""
        self._data.seek(0)
        text = io.TextIOWrapper(self._data, encoding or self._encoding, BAD_BYTES_AS_ZERO)
        try:
            yield from iter(lambda: text.readline(MAX_RECORD_CHARACTERS + 2), "")
        finally:
            if not text.closed:
                text.detach()

    def _blocks(self) -> Iterator[bytes]:
        self._data.seek(0)
        return iter(lambda: self._data.read(SAMPLE_BYTES), b"")

    def _choose_encoding(self, given: str | None) -> str:
        try:
            "a".encode("utf-8" if given is None else given)
        except (LookupError, ValueError) as error:
            raise InputError(f"--encoding {given} is not a text encoding. Try utf-8, utf-16 or cp1252.") from error
        sample = next((block for block in self._blocks() if not block.isascii() or b"\0" in block), b"")
        guess = guess_encoding(sample)
        encoding = guess.encoding if guess and guess.bom else given or "utf-8"
        if (line := self._first_bad_line(encoding)) is None:
            return encoding
        # A UTF-8 file that is damaged in one place passes for other encodings, which would garble all the rest.
        is_damaged = b"\0" not in sample and any(
            not block.decode(errors="ignore").isascii() for block in self._blocks()
        )
        if guess and not given and not is_damaged and self._first_bad_line(guess.encoding) is None:
            name = guess.encoding.replace("cp", "Windows-")
            logger.warning("%s is not UTF-8, so it is read as %s. If it is not, pass --encoding.", self.name, name)
            return guess.encoding
        raise InputError(
            f"{self.name}, line {line}: this is not {encoding} text, or holds a zero byte. "
            "If the file is not damaged, name its encoding with --encoding, such as cp1252, cp1251 or shift_jis."
        )

    def _first_bad_line(self, encoding: str) -> int | None:
        line = 1
        with contextlib.suppress(UnicodeError):  # as for UTF-16 without its byte-order mark
            for piece in self.pieces(encoding):
                if "\0" in piece:
                    return line
                line += piece.endswith("\n")
            return None
        return line


@contextlib.contextmanager
def open_text(path: str, encoding: str | None) -> Iterator[TextFile]:
    """`-` is standard input. A pipe is copied to a temporary file, since it can be read only once."""
    name = "standard input" if path == "-" else path
    with contextlib.ExitStack() as stack:
        try:
            if path == "-" and sys.stdin is None:
                raise InputError("Standard input is closed.")
            data: IO[bytes] = sys.stdin.buffer if path == "-" else stack.enter_context(open(path, "rb"))
            if path == "-" or not data.seekable():
                pipe, data = data, stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(pipe, data)
            file = TextFile(data, name, encoding)
        except OSError as error:
            raise InputError(f"Cannot read {name}: {error.strerror}.") from error
        yield file
