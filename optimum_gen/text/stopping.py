"""End strings: where generated text stops, and how much of it is safe to show before that is known."""

import bisect
import copy
from collections.abc import Iterable, Mapping, Sequence

EOS_ALIAS = "<|endoftext|>"


class EndStrings:
    """Collects generated text until it contains an end string. A character's cost does not grow with the text.

    Special tokens are left out of the text, but an end string may name them. Such strings are also matched against
    the text with its special tokens spelled out.
    """

    def __init__(self, strings: Sequence[str], include: bool, special_tokens: Mapping[int, str]) -> None:
        with_specials = [end for end in strings if any(special in end for special in special_tokens.values())]
        self._plain = [_Matcher(strings)] if strings else []
        self._spelled = [_Matcher(with_specials)] if with_specials else []
        self._include = include
        self._settled: list[str] = []
        self._open = ""  # the end of the text, which may turn out to be part of an end string
        self._taken = 0
        self.found: str | None = None  # the end string, once there is one

    @property
    def text(self) -> str:
        return "".join(self._settled) + self._open

    def add(self, piece: str, is_special: bool = False, may_end: bool = True) -> None:
        """The string that is complete first wins, so that it does not matter how text was cut into tokens."""
        matchers = self._spelled if is_special else self._plain + self._spelled
        visible = "" if is_special else piece
        for at, character in enumerate(piece if matchers else ""):
            matches = [match for matcher in matchers if (match := matcher.add(character, not is_special))]
            if matches and may_end:
                length, end = max(matches)
                text = self._open + visible[: at + 1]
                self._settled.append(text[: len(text) - length] + (end if self._include else ""))
                self._open, self.found = "", end
                return
        text = self._open + visible
        settled = len(text) - max((matcher.open_length for matcher in self._plain + self._spelled), default=0)
        self._settled.append(text[:settled])
        self._open = text[settled:]

    def add_unsearched(self, piece: str) -> None:
        """Text that no end string may touch or span."""
        self._settled.append(self._open + piece)
        self._open = ""
        for matcher in self._plain + self._spelled:
            matcher.reset()

    def take(self, is_finished: bool) -> str:
        """The text that has become final since the last call."""
        if is_finished and self._open:
            self._settled.append(self._open)
            self._open = ""
        start, self._taken = self._taken, len(self._settled)
        return "".join(self._settled[start:])

    def fork(self) -> "EndStrings":
        twin = copy.copy(self)
        twin._plain, twin._spelled = list(map(copy.copy, self._plain)), list(map(copy.copy, self._spelled))
        twin._settled = list(self._settled)
        return twin


class _Matcher:
    """Keeps the longest tail of a text that begins one of the strings."""

    def __init__(self, strings: Iterable[str]) -> None:
        self._strings = tuple(sorted(strings))
        self._tail, self._visible = "", b""  # a flag for each character

    @property
    def open_length(self) -> int:
        return self._visible.count(1)

    def reset(self) -> None:
        self._tail, self._visible = "", b""

    def add(self, character: str, is_visible: bool) -> tuple[int, str] | None:
        """The longest string that this character completes, behind the number of its visible characters."""
        tail, visible = self._tail + character, self._visible + bytes([is_visible])
        while not self._begins_one(tail):
            tail, visible = tail[1:], visible[1:]
        self._tail, self._visible = tail, visible
        if not tail.endswith(self._strings):
            return None
        end = max(filter(tail.endswith, self._strings), key=len)
        return visible[-len(end) :].count(1), end

    def _begins_one(self, text: str) -> bool:
        at = bisect.bisect_left(self._strings, text)
        return at < len(self._strings) and self._strings[at].startswith(text)
