"""Finds the pages that hold the beginning of a sequence, by comparing tokens."""

from __future__ import annotations

import bisect
import itertools
import operator
from dataclasses import dataclass, field

Key = tuple[str, tuple[int, ...]]  # a salt, and up to a page of tokens


@dataclass(eq=False)
class Node:
    """A page whose tokens follow those of the nodes above it."""

    key: Key
    page: int
    siblings: list[Node]  # sorted by key, so the two that share most with any key lie beside its place
    children: list[Node] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.siblings.insert(_place(self.siblings, self.key), self)

    def detach(self) -> None:
        """No sequence can reach the nodes below it afterwards, so those are evicted in their turn."""
        del self.siblings[_place(self.siblings, self.key)]


def closest(nodes: list[Node], key: Key) -> tuple[Node | None, int]:
    """The node that shares the most leading tokens with `key`, and how many."""
    place, (salt, tokens) = _place(nodes, key), key
    near = [node for node in nodes[max(place - 1, 0) : place + 1] if node.key[0] == salt]
    shared = [(node, sum(itertools.takewhile(bool, map(operator.eq, node.key[1], tokens)))) for node in near]
    return max(shared, key=operator.itemgetter(1), default=(None, 0))


def _place(nodes: list[Node], key: Key) -> int:
    return bisect.bisect_left(nodes, key, key=operator.attrgetter("key"))
