"""Carries out the scheduler's batches: keeps the cache in order, and runs the model on each."""

import functools
import itertools
from collections.abc import Callable, Collection, Hashable, Iterable
from typing import Protocol

import torch
from torch import Tensor

from optimum_gen.cache.pages import SCRATCH
from optimum_gen.cache.pool import Cache, Pair
from optimum_gen.cache.states import is_worth_advancing_all
from optimum_gen.engine.batch import Batch, Results, Work, attended_pages
from optimum_gen.engine.columns import (
    adapter_columns,
    attention_columns,
    last_column,
    state_columns,
    state_owner_column,
    token_columns,
)
from optimum_gen.engine.image_runner import ImageRunner
from optimum_gen.engine.page_pool import PagePool
from optimum_gen.engine.programs import Programs, run_on_columns
from optimum_gen.engine.sampler import Sampler, token_result
from optimum_gen.engine.shapes import ProgramList, Shape, Shapes
from optimum_gen.engine.speculative.verifier import Verifier
from optimum_gen.layers.backends import BACKENDS, Columns
from optimum_gen.layers.step import StateRows, Step
from optimum_gen.model.decoder import Decoder


class HiddenStateHook(Protocol):
    """Runs within each of the model's steps, on its last states."""

    def extra_columns(self, batch: Batch) -> Columns: ...
    def on_hidden_states(self, step: Step, inputs: dict[str, Tensor], states: Tensor) -> None: ...
    def swap_places(self, pairs: list[tuple[int, int]]) -> None: ...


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
        self.images: ImageRunner | None = None  # in a model with a vision encoder
        self.pools = [PagePool(self.programs, shapes)]
        if shapes.layer_window and decoder.windowed_layers:
            self.pools.append(PagePool(self.programs, shapes, is_windowed=True))
        self.capacity = 0  # the longest sequence that it holds
        self.verifier = None if programs else Verifier(self.sampler, shapes)
        self.device.flush()

    @property
    def cache(self) -> Cache | None:
        """The main pool's tensors."""
        return self.pools[0].cache

    @property
    def buffers(self) -> list[Pair]:
        """Each layer's flat buffers, from whichever pool has them."""
        by_pool = [pool.cache.buffers for pool in self.pools if pool.cache is not None]
        return [max(pairs, key=len) for pairs in zip(*by_pool, strict=True)]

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
        main_pages, size = shapes.allocation(capacity)
        if self.cache is not None:
            self.programs.drop(f"the cache grew to {capacity}")
        for pool in self.pools:
            pages = shapes.window_pool_pages(capacity) + 1 if pool.is_windowed else main_pages
            if pool.cache is not None:
                pool.cache.grow(size, pages)
                continue
            windowed = pool.is_windowed if len(self.pools) > 1 else None
            pool.cache = self.decoder.new_cache(pages, size, shapes.states, windowed)
            # Every page is cleared before its first use, so a CPU need not touch the memory of the others.
            pool.cache.is_lazy = self.device.name == "cpu" and not shapes.has_slots
            pool.cache.allocate()
        self.capacity = capacity
        self.device.flush()

    def release(self) -> None:
        self.programs.drop("the cache was released")
        self.capacity = 0
        for pool in self.pools:
            pool.release()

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
            self.bring_forward(batch)
        if self.images and shape.has_images:
            self.images.send_features(batch)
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
        for name, pool in itertools.product(names, self.pools):
            pool.warm_up(name)

    def warm_up_step(self, shape: Shape) -> None:
        """Run a step of this shape on filler."""
        self.run(Batch(shape, {}, {}, {}, []))

    def warm_up_sampler(self, programs: ProgramList) -> None:
        self.sampler.warm_up(programs.sampler_rows, programs.samplers, programs.beam_candidates)

    def recompute_token(self, work: Work) -> None:
        """Run one token whose keys are in shared pages, for the hook's sake. It writes nothing there."""
        shape = self.shapes.decode_shape(work.stop, self.capacity, 1, attended_pages([work], self.shapes.page_size))
        batch = Batch(shape, {0: work}, {}, {}, [])
        self.bring_forward(batch)
        unused = {f"{pool.prefix}writes": [SCRATCH] * shape.rows for pool in self.pools}
        unused["cells"] = self.sampler.cells({}, shape.rows)
        self._launch(shape, self._step, self._columns(batch) | unused)

    def last_logits(self, batch: Batch) -> Tensor:
        """The logits of the batch that ran last, by row and on the host."""
        rows = self.shapes.row_rung(batch.shape.rows)
        if batch.shape.kind == "draft" and self.verifier:
            return self.verifier.logits[rows].cpu()[:, batch.column].clone()
        return self.sampler.logits[rows].to("cpu", copy=True)

    def prepare_pages(self, batch: Batch) -> None:
        for pool in self.pools:
            pool.prepare(batch)

    def bring_forward(self, batch: Batch) -> None:
        """Move the pages of a step that attends in place into its slice of each pool."""
        for pool in self.pools if batch.shape.in_place else ():
            pairs = pool.bring_forward(batch)
            if self.hook and not pool.is_windowed:
                self.hook.swap_places(pairs)

    def _advances_all_states(self, shape: Shape) -> bool:
        if not self.shapes.is_recurrent or shape.kind != "decode" or self.device.kernels.advance_states:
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
        if self.images:
            columns |= self.images.columns(batch)
        if self.hook:
            columns |= self.hook.extra_columns(batch)
        if self.shapes.is_recurrent:
            columns |= state_columns(batch, self.shapes.states)
        if self._advances_all_states(batch.shape):
            columns |= state_owner_column(batch, self.shapes.states)
        for pool in self.pools:
            columns |= attention_columns(batch, self.shapes, pool)
        return columns

    def _launch(self, key: Hashable, method: Callable[..., Tensor], columns: Columns) -> Tensor:
        capture = None
        if isinstance(key, Shape):
            capture = self.device.should_capture(key.decodes, key.rows * key.query_len)
            if key not in self.programs:
                self.device.expect_compilations(len(self.decoder.layers))
        return run_on_columns(self.programs, key, method, columns, capture)

    # What follows runs on the device, perhaps only once as Python: it may read tensors, but no host state.

    def _move_states(self, _: str, inputs: dict[str, Tensor]) -> Tensor:
        assert self.cache is not None
        self.cache.move_matrices(inputs["state_reads"], inputs["state_writes"])
        return inputs["state_writes"]

    def _forward(self, shape: Shape, inputs: dict[str, Tensor]) -> Tensor:
        tokens, size = inputs["tokens"], (shape.rows, shape.query_len)
        if "sources" in inputs:  # one of the two is zero. A fault's code becomes zero too, until the host reads it
            tokens = torch.maximum(tokens, self.sampler.history.index_select(0, inputs["sources"]))
        step, *windowed = (self._step_in(pool, shape, inputs, tokens.view(size)) for pool in self.pools)
        if windowed:
            step = step._replace(windowed=windowed[0])
        if self.shapes.is_recurrent:
            states = StateRows(inputs["state_reads"], inputs["state_writes"], owners=inputs.get("state_owners"))
            step = step._replace(states=states)
        return self._decode(step, inputs)

    def _step_in(self, pool: PagePool, shape: Shape, inputs: dict[str, Tensor], tokens: Tensor) -> Step:
        """The step for the layers whose cache is in this pool."""
        positions, layout = inputs["positions"].view(tokens.shape), pool.layout(shape)
        own = {name.removeprefix(pool.prefix): each for name, each in inputs.items() if name.startswith(pool.prefix)}
        of_images = self.images.step_fields(shape, inputs) if self.images else {}
        last_keys = of_images.get("last_keys", positions)
        attention, mask = BACKENDS[self.shapes.attention_backend(shape)].prepare(own, last_keys, layout)
        return Step(
            tokens=tokens,
            positions=positions,
            lengths=inputs["lengths"],
            attention=attention,
            mask=mask,
            logit_index=inputs.get("last"),
            grid=layout.grid,
            causal=shape.causal and "last_keys" not in of_images,
            **of_images,
        )

    def _decode(self, step: Step, inputs: dict[str, Tensor]) -> Tensor:
        tap = functools.partial(self.hook.on_hidden_states, step, inputs) if self.hook else None
        with self.decoder.adapter_choice.of(inputs.get("adapters")):
            return self.decoder(step, self.buffers, tap=tap)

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
