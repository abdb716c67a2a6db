"""Carries out the scheduler's batches: keeps the cache in order, and runs the model on each."""

import array
import functools
import itertools
from collections.abc import Callable, Collection, Hashable, Iterable
from typing import Protocol

import torch
from torch import Tensor

from optimum_gen.cache.pages import SCRATCH
from optimum_gen.cache.pool import Cache
from optimum_gen.cache.states import is_worth_advancing_all
from optimum_gen.engine.batch import Batch, Results, Work
from optimum_gen.engine.columns import (
    adapter_columns,
    attention_columns,
    last_column,
    state_columns,
    state_owner_column,
    token_columns,
)
from optimum_gen.engine.programs import Programs, weakly
from optimum_gen.engine.sampler import Sampler, token_result
from optimum_gen.engine.shapes import ProgramList, Shape, Shapes
from optimum_gen.engine.shapes.program_list import PAGE_COPY, PAGE_RESET
from optimum_gen.engine.speculative.verifier import Verifier
from optimum_gen.layers.backends import BACKENDS, Columns, Layout
from optimum_gen.layers.step import StateRows, Step
from optimum_gen.model.decoder import Decoder


class HiddenStateHook(Protocol):
    """Runs within each of the model's steps, on its last states."""

    def extra_columns(self, batch: Batch) -> Columns: ...
    def on_hidden_states(self, step: Step, inputs: dict[str, Tensor], states: Tensor) -> None: ...


class Runner:
    """The model runner. It owns the KV cache, and a program for each shape."""

    def __init__(
        self, decoder: Decoder, shapes: Shapes, eos_ids: Collection[int], programs: Programs | None = None
    ) -> None:
        """A proposer's runner is given its `programs`. It checks no drafts: it picks after a row's last token only."""
        self.decoder, self.device, self.shapes = decoder, decoder.device, shapes
        self.programs = programs or Programs(self.device)
        self.sampler = Sampler(self.programs, decoder.group, shapes.row_rungs, decoder.vocab_size, eos_ids)
        self.hook: HiddenStateHook | None = None
        self.cache: Cache | None = None
        self.capacity = 0  # the longest sequence that it holds
        self.verifier = None if programs else Verifier(self.sampler, shapes)
        self.device.flush()

    def adopt(self) -> None:
        """Honour tensors that were assigned into the cache."""
        if self.cache is not None and self.shapes.has_slots and self.cache.adopt():
            self.capacity = self.cache.grid.page_size
            self.programs.drop("a tensor was assigned into the cache")
            self.device.flush()

    def reserve(self, capacity: int) -> None:
        """Make the cache hold sequences of `capacity` positions."""
        if capacity <= self.capacity:
            return
        shapes = self.shapes
        pages, size = shapes.allocation(capacity)
        if self.cache is None:
            self.cache = self.decoder.new_cache(pages, size, shapes.states)
            # Every page is cleared before its first use, so a CPU need not touch the memory of the others.
            self.cache.is_lazy = self.device.name == "cpu" and not shapes.has_slots
            self.cache.allocate()
        else:
            self.programs.drop(f"the cache grew to {capacity}")
            self.cache.grow(size, pages)
        self.capacity = capacity
        self.device.flush()

    def release(self) -> None:
        self.programs.drop("the cache was released")
        self.cache, self.capacity = None, 0

    def run(self, batch: Batch, before: Callable[[Batch], None] | None = None) -> Results:
        """Run one step. Rows that `batch` leaves out are filler.

        `before` is called once the pages are ready, if the model is to run.
        """
        shape = batch.shape
        self.reserve(shape.capacity)
        if not batch.column:
            self.prepare_pages(batch)
            self._prepare_states(batch)
            if before is not None:
                before(batch)
        if shape.kind == "score":
            details = self._launch(shape, self._score, self._columns(batch)).cpu().view(shape.rows, shape.query_len, -1)
            scores: Results = {
                work.request: list(map(token_result, work.targets or [], details[row].tolist()))
                for row, work in batch.rows.items()
            }
            return scores | self.sampler.collect(batch)
        rows = self.shapes.row_rung(shape.rows)
        if shape.kind == "draft" and self.verifier:
            if not batch.column:
                self._launch(shape, self._check_drafts, self._columns(batch))
            return self.verifier.pick(batch)
        columns = self._columns(batch)
        if shape.kind == "draft":
            columns |= last_column(batch)
        columns["cells"] = self.sampler.cells(batch.picks, rows)
        self._launch(shape, self._step, columns)
        return self.sampler.pick(batch.picks, rows) | self.sampler.collect(batch)

    def warm_up_page_work(self, names: Iterable[str]) -> None:
        """Run each of these programs on the first page."""
        for name in names:
            if name == PAGE_COPY:
                self.copy_page(0, 0)
            else:
                self.clear_page(0)

    def warm_up_step(self, shape: Shape) -> None:
        """Run a step of this shape on filler."""
        self.run(Batch(shape, {}, {}, {}, []))

    def warm_up_sampler(self, programs: ProgramList) -> None:
        self.sampler.warm_up(programs.sampler_rows, programs.samplers, programs.beam_candidates)

    def recompute_token(self, work: Work) -> None:
        """Run one token whose keys are in shared pages, for the hook's sake. It writes nothing there."""
        shape = self.shapes.decode_shape(work.stop, self.capacity, listed=self.shapes.pages_for(work.stop))
        unused = {"writes": [SCRATCH] * shape.rows, "cells": self.sampler.cells({}, shape.rows)}
        self._launch(shape, self._step, self._columns(Batch(shape, {0: work}, {}, {}, [])) | unused)

    def last_logits(self, batch: Batch) -> Tensor:
        """The logits of the batch that ran last, by row and on the host."""
        rows = self.shapes.row_rung(batch.shape.rows)
        if batch.shape.kind == "draft" and self.verifier:
            return self.verifier.logits[rows].cpu()[:, batch.column].clone()
        return self.sampler.logits[rows].to("cpu", copy=True)

    def clear_page(self, page: int, start: int = 0) -> None:
        self._launch(PAGE_RESET, self._clear_page, {"page": [page], "start": [start]})

    def copy_page(self, source: int, target: int) -> None:
        self._launch(PAGE_COPY, self._copy_page, {"source": [source], "target": [target]})

    def prepare_pages(self, batch: Batch) -> None:
        """Copy and clear pages for a step. What it attends to and does not write must be zero: NaN survives a mask."""
        size = self.shapes.page_size
        for source, target, count in batch.copies:
            self.copy_page(source, target)
            if count < size:
                self.clear_page(target, count)
        for work in batch.rows.values():
            last, filled = divmod(work.stop, size)
            if filled and work.start <= last * size:
                self.clear_page(work.request.table.pages[last])

    def _advances_all_states(self, shape: Shape) -> bool:
        if not self.shapes.is_recurrent or shape.kind != "decode" or self.device.kernels.advances_states:
            return False
        return is_worth_advancing_all(shape.rows, self.shapes.states)

    def _prepare_states(self, batch: Batch) -> None:
        """A state that is advanced where it lies must first be in its own row. Beams begin in their parent's."""
        if not self._advances_all_states(batch.shape):
            return
        is_warm_up = not batch.rows
        if is_warm_up or any(work.move and work.move.source != work.move.target for work in batch.rows.values()):
            columns = state_columns(batch, self.shapes.states)
            self._launch(f"state moves for {batch.shape.rows}", self._move_states, columns)

    def _columns(self, batch: Batch) -> Columns:
        columns = token_columns(batch, self.sampler, self.shapes.row_rung(batch.shape.rows))
        columns |= adapter_columns(batch, self.decoder.adapter_choice.numbers)
        if self.hook:
            columns |= self.hook.extra_columns(batch)
        if self.shapes.is_recurrent:
            columns |= state_columns(batch, self.shapes.states)
        if self._advances_all_states(batch.shape):
            columns |= state_owner_column(batch, self.shapes.states)
        return columns | attention_columns(batch, self.shapes, self._layout(batch.shape))

    def _layout(self, shape: Shape) -> Layout:
        assert self.cache is not None
        grid, dtype = self.cache.grid, self.device.dtype
        return Layout(grid, shape.query_len, shape.context_len, shape.capacity, shape.decodes, dtype)

    def _launch(self, key: Hashable, method: Callable[..., Tensor], columns: Columns) -> Tensor:
        capture = None
        if isinstance(key, Shape):
            capture = self.device.should_capture(key.decodes, key.rows * key.query_len)
            if key not in self.programs:
                self.device.expect_compilations(len(self.decoder.layers))
        elif key in (PAGE_RESET, PAGE_COPY) and self.shapes.captures_page_work and self.device.captures:
            capture = True
        packed = torch.frombuffer(array.array("q", itertools.chain(*columns.values())), dtype=torch.long)
        function, sizes = weakly(method, key), {name: len(values) for name, values in columns.items()}

        def unpacking(inputs: Tensor) -> Tensor:
            return function(dict(zip(sizes, inputs.split(list(sizes.values())), strict=True)))

        return self.programs.run(key, unpacking, packed, capture=capture)

    # What follows runs on the device, perhaps only once as Python: it may read tensors, but no host state.

    def _clear_page(self, _: str, inputs: dict[str, Tensor]) -> Tensor:
        assert self.cache is not None
        self.cache.clear_page(inputs["page"], inputs["start"])
        return inputs["page"]

    def _copy_page(self, _: str, inputs: dict[str, Tensor]) -> Tensor:
        assert self.cache is not None
        self.cache.copy_page(inputs["source"], inputs["target"])
        return inputs["target"]

    def _move_states(self, _: str, inputs: dict[str, Tensor]) -> Tensor:
        assert self.cache is not None
        self.cache.move_matrices(inputs["state_reads"], inputs["state_writes"])
        return inputs["state_writes"]

    def _forward(self, shape: Shape, inputs: dict[str, Tensor]) -> Tensor:
        assert self.cache is not None
        tokens, size = inputs["tokens"], (shape.rows, shape.query_len)
        if "sources" in inputs:  # one of the two is zero. A fault's code becomes zero too, until the host reads it
            tokens = torch.maximum(tokens, self.sampler.history.index_select(0, inputs["sources"]))
        positions = inputs["positions"].view(size)
        backend = BACKENDS[self.shapes.attention_backend(shape)]
        attention, mask = backend.prepare(inputs, positions, self._layout(shape))
        step = Step(
            tokens=tokens.view(size),
            positions=positions,
            lengths=inputs["lengths"],
            attention=attention,
            mask=mask,
            logit_index=inputs.get("last"),
            grid=self.cache.grid,
            causal=shape.causal,
        )
        if self.shapes.is_recurrent:
            states = StateRows(inputs["state_reads"], inputs["state_writes"], owners=inputs.get("state_owners"))
            step = step._replace(states=states)
        return self._decode(step, inputs)

    def _decode(self, step: Step, inputs: dict[str, Tensor]) -> Tensor:
        assert self.cache is not None
        tap = functools.partial(self.hook.on_hidden_states, step, inputs) if self.hook else None
        with self.decoder.adapter_choice.of(inputs.get("adapters")):
            return self.decoder(step, self.cache.buffers, tap=tap)

    def _step(self, shape: Shape, inputs: dict[str, Tensor]) -> Tensor:
        logits = self._forward(shape, inputs)
        if "spread" in inputs:  # to the sampler's own count of rows
            logits = logits.index_select(0, inputs["spread"])
        return self.sampler.take_likeliest(logits, inputs["cells"])

    def _score(self, shape: Shape, inputs: dict[str, Tensor]) -> Tensor:
        return self.sampler.describe(self._forward(shape, inputs), inputs["targets"])

    def _check_drafts(self, shape: Shape, inputs: dict[str, Tensor]) -> Tensor:
        assert self.verifier is not None
        return self.verifier.keep(self._forward(shape, inputs).view(shape.rows, shape.query_len, -1))
