"""Picks tokens from the logits of a step that checks drafts, a column at a time."""

import torch
from torch import Tensor

from optimum_gen.decoding.guess import Guess, is_restricted
from optimum_gen.decoding.picker import Picker
from optimum_gen.engine.buckets import Buckets
from optimum_gen.engine.programs import weakly
from optimum_gen.engine.request import Batch, Results
from optimum_gen.engine.sequence import Sequence


class Checks:
    """Where no pick depends on those before it, all columns are picked at once, and the host waits only once."""

    def __init__(self, picker: Picker, buckets: Buckets) -> None:
        self._picker, where = picker, picker.device.torch_device
        size = max(buckets.draft_widths, default=0), picker.vocab_size
        self.logits = {rows: torch.zeros(rows, *size, device=where) for rows in buckets.row_rungs}
        self._ahead: Results = {}  # every column of the last step

    def pick(self, batch: Batch) -> Results:
        if not batch.column:
            self._ahead = self._pick_ahead(batch) if self._can_pick_ahead(batch) else {}
        if self._ahead:
            return {sequence: [self._ahead[sequence][batch.column]] for sequence in batch.picks.values()}
        self._pick_column(batch.picks, batch.shape.rows, batch.column)
        return self._picker.read(batch.reads) if batch.reads else {}

    def _can_pick_ahead(self, batch: Batch) -> bool:
        return (
            0 < len(batch.picks) == sum(batch.reads.values())
            and max(len(work.tokens) for work in batch.rows.values()) <= self._picker.device.read_interval
            and not any(
                is_restricted(each) or each.is_steered or each.params.repetition_penalty != 1.0
                for each in batch.picks.values()
            )
        )

    def _pick_ahead(self, batch: Batch) -> Results:
        guesses: dict[int, Sequence] = {row: Guess(sequence) for row, sequence in batch.picks.items()}
        for column in range(max(len(work.tokens) for work in batch.rows.values())):
            self._pick_column(guesses, batch.shape.rows, column)
            for guess in guesses.values():
                guess.picked += 1
        results = self._picker.read({guess: guess.unseen for guess in guesses.values()})
        return {batch.picks[row]: results[guess] for row, guess in guesses.items()}

    def _pick_column(self, picks: dict[int, Sequence], rows: int, column: int) -> None:
        inputs = torch.tensor([column, *self._picker.cells(picks, rows)])
        device = self._picker.device
        capture = None if device.builds_per_shape else device.captures  # a CPU's tape has a faster argmax than torch
        self._picker.programs.run(f"draft column for {rows}", weakly(self._take_column), inputs, capture=capture)
        self._picker.pick(picks, rows)

    # What follows runs on the device.

    def keep(self, logits: Tensor) -> Tensor:
        """`logits` are [rows, width, vocabulary]."""
        columns = torch.arange(logits.shape[1], device=logits.device)
        self.logits[len(logits)].index_copy_(1, columns, logits)
        return columns

    def _take_column(self, inputs: Tensor) -> Tensor:
        column, cells = inputs.split([1, len(inputs) - 1])
        return self._picker.take_likeliest(self.logits[len(cells)].index_select(1, column)[:, 0], cells)
