"""Finds the markers that a model writes around its answer, such as the header of gpt-oss's channel `final`."""

from collections.abc import Sequence

from optimum_gen.text.reasoning_tracker import Piece


class FramingFilter:
    """Sorts these markers out of an answer's pieces, so that no end string matches inside one.

    Every attribute is immutable, so `copy.copy` forks it.
    """

    def __init__(self, markers: Sequence[str]) -> None:
        self._markers = tuple(markers)
        self._held: tuple[Piece, ...] = ()  # one for each character of what may become a marker

    def sort(self, pieces: list[Piece]) -> list[Piece]:
        """The pieces whose side is known now."""
        if not self._markers:
            return pieces
        known = []
        for piece in pieces:
            if piece.is_answer:
                for character in piece.text:
                    known += self._add(piece._replace(text=character))
            else:
                known.append(piece)
        return known

    def release(self) -> list[Piece]:
        """The pieces that were held back as a possible marker."""
        held, self._held = self._held, ()
        return list(held)

    def _add(self, character: Piece) -> list[Piece]:
        held = (*self._held, character)
        text = "".join(piece.text for piece in held)
        start = 0
        while not any(marker.startswith(text[start:]) for marker in self._markers):
            start += 1
        known, self._held = list(held[:start]), held[start:]
        if text[start:] in self._markers:
            known += [piece._replace(is_answer=False) for piece in self.release()]
        return known
