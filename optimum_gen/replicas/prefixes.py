"""The driver's guess at which replica holds which prefix. A wrong guess costs time, and never changes an answer."""

from collections import OrderedDict


def blocks_of(tokens: list[int], scope: object, size: int) -> list[int]:
    """A hash for each whole block of tokens, which covers the blocks before it too."""
    blocks, last = [], hash(scope)
    for start in range(0, len(tokens) - size + 1, size):
        blocks.append(last := hash((last, *tokens[start : start + size])))
    return blocks


class PrefixIndex:
    """Sets of replicas are bit masks. Each replica keeps the blocks that it was sent last, as its cache does."""

    def __init__(self, replicas: int) -> None:
        self._holders: dict[int, int] = {}
        self._held = [OrderedDict[int, None]() for _ in range(replicas)]

    def longest(self, blocks: list[int], among: int) -> int:
        """Those of `among` that hold the most leading blocks, which is all of them if none holds the first."""
        for block in blocks:
            if not (holders := self._holders.get(block, 0) & among):
                break
            among = holders
        return among

    def note(self, replica: int, blocks: list[int], room: int) -> None:
        held = self._held[replica]
        for block in reversed(blocks):  # so that a sequence's end is dropped before its start
            held[block] = None
            held.move_to_end(block)
            self._holders[block] = self._holders.get(block, 0) | 1 << replica
        while len(held) > room:
            block, _ = held.popitem(last=False)
            if others := self._holders.pop(block) & ~(1 << replica):
                self._holders[block] = others

    def forget(self, replica: int) -> None:
        self.note(replica, [], room=0)
