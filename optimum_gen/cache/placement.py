"""Where each page lies in the device's buffers. Plain host code: the tensors are the runner's."""

from collections.abc import Collection, Iterable

from optimum_gen.cache.pages import GONE, SCRATCH


class Placement:
    """A permutation of the pool, from the numbers in page tables to places in the buffers.

    A page keeps its number when it moves, so neither its holders nor the prefix tree need to know.
    """

    def __init__(self) -> None:
        self._places: dict[int, int] = {}  # by page. One that has never moved lies at its own number
        self._pages: dict[int, int] = {}  # by place

    def reset(self) -> None:
        """For new buffers."""
        self._places.clear()
        self._pages.clear()

    def place(self, page: int) -> int:
        return self._places.get(page, page)

    def places(self, pages: list[int]) -> list[int]:
        """A table's places. What was given back stays `GONE`."""
        return list(map(self._places.get, pages, pages)) if self._places else pages

    def bring_forward(self, tables: Iterable[Collection[int]], count: int) -> list[tuple[int, int]]:
        """Put the pages of `tables` among the first `count` places. Returns the pairs of places to swap.

        Only pages beyond those places move, and no place is in two pairs.
        """
        taken = set(self.places(list(set().union(*tables) - {GONE})))
        outside = sorted(place for place in taken if place >= count)
        # The lowest first, so that a shorter slice will need few moves.
        vacant = (place for place in range(SCRATCH + 1, count) if place not in taken)
        swaps = [(place, next(vacant)) for place in outside]
        for first, second in swaps:
            leaving, arriving = self._pages.get(first, first), self._pages.get(second, second)
            self._places[leaving], self._pages[second] = second, leaving
            self._places[arriving], self._pages[first] = first, arriving
        return swaps
