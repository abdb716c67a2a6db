"""Turns sequences into tensors and back. It owns everything that lives on the device between steps."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from optimum_gen.decoder import Decoder
from optimum_gen.engine import noise, sampling
from optimum_gen.engine.buckets import Shape
from optimum_gen.engine.programs import Programs
from optimum_gen.engine.sequence import Chunk, Sequence, TokenResult
from optimum_gen.layers.kv_cache import Cache
from optimum_gen.layers.step import build_step


class Runner:
    """Each model step ends by picking the likeliest token. `sample` picks again for batches that want more.

    Picked tokens feed the next step on the device, and pile up in `history` until the host reads them.
    """

    def __init__(self, decoder: Decoder, slots: int, eos_ids: Collection[int]) -> None:
        self.decoder, self.device, self.slots = decoder, decoder.device, slots
        self.programs = Programs(self.device)
        self.cache: Cache | None = None
        where, vocab_size, depth = self.device.torch_device, decoder.vocab_size, self.device.read_interval
        self.tokens = torch.zeros(slots, dtype=torch.long, device=where)
        self.logits = torch.zeros(slots, vocab_size, device=where)
        self.seen = torch.zeros(slots, vocab_size, dtype=torch.bool, device=where)
        self.history = torch.zeros(depth, slots, dtype=torch.long, device=where)
        self.details = torch.zeros(depth, slots, sampling.description_width(vocab_size), device=where)
        self._token_ids = torch.arange(vocab_size, device=where)
        self._is_eos = self._membership(eos_ids).to(where)
        self._halves = noise.token_halves(vocab_size).to(where)
        self._pick, self._describe = self.device.compile(sampling.pick), self.device.compile(sampling.describe)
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
        self.cache = None

    def open_slot(self, slot: int, penalized: Collection[int] | None) -> None:
        """Wipe a slot for its next request. `penalized` is the prompt, if a repetition penalty applies."""
        self.programs.run("slot reset", self._clear_slot, torch.tensor([slot]))
        if penalized is not None:
            seen = self._membership(penalized)[None]
            self.programs.run("penalty reset", partial(self.seen.index_copy_, 0), torch.tensor([slot]), seen)

    def prefill(self, shape: Shape, chunks: Mapping[int, Chunk], picking: Collection[int], turn: int) -> None:
        """Read a chunk into each of these slots. Those in `picking` have reached their prompt's end."""
        row_of = {slot: row for row, slot in enumerate(chunks)}
        per_slot = [[row_of.get(slot, 0), slot in picking, turn] for slot in range(self.slots)]
        self._run(shape, self._prefill, *self._pad(shape, chunks), torch.tensor(per_slot).T)

    def score(self, shape: Shape, chunks: Mapping[int, Chunk]) -> list[list[TokenResult]]:
        """Read a chunk into each of these slots, and return how likely each chunk's targets are."""
        details = self._run(shape, self._score, *self._pad(shape, chunks)).cpu().view(shape.rows, shape.width, -1)
        return [
            [_token_result(token, values) for token, values in zip(chunk.targets or [], row, strict=False)]
            for chunk, row in zip(chunks.values(), details.tolist(), strict=True)
        ]

    def decode(self, shape: Shape, positions: Mapping[int, int], turn: int) -> None:
        """Feed each of these slots its last token, at the position given. The other rows write to scratch."""
        scratch = shape.capacity - 1
        per_slot = [[positions.get(slot, 0), positions.get(slot, scratch), turn] for slot in range(self.slots)]
        self._run(shape, self._decode, torch.tensor(per_slot).T)

    def sample(self, sequences: Mapping[int, Sequence], candidates: int, turn: int) -> None:
        """Replace the last step's tokens in these slots by ones picked with each sequence's settings."""
        settings = sampling.pack_settings(sequences, self.slots, self.decoder.vocab_size)
        capture = self.device.should_capture(self.slots, is_decode=True)
        function = partial(self._sample, candidates)
        self.programs.run(f"sampler over {candidates}", function, *settings, torch.tensor([turn]), capture=capture)

    def read(self, with_details: bool) -> list[list[TokenResult]]:
        """The tokens of each turn, by slot. The host waits for the device here."""
        tokens = self.history.cpu().tolist()
        if not with_details:
            return [[TokenResult(token) for token in turn] for turn in tokens]
        turns = zip(tokens, self.details.cpu().tolist(), strict=True)
        return [list(map(_token_result, turn, details)) for turn, details in turns]

    def _run(self, shape: Shape, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        if shape not in self.programs:
            self.device.expect_compilations(len(self.decoder.layers))
        capture = self.device.should_capture(shape.rows * shape.width, is_decode=shape.kind == "decode")
        return self.programs.run(shape, partial(function, shape), *(x.contiguous() for x in inputs), capture=capture)

    def _membership(self, tokens: Collection[int]) -> Tensor:
        flags = torch.zeros(self.decoder.vocab_size, dtype=torch.bool)
        flags[[token for token in tokens if 0 <= token < len(flags)]] = True
        return flags

    @staticmethod
    def _pad(shape: Shape, chunks: Mapping[int, Chunk]) -> tuple[Tensor, Tensor]:
        """Padding repeats a row's last token at its own position, so FP8 measurement sees only real values."""
        per_token, per_row = [], []
        for row, (slot, chunk) in enumerate(chunks.items()):
            positions, padding = list(range(chunk.span.start, chunk.span.stop)), shape.width - len(chunk.tokens)
            columns = [
                values + values[-1:] * padding for values in (chunk.tokens, positions, chunk.targets or chunk.tokens)
            ]
            per_token.append([*columns, positions + [shape.capacity - 1] * padding])
            per_row.append([slot, chunk.length, row * shape.width + len(positions) - 1])
        return torch.tensor(per_token).transpose(0, 1), torch.tensor(per_row).T

    # What follows runs on the device, perhaps only once as Python: it may read tensors, but no host state.

    def _clear_slot(self, slot: Tensor) -> Tensor:
        assert self.cache is not None
        self.cache.clear_slot(slot)
        return slot

    def _forward(self, shape: Shape, tokens: Tensor, positions: Tensor, **fields: Any) -> Tensor:
        assert self.cache is not None
        grid, dtype = self.cache.grid, self.device.dtype
        step = build_step(tokens, positions, grid=grid, prefix=shape.prefix, dtype=dtype, causal=shape.causal, **fields)
        return self.decoder(step, self.cache.buffers)

    def _read_chunks(self, shape: Shape, per_token: Tensor, per_row: Tensor) -> Tensor:
        (tokens, positions, _, writes), (slots, lengths, last) = per_token, per_row
        wanted = None if shape.kind == "score" else last
        return self._forward(
            shape, tokens, positions, lengths=lengths, write_positions=writes, slots=slots, logit_index=wanted
        )

    def _prefill(self, shape: Shape, per_token: Tensor, per_row: Tensor, per_slot: Tensor) -> Tensor:
        rows, picking, turn = per_slot
        self.logits.copy_(self._read_chunks(shape, per_token, per_row).index_select(0, rows))
        return self._keep(torch.where(picking > 0, self.logits.argmax(-1), self.tokens), turn[:1])

    def _score(self, shape: Shape, per_token: Tensor, per_row: Tensor) -> Tensor:
        return self._describe(self._read_chunks(shape, per_token, per_row), per_token[2].flatten())

    def _decode(self, shape: Shape, per_slot: Tensor) -> Tensor:
        positions, writes, turn = per_slot
        logits = self._forward(
            shape, self.tokens[:, None], positions[:, None], lengths=positions + 1, write_positions=writes[:, None]
        )
        self.logits.copy_(logits)
        return self._keep(logits.argmax(-1), turn[:1])

    def _sample(self, candidates: int, numbers: Tensor, integers: Tensor, turn: Tensor) -> Tensor:
        settings = sampling.Settings.unpack(numbers, integers)
        picked = self._pick(self.logits, settings, self.seen, self._is_eos, self._halves, candidates)
        tokens = torch.where(settings.is_live[:, 0], picked, self.tokens)
        # Every rank has the same logits, but sums on different cards may round differently.
        self.decoder.group.broadcast(tokens)
        self.seen.copy_(self.seen | ((self._token_ids == tokens[:, None]) & settings.is_live))
        self.details.index_copy_(0, turn, self._describe(self.logits, tokens)[None])
        return self._keep(tokens, turn)

    def _keep(self, tokens: Tensor, turn: Tensor) -> Tensor:
        self.tokens.copy_(tokens)
        self.history.index_copy_(0, turn, tokens[None])
        return tokens


def _token_result(token: int, details: list[float]) -> TokenResult:
    """The host's side of `sampling.describe`."""
    logprob, is_greedy, *best = details
    ids, logprobs = best[: len(best) // 2], best[len(best) // 2 :]
    return TokenResult(token, logprob, tuple(zip(map(int, ids), logprobs, strict=True)), bool(is_greedy))
