"""The pages of a model with windowed layers beside global ones. They have a smaller pool of their own."""

import heapq

from optimum_gen.cache.pages import GONE, Copy, CountedPages, PageAllocator, PageTable


class WindowPages(CountedPages):
    """Who holds which page of the windowed layers' pool.

    Each page is the twin of one in the main pool: it has the same tokens, in the other layers. A twin that nobody
    holds keeps its contents, until it is the oldest such and no page is free.
    """

    def __init__(self) -> None:
        super().__init__(has_scratch=True)
        self.twins: dict[int, int] = {}  # by main page
        self._mains: dict[int, int] = {}  # by twin

    def take(self, main: int) -> int:
        """A new twin for a main page."""
        self.forget(main)
        if not self._free:
            self.forget(self._mains[next(iter(self._evictable))])
        twin = heapq.heappop(self._free)
        self._holders[twin] = 1
        self.twins[main], self._mains[twin] = twin, main
        return twin

    def forget(self, main: int) -> None:
        """A main page's tokens are gone, so nobody can find its twin again."""
        twin = self.twins.pop(main, None)
        if twin is None:
            return
        del self._mains[twin]
        if not self._holders[twin]:
            del self._evictable[twin]
            heapq.heappush(self._free, twin)

    def _is_findable(self, page: int) -> bool:
        return page in self._mains


class WindowedPageAllocator(PageAllocator):
    """A sequence holds all of its main pages, and the twins of only those that its window reaches.

    A prefix is reused up to the last point whose window still has its twins.
    """

    def __init__(self, size: int, window: int) -> None:
        super().__init__(size)
        self.window, self.windowed = window, WindowPages()

    def reserve(self, table: PageTable, stop: int) -> bool:
        if not super().reserve(table, stop):
            return False
        for index in range(table.length // self.size, (stop - 1) // self.size + 1):
            main = table.pages[index]
            old = table.window_pages[index] if index < len(table.window_pages) else GONE
            if old == self.windowed.twins.get(main):
                continue
            if not self.windowed.available:
                return False
            table.window_pages[index : index + 1] = [self.windowed.take(main)]
            if old != GONE:  # the main page was shared, and has been copied
                self.windowed.drop(old)
                self._copies.append(Copy(old, table.window_pages[index], self.size, is_windowed=True))
        return True

    def fork(self, table: PageTable) -> PageTable:
        child = super().fork(table)
        child.window_pages = list(table.window_pages)
        for twin in child.window_pages:
            self.windowed.hold(twin)
        return child

    def release(self, table: PageTable) -> None:
        for twin in table.window_pages:
            self.windowed.drop(twin)
        table.window_pages = []
        super().release(table)

    def slide(self, table: PageTable, position: int) -> None:
        """Give back the twins that neither the token at `position` nor any later one attends to."""
        index = self._first_seen(position)
        while index and table.window_pages[index - 1] != GONE:
            index -= 1
        for behind in range(index, self._first_seen(position)):
            self.windowed.drop(table.window_pages[behind])
            table.window_pages[behind] = GONE

    def match(self, table: PageTable, tokens: list[int], salt: str) -> Copy:
        twins, reusable, missing = self.windowed.twins, table.length, -1
        for length, node in self._ends(self._below(table), table.length, tokens, salt):
            if node.page not in twins:
                missing = length // self.size - 1
            elif missing < self._first_seen(length - 1):
                reusable = length
        held = len(table.pages)
        super().match(table, tokens[:reusable], salt)
        for main in table.pages[held:]:
            table.window_pages.append(twins.get(main, GONE))
            self.windowed.hold(table.window_pages[-1])
        # A prediction head runs the last reused token again, so its window is kept too.
        for index in range(self._first_seen(table.length - 1)):
            self.windowed.drop(table.window_pages[index])
            table.window_pages[index] = GONE
        rest = super().match(table, tokens[: table.length + self.size - 1], salt)
        return rest if rest.source in twins else Copy(GONE, GONE, 0)

    def copy_in(self, table: PageTable, rest: Copy) -> None:
        if not (rest.length and self.available and self.windowed.available):
            return
        source = self.windowed.twins[rest.source]
        super().copy_in(table, rest)
        table.window_pages.append(self.windowed.take(table.pages[-1]))
        self._copies.append(Copy(source, table.window_pages[-1], rest.length, is_windowed=True))
        self.slide(table, table.length - 1)

    def publish(self, table: PageTable, tokens: list[int], salt: str) -> None:
        """Where the tree has the same tokens in a page that has lost its twin, this sequence's page replaces it."""
        super().publish(table, tokens, salt)
        for length, node in self._ends(self._roots, 0, tokens[: table.length], salt):
            own = table.pages[length // self.size - 1]
            if node.page in self.windowed.twins or own not in self.windowed.twins:
                continue
            replaced = node.page
            self.hold(replaced)
            del self._nodes[replaced]
            self.drop(replaced)
            self._unpublish(own)
            node.page, self._nodes[own] = own, node

    def _first_seen(self, position: int) -> int:
        """The index of the first page that the token at `position` attends to."""
        return max(position + 1 - self.window, 0) // self.size

    def _take(self) -> int:
        page = super()._take()
        self.windowed.forget(page)
        return page

    def drop(self, page: int) -> None:
        super().drop(page)
        if not self._holders[page] and page not in self._nodes:
            self.windowed.forget(page)
