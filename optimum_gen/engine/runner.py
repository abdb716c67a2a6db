"""Pads the host's chunks into a step's tensors, and runs the model on them."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from optimum_gen.decoder import Decoder
from optimum_gen.engine.buckets import Buckets, Shape, Span
from optimum_gen.engine.picker import Picker, token_result
from optimum_gen.engine.programs import Programs, weakly
from optimum_gen.engine.sequence import Chunk, TokenResult
from optimum_gen.layers.kv_cache import Cache
from optimum_gen.layers.step import build_step

FILLER = Chunk(Span(0, 0), [], 1)  # a row of nothing but padding


class Runner:
    """Owns the cache, and a program per shape. `turn` says where in the picker's history a step's tokens go."""

    def __init__(self, decoder: Decoder, buckets: Buckets, eos_ids: Collection[int]) -> None:
        self.decoder, self.device, self.slots = decoder, decoder.device, buckets.slots
        self.programs = Programs(self.device)
        self.picker = Picker(self.programs, decoder.group, self.slots, decoder.vocab_size, eos_ids)
        self.cache: Cache | None = None
        columns = max(buckets.draft_widths, default=0)
        self._draft_logits = torch.zeros(self.slots, columns, decoder.vocab_size, device=self.device.torch_device)
        self.device.flush()

    @property
    def capacity(self) -> int:
        return 0 if self.cache is None else self.cache.grid.capacity

    def reserve(self, capacity: int) -> None:
        """Honour tensors assigned into the cache, then make it hold at least `capacity` positions."""
        if self.cache is None:
            self.cache = self.decoder.new_cache(self.slots, capacity).allocate()
        elif self.cache.adopt():
            self.programs.drop("a tensor was assigned into the cache")
        elif capacity <= self.capacity:
            return
        if capacity > self.capacity:
            self.programs.drop(f"the cache grew to {capacity}")
            self.cache.grow(capacity)
        self.device.flush()

    def release(self) -> None:
        self.programs.drop("the cache was released")
        self.cache = None

    def clear_slot(self, slot: int) -> None:
        self.programs.run("slot reset", weakly(self._clear_slot), torch.tensor([slot]))

    def copy_slot(self, source: int, target: int) -> None:
        self.programs.run("slot copy", weakly(self._copy_slot), torch.tensor([source]), torch.tensor([target]))

    def prefill(self, shape: Shape, chunks: Mapping[int, Chunk], picking: Collection[int], turn: int) -> None:
        """Read a chunk into each of these slots. Those in `picking` have reached their prompt's end."""
        row_of = {slot: row for row, slot in enumerate(chunks)}
        per_slot = [[row_of.get(slot, 0), slot in picking, turn] for slot in range(self.slots)]
        self._run(shape, self._prefill, *_pad(shape, chunks), torch.tensor(per_slot).T)

    def score(self, shape: Shape, chunks: Mapping[int, Chunk]) -> list[list[TokenResult]]:
        """Read a chunk into each of these slots, and return how likely each chunk's targets are."""
        details = self._run(shape, self._score, *_pad(shape, chunks)).cpu().view(shape.rows, shape.width, -1)
        return [
            [token_result(token, values) for token, values in zip(chunk.targets or [], row, strict=False)]
            for chunk, row in zip(chunks.values(), details.tolist(), strict=True)
        ]

    def decode(self, shape: Shape, positions: Mapping[int, int], turn: int) -> None:
        """Feed each of these slots its last token, at the position given. The other rows write to scratch."""
        scratch = shape.capacity - 1
        per_slot = [[positions.get(slot, 0), positions.get(slot, scratch), turn] for slot in range(self.slots)]
        self._run(shape, self._decode, torch.tensor(per_slot).T)

    def check_drafts(self, shape: Shape, chunks: Mapping[int, Chunk]) -> None:
        """Read each slot's last token and its draft, and keep the logits of every column for `pick_column`."""
        self._run(
            shape, self._check_drafts, *_pad(shape, {slot: chunks.get(slot, FILLER) for slot in range(self.slots)})
        )

    def pick_column(self, column: int, picking: Collection[int], turn: int) -> None:
        per_slot = torch.tensor([[column, slot in picking, turn] for slot in range(self.slots)]).T.contiguous()
        self.programs.run("draft column", weakly(self._pick_column), per_slot)

    def _run(self, shape: Shape, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        if shape not in self.programs:
            self.device.expect_compilations(len(self.decoder.layers))
        capture = self.device.should_capture(shape.kind in ("decode", "draft"), shape.rows * shape.width)
        return self.programs.run(shape, weakly(function, shape), *(x.contiguous() for x in inputs), capture=capture)

    # What follows runs on the device, perhaps only once as Python: it may read tensors, but no host state.

    def _clear_slot(self, slot: Tensor) -> Tensor:
        assert self.cache is not None
        self.cache.clear_slot(slot)
        return slot

    def _copy_slot(self, source: Tensor, target: Tensor) -> Tensor:
        assert self.cache is not None
        self.cache.copy_slot(source, target)
        return target

    def _forward(self, shape: Shape, tokens: Tensor, positions: Tensor, **fields: Any) -> Tensor:
        assert self.cache is not None
        grid, dtype = self.cache.grid, self.device.dtype
        step = build_step(tokens, positions, grid=grid, prefix=shape.prefix, dtype=dtype, causal=shape.causal, **fields)
        return self.decoder(step, self.cache.buffers)

    def _read_chunks(self, shape: Shape, per_token: Tensor, per_row: Tensor) -> Tensor:
        (tokens, positions, _, writes), (slots, lengths, last) = per_token, per_row
        rows = None if shape.kind == "draft" else slots
        wanted = last if shape.kind == "prefill" else None
        return self._forward(
            shape, tokens, positions, lengths=lengths, write_positions=writes, slots=rows, logit_index=wanted
        )

    def _prefill(self, shape: Shape, per_token: Tensor, per_row: Tensor, per_slot: Tensor) -> Tensor:
        rows, picking, turn = per_slot
        logits = self._read_chunks(shape, per_token, per_row).index_select(0, rows)
        return self.picker.take_likeliest(logits, turn[:1], picking)

    def _score(self, shape: Shape, per_token: Tensor, per_row: Tensor) -> Tensor:
        return self.picker.describe(self._read_chunks(shape, per_token, per_row), per_token[2].flatten())

    def _decode(self, shape: Shape, per_slot: Tensor) -> Tensor:
        (positions, writes, turn), tokens = per_slot, self.picker.tokens[:, None]
        logits = self._forward(
            shape, tokens, positions[:, None], lengths=positions + 1, write_positions=writes[:, None]
        )
        return self.picker.take_likeliest(logits, turn[:1])

    def _check_drafts(self, shape: Shape, per_token: Tensor, per_row: Tensor) -> Tensor:
        logits = self._read_chunks(shape, per_token, per_row).view(shape.rows, shape.width, -1)
        columns = torch.arange(shape.width, device=logits.device)
        self._draft_logits.index_copy_(1, columns, logits)
        return columns

    def _pick_column(self, per_slot: Tensor) -> Tensor:
        column, picking, turn = per_slot
        return self.picker.take_likeliest(self._draft_logits.index_select(1, column[:1])[:, 0], turn[:1], picking)


def _pad(shape: Shape, chunks: Mapping[int, Chunk]) -> tuple[Tensor, Tensor]:
    """Per token: tokens, positions, targets and write positions. Per row: slot, length and the last real token.

    Padding repeats a row's last token at its own position, so FP8 measurement sees only real values.
    """
    per_token, per_row = [], []
    for row, (slot, chunk) in enumerate(chunks.items()):
        positions, padding = list(range(chunk.span.start, chunk.span.stop)), shape.width - len(chunk.tokens)
        columns = [
            values + (values[-1:] or [0]) * padding
            for values in (chunk.tokens, positions, chunk.targets or chunk.tokens)
        ]
        per_token.append([*columns, positions + [shape.capacity - 1] * padding])
        per_row.append([slot, chunk.length, row * shape.width + max(len(positions) - 1, 0)])
    return torch.tensor(per_token).transpose(0, 1), torch.tensor(per_row).T
