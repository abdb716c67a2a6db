"""Follows one text through its grammar, and says which tokens may come next, a bit each."""

from collections.abc import Collection, Iterable

from llguidance import LLMatcher

from optimum_gen.decoding.grammars import gist

WORD_BITS = 32


def mask_bytes(vocab_size: int) -> int:
    return -(-vocab_size // WORD_BITS) * WORD_BITS // 8


def set_bits(mask: memoryview, tokens: Iterable[int], allowed: bool) -> None:
    for token in tokens:
        byte, bit = divmod(token, 8)
        if 0 <= byte < len(mask):
            mask[byte] = mask[byte] & ~(1 << bit) | allowed << bit


class Constraint:
    """It sees only tokens that are final: drafts are checked a column at a time, and a text that is set aside keeps
    its tokens. So it never has to go back.
    """

    def __init__(self, start: LLMatcher, ends: Collection[int], unwanted: Collection[int]) -> None:
        """`ends` are allowed where the text is complete. `unwanted` are allowed nowhere else, even by the grammar."""
        self._matcher, self._ends, self._unwanted = start.deep_copy(), ends, unwanted
        self._taken = 0

    @property
    def fault(self) -> str:
        return gist(self._matcher.get_error())

    def fork(self) -> "Constraint":
        """A copy, for tokens that may not be kept."""
        twin = Constraint(self._matcher, self._ends, self._unwanted)
        twin._taken = self._taken
        return twin

    def fill(self, mask: memoryview, generated: list[int]) -> None:
        """After a fault it allows nothing, so the device reports it to every rank alike."""
        matcher = self._matcher
        if new := generated[self._taken :]:
            matcher.consume_tokens(new)
        self._taken = len(generated)
        bits = matcher.compute_bitmask()
        if matcher.is_error():
            mask[:] = bytes(len(mask))
            return
        mask[:] = bits[: len(mask)]
        set_bits(mask, self._unwanted, allowed=False)
        if matcher.is_accepting():
            set_bits(mask, self._ends, allowed=True)
