"""The rows of JSON files, a record at a time, so that a file's size costs no memory."""

import json
import re
from collections.abc import Iterator
from typing import Any

from optimum_gen.files.text import TextFile
from optimum_gen.jobs.lines import MAX_RECORD_CHARACTERS, TOO_LARGE, Malformed, lines_of, pieces_of

DECODER = json.JSONDecoder()
NOT_BLANK = re.compile(r"[^\s\ufeff\x1a]")


def line_rows(file: TextFile) -> Iterator[tuple[int, Any]]:
    """JSON Lines. A line that does not parse comes as a `Malformed`, so that the rest can still be checked."""
    for number, line in enumerate(lines_of(file), start=1):
        if line.strip():
            try:
                yield number, json.loads(line.strip())
            except (ValueError, RecursionError) as error:
                yield number, Malformed(number, _cause(error))


def document_rows(file: TextFile) -> Iterator[tuple[int, Any]]:
    """The items of a list, or values that follow one another, however they are laid out in lines."""
    scanner = _Scanner(pieces_of(file))
    while scanner.peek():
        if not scanner.take("["):
            yield scanner.value()
            continue
        while not scanner.take("]"):
            yield scanner.value()
            if not scanner.take(",") and scanner.peek() != "]":
                raise Malformed(scanner.line, "this is not valid JSON (expecting ',' or ']')")


def _cause(error: Exception) -> str:
    detail = error.msg.removesuffix(" at") if isinstance(error, json.JSONDecodeError) else "too deep or too long"
    return f"this is not valid JSON ({detail[:1].lower()}{detail[1:]})"


class _Scanner:
    def __init__(self, pieces: Iterator[str]) -> None:
        self._pieces, self._text, self._at = pieces, "", 0
        self.line = 1

    def peek(self) -> str:
        """The next character that is not blank, or nothing at the end of the file."""
        while not (found := NOT_BLANK.search(self._text, self._at)):
            self._advance(len(self._text))
            if not self._read_more():
                return ""
        self._advance(found.start())
        return found[0]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self._at += found
        return found

    def value(self) -> tuple[int, Any]:
        self.peek()
        while True:
            try:
                value, end = DECODER.raw_decode(self._text, self._at)
                break
            except (ValueError, RecursionError) as error:
                # A fault with a whole line after it is real. Any other may only be where the text read so far ends.
                position = getattr(error, "pos", self._at)
                is_real = "\n" in self._text[position:]
                if not is_real and len(self._text) - self._at > MAX_RECORD_CHARACTERS:
                    raise Malformed(self.line, TOO_LARGE) from error
                if is_real or not self._read_more():
                    raise Malformed(self.line + self._text.count("\n", self._at, position), _cause(error)) from error
        line = self.line
        if end - self._at > MAX_RECORD_CHARACTERS:
            raise Malformed(line, TOO_LARGE)
        self._advance(end)
        return line, value

    def _advance(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        """Doubles what is held, so that a record of many lines is not parsed once for each."""
        held, added, size = self._text[self._at :], [], 0
        for piece in self._pieces:
            added.append(piece)
            size += len(piece)
            if size > len(held):
                break
        if added:
            self._text, self._at = held + "".join(added), 0
        return bool(added)
