"""Drafts with a checkpoint's own multi-token-prediction head.

Its cache is one more layer in the model's pages. The entry at a position is made of that position's token and the
model's state at the one before, so it depends on no later token and is shared with its prefix. Position 0 has none.
"""

import functools
import weakref
from collections.abc import Collection

import torch
from torch import Tensor

from optimum_gen.engine.batch import Batch, attended_pages
from optimum_gen.engine.programs import Named
from optimum_gen.engine.runner import Runner
from optimum_gen.engine.shapes import Shape, Span
from optimum_gen.engine.shapes.program_list import DRAFT
from optimum_gen.engine.speculative.draft_sequence import DraftSequence
from optimum_gen.engine.speculative.model_proposer import ModelProposer, picking
from optimum_gen.engine.speculative.pacing import Cost
from optimum_gen.engine.speculative.shapes import HeadShapes
from optimum_gen.engine.state import RequestState
from optimum_gen.engine.warm_up import Workload
from optimum_gen.layers.backends import Columns
from optimum_gen.layers.step import Step, masked_value, with_mask
from optimum_gen.model.decoder import Decoder


class _HeadRunner(Runner):
    """Each sampler row has a ring of the states at its last positions: the model's or, while drafting, the head's."""

    def __init__(self, head: Decoder, model: Runner, eos_ids: Collection[int]) -> None:
        super().__init__(head, HeadShapes().own_shapes(model.shapes), eos_ids, Named(model.programs, DRAFT))
        self._model = model
        self.pools[0].placement = model.pools[0].placement
        self._turns = self.shapes.draft_tokens + 1
        self._spare_cell = self.shapes.max_rows * self._turns  # padding is written here; the next stays zero
        size = self._spare_cell + 2, head.model.config.hidden_size
        self._states = torch.zeros(size, dtype=self.device.dtype, device=self.device.torch_device)
        self.device.flush()

    def extra_columns(self, batch: Batch) -> Columns:
        """Where the state before each row is, and where its own go. Of a prompt, only the last is needed."""
        shape = batch.shape
        query_len = 1 if shape.kind == "prefill" else shape.query_len
        before = [self._spare_cell + 1] * shape.rows
        kept = [self._spare_cell] * (shape.rows * query_len)
        for row, work in batch.rows.items():
            first = work.request.sampler_rows[0] * self._turns
            if work.start:
                before[row] = first + (work.start - 1) % self._turns
            if shape.kind == "score":
                continue
            for column, position in enumerate(range(work.start, work.stop)[-query_len:]):
                kept[row * query_len + column] = first + position % self._turns
        return {"state before": before, "states": kept}

    def bring_forward(self, batch: Batch) -> None:
        """Its entries lie where the model's do, so the two caches move together. It reads no windowed layers' pool."""
        if batch.shape.in_place:
            self.swap_places(self._model.pools[0].bring_forward(batch))

    def swap_places(self, pairs: list[tuple[int, int]]) -> None:
        self.pools[0].swap(pairs)

    def _columns(self, batch: Batch) -> Columns:
        return super()._columns(batch) | self.extra_columns(batch)

    # What follows runs on the device.

    def on_hidden_states(self, step: Step, inputs: dict[str, Tensor], states: Tensor) -> None:
        """Within the model's step, which gave `states`: fill the head's cache at the same positions."""
        assert self.cache is not None
        before = self._before(inputs)
        self.decoder.model.states_before = torch.cat((before, states[:, :-1]), dim=1) if states.shape[1] > 1 else before
        in_main_pool = step._replace(windowed=None)  # even if the head's layer has a window
        self.decoder.hidden(_without_first(in_main_pool), self.cache.buffers)
        self._keep(step, inputs, states)

    def _decode(self, step: Step, inputs: dict[str, Tensor]) -> Tensor:
        assert self.cache is not None
        self.decoder.model.states_before = self._before(inputs)
        return self.decoder(_without_first(step), self.cache.buffers, tap=functools.partial(self._keep, step, inputs))

    def _before(self, inputs: dict[str, Tensor]) -> Tensor:
        return self._states.index_select(0, inputs["state before"])[:, None]

    def _keep(self, step: Step, inputs: dict[str, Tensor], states: Tensor) -> None:
        del self.decoder.model.states_before
        states = states.flatten(0, 1)
        own = states if step.logit_index is None else states.index_select(0, step.logit_index)
        self._states.index_copy_(0, inputs["states"], own)


class DraftHead(ModelProposer):
    """Its first token is the one it was trained for. For each further one, it reads its own state as the model's."""

    runner: _HeadRunner

    def __init__(self, decoder: Decoder, eos_ids: Collection[int], cost: Cost) -> None:
        super().__init__(decoder, eos_ids, cost)
        self._started: set[RequestState] = set()

    def start(self, runner: Runner) -> None:
        self._model, self._model_sampler = runner, runner.sampler
        self.runner = _HeadRunner(self.decoder, runner, self._eos_ids)
        runner.hook = weakref.proxy(self.runner)

    def reserve(self, capacity: int) -> None:
        self.runner.reserve(capacity)

    def forget(self, request: RequestState) -> None:
        super().forget(request)
        self._started.discard(request)

    def before(self, batch: Batch) -> None:
        self.reserve(batch.shape.capacity)
        self.runner.prepare_pages(batch)
        if batch.shape.kind == "draft":
            self._fill(batch, {sequence: sequence.table for sequence in batch.picks.values()})
        if batch.shape.kind != "prefill":
            return
        for work in batch.rows.values():
            if work.start and work.request not in self._started:  # a reused prefix brings no state with it
                self._model.recompute_token(work.request.work(Span(work.start - 1, work.start)))
            self._started.add(work.request)

    def warm_up(self, workload: Workload, steps: list[Shape]) -> None:
        self._warm_up(HeadShapes().programs(self.runner.shapes, workload, steps))

    def _step(self, drafts: list[DraftSequence], depth: int, batch: Batch) -> Batch:
        shapes = self.runner.shapes
        works = [draft.next_work([]) for draft in drafts]
        # By all of the model's rows, so that a few of them do not push the others' pages away.
        tables = attended_pages(batch.rows.values(), shapes.page_size)
        shape = shapes.decode_shape(max(work.stop for work in works), batch.shape.capacity, 1, tables)
        rows = dict(zip(shapes.decode_rows([work.request.table for work in works]), works, strict=True))
        return Batch(shape, rows, picking(rows), {}, [])


def _without_first(step: Step) -> Step:
    queries, keys = step.attention.mask_positions(step)
    return with_mask(step, step.mask.masked_fill((keys == 0) & (queries > 0), masked_value(step.mask.dtype)))
