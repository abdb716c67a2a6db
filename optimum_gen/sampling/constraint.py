"""Follows one sequence through its grammar, and says which tokens may come next."""

import copy
import time
from collections.abc import Collection

from optimum_gen.sampling.escapes import EscapeDecoder
from optimum_gen.sampling.grammars import Grammar, gist
from optimum_gen.sampling.masks import set_bits

# llguidance's own limits count items, and miss the work of an ambiguous grammar, which grows with the text. So a text
# also has an allowance of CPU time. Each token adds to it, up to the reserve. Waiting for a busy machine costs nothing.
SECONDS_PER_TOKEN = 0.01
USUAL_VOCABULARY = 100_000  # a larger one earns more in proportion, since a mask walks through all of it
RESERVE_TOKENS = 30
MAX_CHARGE_TOKENS = 15  # for one mask, so that a pause of the garbage collector cannot fail a text


class Constraint:
    """The state of one sequence under a grammar.

    It sees only tokens that are final: drafts are checked a column at a time, and a preempted sequence keeps its
    tokens. So it never has to go back.
    """

    def __init__(self, grammar: Grammar, ends: Collection[int], unwanted: Collection[int]) -> None:
        """`ends` are allowed where the text is complete. `unwanted` are allowed nowhere else, even by the grammar."""
        self._grammar, self._ends, self._unwanted = grammar, ends, unwanted
        self._matcher = grammar.deep_copy()
        self._escapes = EscapeDecoder(self._matcher, grammar.token_bytes) if grammar.token_bytes else None
        self._taken = 0
        self._allowance = float(RESERVE_TOKENS)
        self.fault = ""  # why the text cannot go on

    def fork(self) -> "Constraint":
        """A copy, for tokens that may not be kept."""
        twin = copy.copy(self)
        twin._matcher = self._matcher.deep_copy()
        twin._escapes = self._escapes.copy(twin._matcher) if self._escapes else None
        return twin

    def fill(self, mask: memoryview, generated: list[int]) -> None:
        """Writes the mask of the token after `generated`.

        After a fault it allows nothing, so the device reports it to every rank alike.
        """
        seconds_per_token = SECONDS_PER_TOKEN * max(1, 8 * len(mask) / USUAL_VOCABULARY)
        if not self.fault and self._allowance < 0:
            self.fault = (
                f"its masks take more than {seconds_per_token * 1000:.0f} ms of CPU time a token, which holds up "
                "other texts. Make it less ambiguous."
            )
        if not self.fault:
            new, self._taken = generated[self._taken :], len(generated)
            started = time.thread_time()
            self._advance(mask, new)
            charge = min((time.thread_time() - started) / seconds_per_token, MAX_CHARGE_TOKENS)
            self._allowance = min(self._allowance + 1 - charge, RESERVE_TOKENS)
        if self.fault:
            mask[:] = bytes(len(mask))

    def _advance(self, mask: memoryview, new: list[int]) -> None:
        matcher, escapes = self._matcher, self._escapes
        fits = all(map(escapes.consume, new)) if escapes else not new or matcher.consume_tokens(new)
        bits = escapes.bitmask() if escapes and fits else matcher.compute_bitmask()
        if matcher.is_error() or not fits:
            self.fault = gist(matcher.get_error()) or "it has begun an escape that no allowed character has."
            self._grammar.is_spent = True
            return
        mask[:] = bits[: len(mask)]
        set_bits(mask, self._unwanted, allowed=False)
        if matcher.is_accepting():
            set_bits(mask, self._ends, allowed=True)
