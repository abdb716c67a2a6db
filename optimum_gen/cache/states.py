"""Who holds which row of the recurrent layers' buffers. Plain host code, like the pages.

A step reads a sequence's state from one row and may write it to another, so sharing a state never takes a copy.
"""

import heapq
from collections import OrderedDict
from typing import NamedTuple

from optimum_gen.cache.pages import PageTable
from optimum_gen.cache.prefixes import Node

SPARE_STATES = 2  # rows behind those that are handed out: one that stays zero, then one that is never read


class Move(NamedTuple):
    """The rows that one sequence's state is read from and written to."""

    source: int
    target: int


def idle_move(count: int) -> Move:
    """From the zero state to nowhere, where `count` rows are handed out."""
    return Move(count, count + 1)


def is_worth_advancing_all(rows: int, count: int) -> bool:
    """Whether a decode step of `rows` should pass over whole buffers, and not gather and scatter its own states.

    Fused, that moves three sevenths as much for each state. Unfused it saves little, hence the narrow margin.
    """
    return 3 * (count + SPARE_STATES) <= 4 * rows


class States:
    """A row for each of `sequences`, and `snapshots` more for states at the end of a shared prefix.

    A snapshot that nobody holds stays, until it is the oldest such and no row is free.
    """

    def __init__(self, sequences: int, snapshots: int = 0) -> None:
        self.count, self._spare = sequences + snapshots, snapshots
        self._holders = [0] * self.count
        self._free = list(range(self.count))  # a heap
        self._published: OrderedDict[Node, int] = OrderedDict()  # each holds its row. Least recently used first

    @property
    def held(self) -> int:
        """By sequences."""
        return sum(self._holders) - len(self._published)

    def admit(self, table: PageTable) -> None:
        if table.state is None:
            table.state = self._take()

    def move(self, table: PageTable, start: int, stop: int, keeps: bool = True) -> Move:
        """For a step that surely runs, since it may give a row away that the step has yet to read."""
        assert table.state is not None and start in (0, table.state_length)
        zero, nowhere = idle_move(self.count)
        source = table.state if start else zero
        if not keeps:
            return Move(source, nowhere)
        if self._holders[table.state] > 1:
            self._drop(table.state)
            table.state = self._take()
        table.state_length = stop
        return Move(source, table.state)

    def fork(self, parent: PageTable, child: PageTable) -> None:
        self._share(parent.state, child, parent.state_length)

    def release(self, table: PageTable) -> None:
        self._spare += len(table.snapshots)
        for row in (table.state, *table.snapshots.values()):
            self._drop(row)
        table.state, table.state_length, table.snapshots = None, 0, {}

    def snapshot(self, table: PageTable) -> None:
        """Keep a sequence's state as it is now, to be published later, if there is a row to spare."""
        if self._spare and table.state is not None and table.state_length not in table.snapshots:
            self._spare -= 1
            self._holders[table.state] += 1
            table.snapshots[table.state_length] = table.state

    def publish(self, table: PageTable, ends: dict[int, Node]) -> None:
        """`ends` has the page that ends at each length of the sequence."""
        for length, row in table.snapshots.items():
            if length in ends and ends[length] not in self._published:
                self._published[ends[length]] = row
            else:
                self._drop(row)
        self._spare, table.snapshots = self._spare + len(table.snapshots), {}

    def __contains__(self, node: Node) -> bool:
        return node in self._published

    def resume(self, table: PageTable, node: Node) -> None:
        """Let a sequence that ends with this page go on from its snapshot."""
        self._published.move_to_end(node)
        self._share(self._published[node], table, table.length)

    def _share(self, row: int | None, table: PageTable, length: int) -> None:
        if row is not None:
            self._holders[row] += 1
        self._drop(table.state)
        table.state, table.state_length = row, length

    def _take(self) -> int:
        while not self._free:
            self._drop(self._published.popitem(last=False)[1])
        row = heapq.heappop(self._free)
        self._holders[row] = 1
        return row

    def _drop(self, row: int | None) -> None:
        if row is not None:
            self._holders[row] -= 1
            if not self._holders[row]:
                heapq.heappush(self._free, row)
