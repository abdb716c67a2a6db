"""Who holds which page of the pool. Plain host code: the tensors are the runner's."""

import heapq
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from optimum_gen.cache.prefixes import Node, closest

WHOLE_SEQUENCE = 1 << 40  # as a page's size: one page for each sequence
SCRATCH = 0  # in a pool of smaller pages, where padding is written
GONE = -1  # in a table, a page that was given back


@dataclass(eq=False)
class PageTable:
    """One sequence's address in the cache."""

    pages: list[int] = field(default_factory=list)
    length: int = 0  # tokens whose keys and values are in those pages
    depth: int = 0  # how many of its pages the prefix tree has whole
    tip: Node | None = None  # the last of those
    window_pages: list[int] = field(default_factory=list)  # in the pool of the windowed layers, if they have one
    # With recurrent layers:
    state: int | None = None  # its row in their buffers
    state_length: int = 0  # tokens that the state has taken in
    cuts: tuple[int, ...] = ()  # lengths at which a step must end, for a snapshot
    snapshots: dict[int, int] = field(default_factory=dict)  # rows that are yet to be published, by length

    def pages_in(self, is_windowed: bool) -> list[int]:
        """Its pages in the windowed layers' pool, or in the main one."""
        return self.window_pages if is_windowed else self.pages


class Copy(NamedTuple):
    """The first `length` positions of a page. The rest of the target becomes zero."""

    source: int
    target: int
    length: int
    is_windowed: bool = False  # the pages are in the windowed layers' pool


def count_listed(tables: Iterable[list[int]]) -> int:
    """How many pages the tables list. One that they share counts for each."""
    return sum(len(pages) - pages.count(GONE) for pages in tables)


class CountedPages(ABC):
    """How many sequences hold each page of a pool, and which pages are free or may be evicted."""

    def __init__(self, has_scratch: bool) -> None:
        self.count = 0
        self._holders = [1] if has_scratch else []  # SCRATCH is never handed out
        self._free: list[int] = []  # a heap: low pages go first, so that a CPU never touches the others
        self._evictable: OrderedDict[int, None] = OrderedDict()  # oldest first

    @property
    def available(self) -> int:
        return len(self._free) + len(self._evictable)

    def grow(self, count: int) -> None:
        while self.count < count:
            self._free.append(len(self._holders))
            self._holders.append(0)
            self.count += 1

    def hold(self, page: int) -> None:
        if page != GONE:
            self._holders[page] += 1
            self._evictable.pop(page, None)

    def drop(self, page: int) -> None:
        if page == GONE:
            return
        self._holders[page] -= 1
        if self._holders[page]:
            return
        if self._is_findable(page):
            self._evictable[page] = None
        else:
            heapq.heappush(self._free, page)

    @abstractmethod
    def _is_findable(self, page: int) -> bool:
        """Whether a later sequence could reuse the page's contents."""


class PageAllocator(CountedPages):
    """A page that several sequences hold is copied before one of them writes to it.

    A published page that nobody holds keeps its contents, until it is the oldest such and no page is free.
    """

    reuse_unit = 1  # a reused prefix is a multiple of this many tokens

    def __init__(self, size: int = WHOLE_SEQUENCE) -> None:
        super().__init__(has_scratch=size != WHOLE_SEQUENCE)
        self.size = size
        self._nodes: dict[int, Node] = {}
        self._roots: list[Node] = []
        self._copies: list[Copy] = []

    def lacking(self, table: PageTable, length: int) -> int:
        return max(-(-length // self.size) - len(table.pages), 0)

    def reserve(self, table: PageTable, stop: int) -> bool:
        """Give a sequence pages of its own for its positions up to `stop`. False if they ran out."""
        for index in range(table.length // self.size, (stop - 1) // self.size + 1):
            old = table.pages[index] if index < len(table.pages) else GONE
            if old != GONE and self._holders[old] == 1:
                continue
            if not self.available:
                return False
            table.pages[index : index + 1] = [self._take()]
            if old != GONE:
                self.drop(old)
                self._copies.append(Copy(old, table.pages[index], self.size))
        return True

    def fork(self, table: PageTable) -> PageTable:
        for page in table.pages:
            self.hold(page)
        return PageTable(list(table.pages), table.length)

    def release(self, table: PageTable) -> None:
        for page in reversed(table.pages):  # so that a sequence's end is evicted before its beginning
            self.drop(page)
        table.pages, table.length, table.depth, table.tip = [], 0, 0, None

    def release_before(self, table: PageTable, position: int) -> None:
        """Give back the pages that lie wholly before `position`."""
        index = max(position, 0) // self.size
        while index and table.pages[index := index - 1] != GONE:
            self.drop(table.pages[index])
            table.pages[index] = GONE

    def match(self, table: PageTable, tokens: list[int], salt: str) -> Copy:
        """Add the whole pages that `tokens` go on with to a table. Returns what else could be copied, to no target."""
        while True:
            node, count = closest(self._below(table), (salt, tuple(tokens[table.length : table.length + self.size])))
            if node is None or count < self.size:
                return Copy(node.page if node else GONE, GONE, count)
            self.hold(node.page)
            table.pages.append(node.page)
            table.length, table.depth, table.tip = table.length + count, table.depth + 1, node

    def copy_in(self, table: PageTable, rest: Copy) -> None:
        """Take what `match` has just found of one more page."""
        if rest.length and self.available:
            table.pages.append(self._take())
            table.length += rest.length
            self._copies.append(rest._replace(target=table.pages[-1]))

    def publish(self, table: PageTable, tokens: list[int], salt: str) -> None:
        """Let later sequences reuse the pages that hold `tokens`. Its holder may go on filling the last one."""
        tokens = tokens[: table.length]
        while own := tuple(tokens[table.depth * self.size : (table.depth + 1) * self.size]):
            node, count = closest(self._below(table), (salt, own))
            if node is None or count < len(own):
                if (page := table.pages[table.depth]) == GONE:
                    return
                self._unpublish(page)
                node = self._nodes[page] = Node((salt, own), page, self._below(table))
            if len(own) < self.size:
                return
            table.depth, table.tip = table.depth + 1, node

    def take_copies(self) -> list[Copy]:
        """What the device must copy, in this order, before its next step."""
        copies, self._copies = self._copies, []
        return copies

    def _below(self, table: PageTable) -> list[Node]:
        return self._roots if table.tip is None else table.tip.children

    def _ends(self, nodes: list[Node], length: int, tokens: list[int], salt: str) -> Iterator[tuple[int, Node]]:
        """The whole pages that `tokens` go on with after `length`, by where each ends."""
        while True:
            node, count = closest(nodes, (salt, tuple(tokens[length : length + self.size])))
            if node is None or count < self.size:
                return
            nodes, length = node.children, length + count
            yield length, node

    def _take(self) -> int:
        page = heapq.heappop(self._free) if self._free else self._evictable.popitem(last=False)[0]
        self._unpublish(page)
        self._holders[page] = 1
        return page

    def _is_findable(self, page: int) -> bool:
        return page in self._nodes

    def _unpublish(self, page: int) -> None:
        if node := self._nodes.pop(page, None):
            node.detach()
