"""The shape of one step, and the ladders of sizes that lengths are padded to."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

LINEAR_RUNGS = 8  # beyond this many, a ladder's rungs grow geometrically


class Shape(NamedTuple):
    """One graph: `rows` of `query_len` tokens attend to `context_len` positions of the KV cache.

    In a step that attends to one list of pages, `context_len` counts the listed positions of all rows.
    """

    kind: Literal["prefill", "score", "decode", "draft"]
    rows: int
    query_len: int
    context_len: int
    capacity: int  # the longest sequence that the cache holds
    causal: bool = False  # the rows start at position 0 and attend to nothing else
    in_place: bool = False  # the list of pages is the first `context_len` positions of the pool
    shared_len: int = 0  # beside those, the positions in pages that several rows attend to
    has_images: bool = False  # some of its tokens take the vision encoder's features

    @property
    def decodes(self) -> bool:
        return self.kind in ("decode", "draft")

    def __str__(self) -> str:
        name = f"{self.kind} {self.rows} x {self.query_len}, attending {self.context_len} of {self.capacity}"
        if self.in_place:
            name += f" in place, {self.shared_len} shared" if self.shared_len else " in place"
        return f"{name}, with images" if self.has_images else name


class Span(NamedTuple):
    """The positions of one chunk of a prompt."""

    start: int
    stop: int
    scored: bool = False

    @property
    def kind(self) -> Literal["prefill", "score"]:
        return "score" if self.scored else "prefill"

    @property
    def length(self) -> int:
        return self.stop - self.start

    def head(self, length: int) -> "Span":
        """Its first `length` positions, or all of them."""
        return self._replace(stop=min(self.stop, self.start + length))


def decode_kind(query_len: int) -> Literal["decode", "draft"]:
    return "decode" if query_len == 1 else "draft"


def in_warm_up_order(steps: Iterable[Shape]) -> list[Shape]:
    """The steps by the cache's capacity, and within each the largest first, so that a lack of memory shows early."""
    return sorted(steps, key=lambda shape: (shape.capacity, -shape.rows * shape.query_len, -shape.context_len, shape))


def ladder(length: int, unit: int) -> int:
    """The first rung at or above `length`: multiples of `unit` up to 8, then 12, 16, 24, 32, 48 and so on."""
    count = -(-length // unit)
    if count <= LINEAR_RUNGS:
        return unit * count
    power = power_of_two(count)
    halfway = power * 3 // 4
    return unit * (halfway if count <= halfway else power)


def power_of_two(count: int) -> int:
    """The first power of two at or above `count`."""
    return 1 << (count - 1).bit_length()


def round_up(length: int, unit: int) -> int:
    return -(-length // unit) * unit
