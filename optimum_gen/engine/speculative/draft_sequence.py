"""A text that runs ahead of itself, on tokens that may not be kept."""

from optimum_gen.cache.pages import PageTable
from optimum_gen.engine.sequence import Sequence
from optimum_gen.engine.state import TokenResult


class DraftSequence(Sequence):
    """A picker treats it as the text itself, so each of its tokens gets the settings and the noise of the real one."""

    def __init__(self, text: Sequence, table: PageTable | None = None) -> None:
        vars(self).update(vars(text))
        self.table, self.token_ids, self._start = table or text.table, list(text.token_ids), text.num_sampled
        self._constraint = text._constraint and text._constraint.fork()

    @property
    def new_tokens(self) -> list[int]:
        return self.token_ids[self._start :]

    def accept(self, result: TokenResult) -> None:
        if not self.finished:
            self.token_ids += [result.token] * (result.token >= 0)
            self.finished = result.token < 0 or result.token in self._eos_ids


def is_restricted(text: Sequence) -> bool:
    """Whether the host must see each token to say which may follow."""
    return text.is_constrained or text._bans.depend_on_text
