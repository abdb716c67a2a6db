"""Carries out the scheduler's batches: pads their rows into a step's tensors, and runs the model on them."""

import array
import itertools
from collections.abc import Callable, Collection, Hashable

import torch
from torch import Tensor

from optimum_gen.cache.pool import Cache
from optimum_gen.decoding.picker import Picker, token_result
from optimum_gen.engine.buckets import Buckets, Shape
from optimum_gen.engine.programs import Programs, weakly
from optimum_gen.engine.request import UNREAD, Batch, Results
from optimum_gen.layers.step import build_step
from optimum_gen.model.decoder import Decoder

Columns = dict[str, list[int]]  # a program's inputs by name. They travel as one tensor
EXTRAS = {"prefill": ("slots", "last"), "score": ("slots", "targets"), "decode": ("sources",), "draft": ()}


class Runner:
    """Owns the cache, and a program per shape."""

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

    def adopt(self) -> None:
        """Honour tensors that were assigned into the cache."""
        if self.cache is not None and self.cache.adopt():
            self.programs.drop("a tensor was assigned into the cache")
            self.device.flush()

    def reserve(self, capacity: int) -> None:
        """Make the cache hold texts of `capacity` positions."""
        if capacity <= self.capacity:
            return
        if self.cache is None:
            self.cache = self.decoder.new_cache(self.slots, capacity).allocate()
        else:
            self.programs.drop(f"the cache grew to {capacity}")
            self.cache.grow(capacity)
        self.device.flush()

    def release(self) -> None:
        self.programs.drop("the cache was released")
        self.cache = None

    def run(self, batch: Batch) -> Results:
        """Rows that `batch` leaves out are filler, so an empty one warms its shape up."""
        shape = batch.shape
        self.reserve(shape.capacity)
        for source, target in batch.copies:
            self.copy_page(source, target)
        for work in batch.rows.values():
            if work.start == 0:
                self.clear_page(work.request.table.pages[0])
        if shape.kind == "score":
            details = self._launch(shape, self._score, self._columns(batch)).cpu().view(shape.rows, shape.width, -1)
            return {
                work.request: list(map(token_result, work.targets or [], details[row].tolist()))
                for row, work in batch.rows.items()
            }
        cells = {"cells": self.picker.cells(batch.picks)}
        if shape.kind != "draft":
            self._launch(shape, self._step, self._columns(batch) | cells)
        else:
            if not batch.column:
                self._launch(shape, self._check_drafts, self._columns(batch))
            self._launch("draft column", self._take_column, {"column": [batch.column]} | cells)
        return self.picker.pick(batch.picks) | (self.picker.read(batch.reads) if batch.reads else {})

    def clear_page(self, page: int) -> None:
        self._launch("page reset", self._clear_page, {"page": [page]})

    def copy_page(self, source: int, target: int) -> None:
        self._launch("page copy", self._copy_page, {"source": [source], "target": [target]})

    def _columns(self, batch: Batch) -> Columns:
        """Padding repeats a row's last token at its own position, so FP8 measurement sees only real values."""
        shape, picker = batch.shape, self.picker
        columns: Columns = {name: [] for name in ("tokens", "positions", "writes", "lengths", *EXTRAS[shape.kind])}
        for row in range(shape.rows):
            work = batch.rows.get(row)
            tokens, positions = (work.tokens, list(range(work.start, work.stop))) if work else ([], [])
            padding, is_unread = shape.width - len(tokens), tokens == [UNREAD]
            own = {
                "tokens": _padded([] if is_unread else tokens, shape.width),
                "positions": _padded(positions, shape.width),
                "writes": positions + [shape.capacity - 1] * padding,  # no text needs its last position
                "lengths": [work.length if work else 1],
                "slots": [work.request.table.pages[0] if work else row],
                "last": [row * shape.width + max(len(tokens) - 1, 0)],
                "targets": _padded(work.targets if work and work.targets else [], shape.width),
                "sources": [picker.cell(batch.picks[row], -1) if is_unread else picker.zero_cell],
            }
            for name, values in columns.items():
                values += own[name]
        if shape.kind == "prefill":
            columns["spread"] = _padded(list(range(shape.rows)), self.slots)
        return columns

    def _launch(self, key: Hashable, method: Callable[..., Tensor], columns: Columns) -> Tensor:
        capture = None
        if isinstance(key, Shape):
            capture = self.device.should_capture(key.decodes, key.rows * key.width)
            if key not in self.programs:
                self.device.expect_compilations(len(self.decoder.layers))
        packed = torch.frombuffer(array.array("q", itertools.chain(*columns.values())), dtype=torch.long)
        function, sizes = weakly(method, key), {name: len(values) for name, values in columns.items()}

        def unpacking(inputs: Tensor) -> Tensor:
            return function(dict(zip(sizes, inputs.split(list(sizes.values())), strict=True)))

        return self.programs.run(key, unpacking, packed, capture=capture)

    # What follows runs on the device, perhaps only once as Python: it may read tensors, but no host state.

    def _clear_page(self, _: str, inputs: dict[str, Tensor]) -> Tensor:
        assert self.cache is not None
        self.cache.clear_slot(inputs["page"])
        return inputs["page"]

    def _copy_page(self, _: str, inputs: dict[str, Tensor]) -> Tensor:
        assert self.cache is not None
        self.cache.copy_slot(inputs["source"], inputs["target"])
        return inputs["target"]

    def _forward(self, shape: Shape, inputs: dict[str, Tensor]) -> Tensor:
        assert self.cache is not None
        tokens, size = inputs["tokens"], (shape.rows, shape.width)
        if "sources" in inputs:  # one of the two is zero. A fault's code becomes zero too, until the host reads it
            tokens = torch.maximum(tokens, self.picker.history.index_select(0, inputs["sources"]))
        step = build_step(
            tokens.view(size),
            inputs["positions"].view(size),
            grid=self.cache.grid,
            prefix=shape.prefix,
            dtype=self.device.dtype,
            lengths=inputs["lengths"],
            write_positions=inputs["writes"].view(size),
            slots=inputs.get("slots"),
            logit_index=inputs.get("last"),
            causal=shape.causal,
        )
        return self.decoder(step, self.cache.buffers)

    def _step(self, shape: Shape, inputs: dict[str, Tensor]) -> Tensor:
        logits = self._forward(shape, inputs)
        if "spread" in inputs:  # to the sampler's own count of rows
            logits = logits.index_select(0, inputs["spread"])
        return self.picker.take_likeliest(logits, inputs["cells"])

    def _score(self, shape: Shape, inputs: dict[str, Tensor]) -> Tensor:
        return self.picker.describe(self._forward(shape, inputs), inputs["targets"])

    def _check_drafts(self, shape: Shape, inputs: dict[str, Tensor]) -> Tensor:
        logits = self._forward(shape, inputs).view(shape.rows, shape.width, -1)
        columns = torch.arange(shape.width, device=logits.device)
        self._draft_logits.index_copy_(1, columns, logits)
        return columns

    def _take_column(self, _: str, inputs: dict[str, Tensor]) -> Tensor:
        return self.picker.take_likeliest(self._draft_logits.index_select(1, inputs["column"])[:, 0], inputs["cells"])


def _padded(values: list[int], width: int) -> list[int]:
    return values + (values[-1:] or [0]) * (width - len(values))
