"""A priority queue whose members can be moved or removed."""

import heapq
import itertools
from collections.abc import Hashable, Iterator
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)
Rank = tuple[int, ...]


class Ranking(Generic[T]):
    """Members in the order of their ranks, the lowest first. A change takes logarithmic time on average."""

    def __init__(self) -> None:
        self._current: dict[T, tuple[Rank, int, T]] = {}
        self._heap: list[tuple[Rank, int, T]] = []  # also holds outdated records, but never at its top
        self._serials = itertools.count()  # so that members are never compared

    def __len__(self) -> int:
        return len(self._current)

    def __iter__(self) -> Iterator[T]:
        """In order, and only as far as the caller reads. Nothing may change meanwhile."""
        frontier = [(self._heap[0], 0)] if self._heap else []
        while frontier:
            record, index = heapq.heappop(frontier)
            if self._is_current(record):
                yield record[-1]
            for child in range(2 * index + 1, min(2 * index + 3, len(self._heap))):
                heapq.heappush(frontier, (self._heap[child], child))

    def first(self) -> T:
        return self._heap[0][-1]

    def put(self, member: T, rank: Rank) -> None:
        """Add a member, or move it."""
        if member in self._current and self._current[member][0] == rank:
            return
        record = self._current[member] = rank, next(self._serials), member
        heapq.heappush(self._heap, record)
        self._drop_outdated()

    def discard(self, member: T) -> None:
        if self._current.pop(member, None) is not None:
            self._drop_outdated()

    def _is_current(self, record: tuple[Rank, int, T]) -> bool:
        return self._current.get(record[-1]) is record

    def _drop_outdated(self) -> None:
        if len(self._heap) > 2 * len(self._current):
            self._heap = list(self._current.values())
            heapq.heapify(self._heap)
        while self._heap and not self._is_current(self._heap[0]):
            heapq.heappop(self._heap)
