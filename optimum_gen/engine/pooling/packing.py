"""Packs texts into the rows of a step, and lists the shapes that steps can have. Host code, without torch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

LEAST_WIDTH = 16
MAX_ROWS = 64


class PoolingShape(NamedTuple):
    """The size of one step."""

    rows: int
    width: int


def power_of_two(count: int) -> int:
    """The least one that is not below `count`."""
    return 1 << (count - 1).bit_length()


@dataclass(frozen=True)
class Packing:
    """The rules for filling a step. With static shapes, its rows and its width are both powers of two."""

    max_length: int  # of a text
    step_tokens: int  # a step holds at most so many, or else one row
    shared_width: int  # rows of at least this width hold several texts. With 0, each text has a row of its own
    is_static: bool

    @property
    def max_tokens(self) -> int:
        """A power of two that no step exceeds, even with its width rounded up to one."""
        return max(power_of_two(self.step_tokens), self._row_width(self.max_length))

    def pack(self, lengths: Sequence[int]) -> tuple[PoolingShape, list[list[int]]]:
        """The next step's shape, and for each row the indices of its texts. The first text is always among them."""
        width = self._row_width(lengths[0])
        max_rows = self._max_rows(width)
        rows: list[list[int]] = []
        filled: list[int] = []
        for index, length in enumerate(lengths):
            if self._row_width(length) > width or (not self.shared_width and self._row_width(length) < width):
                continue
            with_room = (row for row, used in enumerate(filled) if used + length <= width)
            row = next(with_room, None) if self.shared_width else None
            if row is not None:
                rows[row].append(index)
                filled[row] += length
            elif len(rows) < max_rows:
                rows.append([index])
                filled.append(length)
        if not self.is_static:
            return PoolingShape(len(rows), max(filled)), rows
        return PoolingShape(power_of_two(len(rows)), _padded(max(filled)) if len(rows) == 1 else width), rows

    def shapes(self) -> Iterator[PoolingShape]:
        """Every static shape that `pack` can give."""
        for width in _powers_of_two(LEAST_WIDTH, self._row_width(self.max_length)):
            max_rows = self._max_rows(width) if width >= self.shared_width else 1
            for rows in _powers_of_two(1, max_rows):
                yield PoolingShape(rows, width)

    def _row_width(self, length: int) -> int:
        return _padded(max(length, self.shared_width))

    def _max_rows(self, width: int) -> int:
        fitting = min(max(self.step_tokens // width, 1), MAX_ROWS)
        return 1 << (fitting.bit_length() - 1)


def _padded(length: int) -> int:
    return max(power_of_two(length), LEAST_WIDTH)


def _powers_of_two(least: int, most: int) -> Iterator[int]:
    while least <= most:
        yield least
        least *= 2
