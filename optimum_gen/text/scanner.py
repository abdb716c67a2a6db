"""A cursor over a text that is still arriving, for parsers that are written as generators."""

import contextlib
import io
import re
from collections.abc import Generator, Iterator
from typing import TypeVar

T = TypeVar("T")
Waiting = Generator[None, None, T]  # it yields whenever it needs more text

SPACE = re.compile(r"\s*")
WINDOW = 256  # characters that one step looks at


class CutShortError(Exception):
    """The text was cut where more had to follow."""


class Scanner:
    """Each method waits until its result is certain, so the cuts between pieces cannot change what a parser finds."""

    def __init__(self) -> None:
        self.at = 0  # a parser may set it, to go back
        self.is_cut = False  # the text was ended by a limit, and not by the model
        self._buffer = io.StringIO(newline="")  # a string would be copied for each piece
        self._length = 0
        self._has_ended = False
        self._needs_more = False

    def add(self, text: str, last: bool = False, is_cut: bool = False) -> None:
        self._buffer.seek(self._length)
        self._length += self._buffer.write(text)
        self._has_ended, self.is_cut = last, is_cut

    @contextlib.contextmanager
    def needing_more(self, needs_more: bool = True) -> Iterator[None]:
        """Within this, to look past the end of a text that was cut raises CutShortError."""
        before, self._needs_more = self._needs_more, needs_more
        try:
            yield
        finally:
            self._needs_more = before

    def since(self, start: int) -> str:
        return self._read(start, self.at - start)

    def peek(self) -> Waiting[str]:
        """The next character, or nothing at the end."""
        while self.at == self._length and self._can_wait():
            yield
        return self._read(self.at, 1)

    def ahead(self, *markers: str) -> Waiting[str]:
        """The first of the markers that comes next, or nothing."""
        for marker in filter(None, markers):
            while (seen := self._read(self.at, len(marker))) != marker:
                if not marker.startswith(seen) or not self._can_wait():
                    break
                yield
            else:
                return marker
        return ""

    def take(self, *markers: str) -> Waiting[str]:
        marker = yield from self.ahead(*markers)
        self.at += len(marker)
        return marker

    def take_character(self) -> Waiting[str]:
        character = yield from self.peek()
        self.at += len(character)
        return character

    def take_spaced(self, marker: str) -> Waiting[bool]:
        """Takes the marker with any whitespace before it, or takes nothing."""
        start = self.at
        yield from self.run(SPACE)
        if (yield from self.take(marker)):
            return True
        self.at = start
        return False

    def take_beginning(self, marker: str) -> None:
        """Takes the rest of a text that has ended inside the marker."""
        rest = self._read(self.at, len(marker) + WINDOW).lstrip()
        if self._has_ended and self._length - self.at <= WINDOW and marker.startswith(rest):
            self.at = self._length

    def chunk(self, characters: re.Pattern[str]) -> Waiting[str]:
        """As much of a run of these characters as has arrived."""
        yield from self.peek()
        found = characters.match(self._read(self.at, WINDOW))
        text = found[0] if found else ""
        self.at += len(text)
        return text

    def run(self, characters: re.Pattern[str]) -> Waiting[str]:
        """A whole run of these characters."""
        start = self.at
        while (yield from self.chunk(characters)):
            pass
        return self.since(start)

    def _read(self, start: int, count: int) -> str:
        self._buffer.seek(start)
        return self._buffer.read(count)

    def _can_wait(self) -> bool:
        if self.is_cut and self._needs_more:
            raise CutShortError
        return not self._has_ended


def any_but(characters: str, spaces: bool = True) -> re.Pattern[str]:
    """The pattern of a run without these characters. With `spaces`, it has no whitespace either."""
    return re.compile("[^" + re.escape(characters) + (r"\s" if spaces else "") + "]*")
