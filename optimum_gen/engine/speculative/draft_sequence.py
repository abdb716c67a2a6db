"""A sequence that runs ahead of itself, on tokens that may not be kept."""

from optimum_gen.cache.pages import PageTable
from optimum_gen.engine.batch import TokenResult
from optimum_gen.engine.sequence import Sequence


class DraftSequence(Sequence):
    """A throwaway copy of a sequence. The sampler gives each of its tokens the real one's settings and noise."""

    def __init__(self, sequence: Sequence, table: PageTable | None = None) -> None:
        vars(self).update(vars(sequence))
        self.table = table or sequence.table
        self.token_ids = list(sequence.token_ids)
        self._start = sequence.num_sampled
        self._constraint = sequence._constraint and sequence._constraint.fork()

    @property
    def new_tokens(self) -> list[int]:
        return self.token_ids[self._start :]

    def append(self, result: TokenResult) -> None:
        if self.finished:
            return
        is_fault = result.token < 0
        if not is_fault:
            self.token_ids.append(result.token)
        self.finished = is_fault or result.token in self._eos_ids
