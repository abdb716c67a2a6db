"""Applies logit_bias, presence_penalty and frequency_penalty.

They edit a step's logits ahead of the sampler, and outside its graph, so a batch without them pays nothing.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from optimum_gen.engine.programs import Programs, weakly
from optimum_gen.engine.sequence import Sequence
from optimum_gen.sampling import functions


class Penalties:
    """The tables of token counts and biases, and the programs that apply them.

    Each table has a row for each of the sampler's, and a last one for the rows that want neither.
    """

    def __init__(self, programs: Programs, logits: Mapping[int, Tensor], seen: Tensor, history: Tensor) -> None:
        self._programs = programs
        self._logits = logits  # by the number of rows
        self._seen = seen
        self._history = history
        self.counts = torch.zeros(seen.shape, dtype=torch.int32, device=seen.device)  # of generated tokens
        self.biases = torch.zeros(seen.shape, device=seen.device)
        self.idle_row = seen.shape[0] - 1
        self._vocab_size = seen.shape[1]

    def reset(self, sampler_row: int, generated: list[int], bias: Mapping[int, float]) -> None:
        counts = torch.tensor(generated, dtype=torch.long).bincount(minlength=self._vocab_size).int()
        biases = torch.zeros(self._vocab_size)
        biases[list(bias)] = torch.tensor(list(bias.values()))
        self._programs.run("count reset", weakly(self._reset), torch.tensor([sampler_row]), counts[None], biases[None])

    @contextmanager
    def applied(self, penalized: Mapping[int, Sequence], cells: list[int]) -> Iterator[None]:
        """Tokens are sampled inside this block. Then they are counted, and the logits are the model's own again."""
        rows = len(cells)
        sampler_rows = [self.idle_row] * rows
        numbers = [[1.0, 0.0, 0.0]] * rows  # the repetition, frequency and presence penalties that change nothing
        for row, sequence in penalized.items():
            params = sequence.params
            sampler_rows[row] = sequence.sampler_rows[0]
            repetition = functions.safe(params.repetition_penalty or 1.0)
            numbers[row] = [repetition, params.frequency_penalty, params.presence_penalty]
            if sequence.is_fresh:
                self.reset(sampler_rows[row], sequence.token_ids, params.logit_bias or {})
        inputs = torch.tensor(sampler_rows), torch.tensor(numbers, dtype=torch.float32)
        unpenalized = self._programs.run(f"penalties for {rows}", weakly(self._apply), *inputs)
        yield
        self._logits[rows].copy_(unpenalized)
        self._programs.run(f"counts for {rows}", weakly(self._count), torch.tensor([cells, sampler_rows]))

    # What follows runs on the device.

    def _reset(self, sampler_row: Tensor, counts: Tensor, biases: Tensor) -> Tensor:
        self.counts.index_copy_(0, sampler_row, counts)
        return self.biases.index_copy_(0, sampler_row, biases)

    def _apply(self, sampler_rows: Tensor, numbers: Tensor) -> Tensor:
        apply = (self._programs.device.kernels.sampling or functions).apply_penalties
        return apply(self._logits[len(numbers)], numbers, sampler_rows, self._seen, self.counts, self.biases)

    def _count(self, places: Tensor) -> Tensor:
        cells, sampler_rows = places
        tokens = self._history.index_select(0, cells)[:, None]
        if not self._programs.device.builds_per_shape:  # so it may write single items, and not only whole rows
            return self.counts.index_put_((sampler_rows[:, None], tokens.clamp(min=0)), (tokens >= 0).int(), True)
        is_picked = torch.arange(self._vocab_size, device=tokens.device) == tokens
        return self.counts.index_copy_(0, sampler_rows, self.counts.index_select(0, sampler_rows) + is_picked.int())
