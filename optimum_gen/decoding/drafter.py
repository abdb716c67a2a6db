"""Decides when the batch speculates, and follows each row until it leaves its draft."""

from optimum_gen.decoding.speculation import PromptLookup, best_width
from optimum_gen.engine.buckets import Buckets
from optimum_gen.engine.request import Batch, Request, Work
from optimum_gen.engine.sequence import Sequence


class Drafter:
    """One model step gives logits for a row's last token and for each draft token. They are used a column at a time."""

    def __init__(self, step_overhead: int = 0) -> None:
        self.drafted = self.accepted = 0  # tokens, ever
        self._step_overhead = step_overhead
        self._lookups: dict[Request, PromptLookup] = {}

    def propose(self, sequences: list[Sequence], buckets: Buckets, capacity: int) -> tuple[int, list[Work]]:
        """The next decode step's width and rows: with drafts, unless a plain step promises more."""
        if not buckets.draft_tokens or any(sequence.is_beam for sequence in sequences):
            return 1, [sequence.next_work([]) for sequence in sequences]
        drafts = []
        for sequence in sequences:
            if sequence not in self._lookups:
                self._lookups[sequence] = PromptLookup(sequence.prompt)
            room = min(sequence.max_length - 1, capacity - 1, buckets.trained_length or capacity) - sequence.length
            drafts.append(self._lookups[sequence].draft(sequence.token_ids, max(min(buckets.draft_tokens, room), 0)))
        width = best_width(drafts, buckets.draft_widths, buckets.row_rung(len(drafts)), self._step_overhead)
        works = [each.next_work(draft.tokens[: width - 1]) for each, draft in zip(sequences, drafts, strict=True)]
        self.drafted += sum(len(work.tokens) - 1 for work in works)
        return width, works

    def still_agreeing(self, batch: Batch) -> dict[int, Work]:
        """The rows whose newest token is the drafted one, so that the next column's logits are theirs already."""
        agreeing = {
            row: batch.rows[row]
            for row, sequence in batch.picks.items()
            if batch.rows[row].tokens[batch.column + 1 :][:1] == sequence.token_ids[-1:] and not sequence.finished
        }
        self.accepted += len(agreeing)
        return agreeing

    def forget(self, request: Request) -> None:
        self._lookups.pop(request, None)
