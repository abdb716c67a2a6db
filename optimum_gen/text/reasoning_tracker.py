"""Follows generated text through its reasoning, to say where the answer begins."""

import enum
from typing import NamedTuple


class Piece(NamedTuple):
    """The text that one token adds."""

    text: str
    is_special: bool = False  # it spells a special token that the output leaves out
    is_answer: bool = True


class _Phase(enum.Enum):
    UNDECIDED = enum.auto()  # the text so far may yet become the opening marker
    REASONING = enum.auto()
    CLOSED = enum.auto()  # only whitespace has followed the closing marker
    ANSWER = enum.auto()


class ReasoningTracker:
    """Sorts the pieces of a text into reasoning and answer, and counts the tokens of the reasoning.

    Without an `opener`, the text begins inside the reasoning. Without a `closer`, it has none.
    Every attribute is immutable, so `copy.copy` forks it.
    """

    def __init__(self, opener: str | None, closer: str | None) -> None:
        self._opener = (opener or "").lstrip()
        self._closer = closer or ""
        if not closer:
            self._phase = _Phase.ANSWER
        else:
            self._phase = _Phase.UNDECIDED if self._opener else _Phase.REASONING
        self._held: tuple[Piece, ...] = ()  # while undecided
        self._tail = ""  # the end of the text, in which a marker may have begun
        self._opener_tokens = 0
        self.num_tokens = 0  # of the reasoning, with both markers

    @property
    def is_in_answer(self) -> bool:
        return self._phase is _Phase.ANSWER

    def has_spent(self, budget: int) -> bool:
        """Whether the reasoning is still open after so many tokens behind its opening marker."""
        return self._phase is _Phase.REASONING and self.num_tokens - self._opener_tokens >= budget

    def sort(self, piece: Piece, num_tokens: int) -> list[Piece]:
        """The pieces whose side is known now. With this one, the text has `num_tokens`."""
        if self._phase is _Phase.UNDECIDED:
            return self._open(piece, num_tokens)
        if self._phase is _Phase.REASONING:
            self.num_tokens = num_tokens
            return self._close(piece, start=0)
        if self._phase is _Phase.CLOSED:
            return self._begin_answer(piece, start=0)
        return [piece]

    def close(self) -> None:
        """End the reasoning here, if it is open."""
        if self._phase is _Phase.REASONING:
            self._phase = _Phase.CLOSED

    def release(self) -> list[Piece]:
        """The pieces that were held back as a possible opening marker, now that they are none."""
        held, self._held = self._held, ()
        return list(held)

    def _open(self, piece: Piece, num_tokens: int) -> list[Piece]:
        text = (self._tail + piece.text).lstrip()
        if text.startswith(self._opener):
            self._phase = _Phase.REASONING
            self._tail = ""
            self.num_tokens = self._opener_tokens = num_tokens
            opening = [each._replace(is_answer=False) for each in self.release()]
            behind_opener = len(text) - len(self._opener)
            return opening + self._close(piece, start=len(piece.text) - behind_opener)
        if self._opener.startswith(text):
            self._tail = text
            self._held += (piece,)
            return []
        self._phase = _Phase.ANSWER
        return [*self.release(), piece]

    def _close(self, piece: Piece, start: int) -> list[Piece]:
        """Look for the closing marker, from `start` in the piece."""
        text = self._tail + piece.text[start:]
        _, found, behind = text.partition(self._closer)
        if not found:
            self._tail = text[-len(self._closer) :]
            return [piece._replace(is_answer=False)]
        self._phase = _Phase.CLOSED
        return self._begin_answer(piece, start=len(piece.text) - len(behind))

    def _begin_answer(self, piece: Piece, start: int) -> list[Piece]:
        """Models put a blank line behind the closing marker. It is no part of the answer, and must not end it."""
        answer = piece.text[start:].lstrip()
        before = piece._replace(text=piece.text.removesuffix(answer), is_answer=False)
        if not answer:
            return [before]
        self._phase = _Phase.ANSWER
        return [before, piece._replace(text=answer)]
