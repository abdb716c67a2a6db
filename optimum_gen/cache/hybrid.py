"""The pages of a model with recurrent layers. A sequence also has a state, which cannot be rewound or cut."""

from optimum_gen.cache.pages import GONE, Copy, PageAllocator, PageTable
from optimum_gen.cache.states import Move, States


class HybridPageAllocator(PageAllocator):
    """A prefix is reused only up to a page whose end has a snapshot of the state.

    A prompt leaves one at its last whole page, for itself and the next turn of its chat, and one where it parts from
    an earlier sequence, for all that begin alike.
    """

    def __init__(self, size: int, sequences: int, snapshots: int) -> None:
        super().__init__(size)
        self.states, self.reuse_unit = States(sequences, snapshots), size

    def reserve(self, table: PageTable, stop: int) -> bool:
        self.states.admit(table)
        return super().reserve(table, stop)

    def move(self, table: PageTable, start: int, stop: int, keeps: bool) -> Move:
        move = self.states.move(table, start, stop, keeps)
        if stop in table.cuts:
            self.states.snapshot(table)
        return move

    def fork(self, table: PageTable) -> PageTable:
        child = super().fork(table)
        self.states.fork(table, child)
        return child

    def release(self, table: PageTable) -> None:
        super().release(table)
        self.states.release(table)
        table.cuts = ()

    def match(self, table: PageTable, tokens: list[int], salt: str) -> Copy:
        ends = dict(self._ends(self._below(table), table.length, tokens, salt))
        table.cuts = (max(ends, default=0), len(tokens) - len(tokens) % self.size)
        if length := max((length for length, node in ends.items() if node in self.states), default=0):
            super().match(table, tokens[:length], salt)
            self.states.resume(table, ends[length])
        return Copy(GONE, GONE, 0)

    def publish(self, table: PageTable, tokens: list[int], salt: str) -> None:
        tokens = tokens[: max(table.snapshots, default=0)]
        super().publish(table, tokens, salt)
        self.states.publish(table, dict(self._ends(self._roots, 0, tokens, salt)))
