"""Who holds which page of the pool. Plain host code: the tensors are the runner's."""

import heapq
from dataclasses import dataclass, field
from typing import NamedTuple

WHOLE_TEXT = 1 << 40  # as a page's size: one page for each text


@dataclass(eq=False)
class Table:
    """One text's address in the cache."""

    pages: list[int] = field(default_factory=list)
    length: int = 0  # tokens whose keys and values are in those pages


class Copy(NamedTuple):
    source: int
    target: int


class Pages:
    """A page that several texts hold is copied before one of them writes to it."""

    def __init__(self, count: int, size: int = WHOLE_TEXT) -> None:
        self.count, self.size = count, size
        self._copies: list[Copy] = []
        self._holders = [0] * count
        self._free = list(range(count))  # a heap

    def reserve(self, table: Table, stop: int) -> None:
        """Give a text pages of its own for its positions up to `stop`."""
        for index in range(table.length // self.size, (stop - 1) // self.size + 1):
            if index == len(table.pages):
                table.pages.append(self._take())
            elif self._holders[shared := table.pages[index]] > 1:
                self._holders[shared] -= 1
                table.pages[index] = self._take()
                self._copies.append(Copy(shared, table.pages[index]))

    def fork(self, table: Table) -> Table:
        for page in table.pages:
            self._holders[page] += 1
        return Table(list(table.pages), table.length)

    def release(self, table: Table) -> None:
        for page in table.pages:
            self._holders[page] -= 1
            if not self._holders[page]:
                heapq.heappush(self._free, page)
        table.pages, table.length = [], 0

    def take_copies(self) -> list[Copy]:
        """What the device must copy, in this order, before its next step."""
        copies, self._copies = self._copies, []
        return copies

    def _take(self) -> int:
        page = heapq.heappop(self._free)
        self._holders[page] = 1
        return page
