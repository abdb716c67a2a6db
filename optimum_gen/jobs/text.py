"""From a file's bytes to its lines, whichever way it was saved."""

import codecs
import contextlib
import io
import logging
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from typing import IO

from optimum_gen.errors import InputError

logger = logging.getLogger(__name__)

MAX_RECORD_CHARACTERS = 4_000_000
TOO_LARGE = f"the record has more than {MAX_RECORD_CHARACTERS:,} characters, which is the limit"
BLOCK = 1 << 16
# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
# What Western text in Windows-1252 does not hold, but other code pages read as it do: words made of accented
# letters alone, a symbol inside a word, a capital after a small letter, or a byte that it leaves undefined.
NOT_WESTERN = re.compile(
    rb"[\xc0-\xff]{4}|[A-Za-z][\x83\x86-\x8b\x98\x9b\xa1-\xac\xaf-\xb3\xb5\xb6\xb8-\xbf][a-z]"
    rb"|[a-z][\x8a\x8c\x8e\x9f\xc0-\xd6\xd8-\xde]|[\x81\x8d\x8f\x90\x9d]"
)
UTF8_CHARACTER = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xf4][\x80-\xbf]{2}")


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

    def pieces(self) -> Iterator[str]:
        """Each line, in several pieces if it is longer than a record may be."""
        self._data.seek(0)
        text = io.TextIOWrapper(self._data, self._encoding)
        try:
            yield from iter(lambda: text.readline(MAX_RECORD_CHARACTERS + 2), "")
        finally:
            if not text.closed:
                text.detach()

    def _blocks(self) -> Iterator[bytes]:
        self._data.seek(0)
        return iter(lambda: self._data.read(BLOCK), b"")

    def _choose_encoding(self, given: str | None) -> str:
        head = next(self._blocks(), b"")
        marked = next((encoding for mark, encoding in MARKS.items() if head.startswith(mark)), None)
        if given is not None:
            _require_text_encoding(given)
        encoding = marked or given or _unmarked_utf16(head) or "utf-8"
        line = self._first_bad_line(encoding)
        if line is None:
            return encoding
        if not (marked or given) and self._is_western():
            logger.warning("%s is not UTF-8, so it is read as Windows-1252. If it is not, pass --encoding.", self.name)
            return "cp1252"
        remedy = "Name the file's encoding with --encoding, such as cp1252, cp1251 or shift_jis."
        if any(b"\0" in block for block in self._blocks()) and encoding == "utf-8":
            remedy = "It holds a zero byte, as binary files do. If it is text, name its encoding with --encoding."
        elif marked:
            remedy = "The file's byte-order mark names that encoding, so the line is damaged."
        raise InputError(f"{self.name}, line {line}: this is not {encoding} text. {remedy}")

    def _first_bad_line(self, encoding: str) -> int | None:
        decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)("replace"), translate=True)
        strict, line = codecs.getincrementaldecoder(encoding)(), 1
        text = ""
        try:
            for block in self._blocks():
                text = decoder.decode(block)
                if "\0" in strict.decode(block):
                    return line + text.partition("\0")[0].count("\n")
                line, text = line + text.count("\n"), ""
            strict.decode(b"", final=True)
        except UnicodeError:
            return line + text.partition("\ufffd")[0].count("\n")
        return None

    def _is_western(self) -> bool:
        """A file with any UTF-8 in it is damaged or mixed, and reading it as Windows-1252 would garble that part."""
        return not any(
            b"\0" in data or NOT_WESTERN.search(data) or UTF8_CHARACTER.search(data) for data in self._blocks()
        )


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


def _require_text_encoding(name: str) -> None:
    try:
        "a".encode(name)
    except (LookupError, ValueError) as error:
        raise InputError(f"--encoding {name} is not a text encoding. Try utf-8, utf-16 or cp1252.") from error


def _unmarked_utf16(head: bytes) -> str | None:
    """In UTF-16, every other byte of ASCII text is zero."""
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) < max(len(head) // 8, 4 * min(even, odd), 2):
        return None
    return "utf-16-le" if odd > even else "utf-16-be"
