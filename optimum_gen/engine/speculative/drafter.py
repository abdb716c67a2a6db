"""Puts a proposer's drafts into a step, and follows each row until it leaves its draft."""

from optimum_gen.engine.batch import Batch, Work
from optimum_gen.engine.sequence import Sequence
from optimum_gen.engine.shapes import Shapes
from optimum_gen.engine.speculative.prompt_lookup import LookupProposer
from optimum_gen.engine.speculative.proposer import Drafts, Proposer
from optimum_gen.engine.state import RequestState


class Drafter:
    """One model step gives logits for a row's last token and for each draft token. They are used a column at a time."""

    def __init__(self, step_overhead: int = 0, proposer: Proposer | None = None) -> None:
        self.drafted = self.accepted = 0  # tokens, ever
        self.proposer = proposer or LookupProposer(step_overhead)

    def propose(self, sequences: list[Sequence], shapes: Shapes, capacity: int) -> tuple[int, list[Work]]:
        """The next decode step's query length and rows: with drafts, unless a plain step promises more."""
        query_len, drafts = 1, Drafts()
        if shapes.draft_tokens and sequences and not any(sequence.is_beam for sequence in sequences):
            limit = min(capacity - 1, shapes.trained_length or capacity)
            rooms = {
                each: max(min(shapes.draft_tokens, min(each.max_length - 1, limit) - each.length), 0)
                for each in sequences
            }
            query_len, drafts = self.proposer.propose(rooms, shapes, capacity)
        self.drafted += sum(map(len, drafts.values()))
        return query_len, [sequence.next_work(drafts.get(sequence, [])) for sequence in sequences]

    def still_agreeing(self, batch: Batch) -> dict[int, Work]:
        """The rows whose newest token is the drafted one, so that the next column's logits are theirs already."""
        if self.proposer.has_withdrawn:
            return {}
        agreeing: dict[int, Work] = {}
        for row, sequence in batch.picks.items():
            work = batch.rows[row]
            if batch.column + 1 < len(work.tokens) and not sequence.finished:
                is_kept = work.tokens[batch.column + 1] == sequence.token_ids[-1]
                self.proposer.judge(sequence, is_kept)
                if is_kept:
                    agreeing[row] = work
        self.accepted += len(agreeing)
        return agreeing

    def forget(self, request: RequestState) -> None:
        self.proposer.forget(request)
