"""The verifier of drafts: it samples from the logits of a draft step, a column at a time."""

import torch
from torch import Tensor

from optimum_gen.engine.batch import Batch, Results
from optimum_gen.engine.programs import weakly
from optimum_gen.engine.sampler import Sampler
from optimum_gen.engine.sequence import Sequence
from optimum_gen.engine.shapes import Shapes
from optimum_gen.engine.speculative.draft_sequence import DraftSequence


class Verifier:
    """Samples the model's own token behind each draft token.

    Where no token depends on those before it, all columns are sampled at once, and the host waits only once.
    """

    def __init__(self, sampler: Sampler, shapes: Shapes) -> None:
        self._sampler = sampler
        where = sampler.device.torch_device
        size = max(shapes.draft_query_lens, default=0), sampler.vocab_size
        # Each column is written before it is read, so a CPU need not touch the memory of rungs that never draft.
        new = torch.empty if sampler.device.name == "cpu" else torch.zeros
        self.logits = {rows: new(rows, *size, device=where) for rows in shapes.row_rungs}
        self._ahead: Results = {}  # every column of the last step

    def pick(self, batch: Batch) -> Results:
        if not batch.column:
            self._ahead = self._pick_ahead(batch) if self._can_pick_ahead(batch) else {}
        if self._ahead:
            return {sequence: [self._ahead[sequence][batch.column]] for sequence in batch.picks.values()}
        self._pick_column(batch.picks, batch.shape.rows, batch.column)
        return self._sampler.collect(batch)

    def _can_pick_ahead(self, batch: Batch) -> bool:
        return (
            0 < len(batch.picks) == sum(batch.reads.values())
            and max(len(work.tokens) for work in batch.rows.values()) <= self._sampler.device.read_interval
            and not any(
                each.is_restricted or each.has_penalties or each.params.repetition_penalty != 1.0
                for each in batch.picks.values()
            )
        )

    def _pick_ahead(self, batch: Batch) -> Results:
        drafts: dict[int, Sequence] = {row: DraftSequence(sequence) for row, sequence in batch.picks.items()}
        for column in range(max(len(work.tokens) for work in batch.rows.values())):
            self._pick_column(drafts, batch.shape.rows, column)
            for draft in drafts.values():
                draft.num_sampled += 1
        results = self._sampler.read({draft: draft.num_pending for draft in drafts.values()})
        return {batch.picks[row]: results[draft] for row, draft in drafts.items()}

    def _pick_column(self, picks: dict[int, Sequence], rows: int, column: int) -> None:
        inputs = torch.tensor([column, *self._sampler.cells(picks, rows)])
        device = self._sampler.device
        capture = None if device.builds_per_shape else device.captures  # a CPU's graph has a faster argmax than torch
        self._sampler.programs.run(f"draft column for {rows}", weakly(self._take_column), inputs, capture=capture)
        self._sampler.pick(picks, rows)

    # What follows runs on the device.

    def keep(self, logits: Tensor) -> Tensor:
        """`logits` are [rows, query length, vocabulary]."""
        columns = torch.arange(logits.shape[1], device=logits.device)
        self.logits[len(logits)].index_copy_(1, columns, logits)
        return columns

    def _take_column(self, inputs: Tensor) -> Tensor:
        column, cells = inputs.split([1, len(inputs) - 1])
        return self._sampler.take_likeliest(self.logits[len(cells)].index_select(1, column)[:, 0], cells)
