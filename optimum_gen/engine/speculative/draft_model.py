"""Speculative decoding with a second, smaller model."""

import dataclasses
from collections.abc import Collection
from collections.abc import Sequence as Items
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional as F

from optimum_gen.cache.pages import PageAllocator, PageTable
from optimum_gen.engine.batch import Batch, Work, attended_pages
from optimum_gen.engine.programs import Named
from optimum_gen.engine.runner import Runner
from optimum_gen.engine.sequence import Sequence
from optimum_gen.engine.shapes import Shape, Span
from optimum_gen.engine.shapes.program_list import DRAFT
from optimum_gen.engine.speculative.draft_sequence import DraftSequence
from optimum_gen.engine.speculative.model_proposer import ModelProposer, picking
from optimum_gen.engine.speculative.pacing import Cost, Offer
from optimum_gen.engine.speculative.shapes import AssistantShapes
from optimum_gen.engine.state import RequestState
from optimum_gen.engine.warm_up import Workload
from optimum_gen.layers.step import Step
from optimum_gen.model.decoder import Decoder

# After a draft that was kept whole, it has run neither that one's last token nor the model's next.
MOST_DECODED = 2


@dataclasses.dataclass
class _DraftState:
    """The draft model's place in one of the model's sequences."""

    table: PageTable = dataclasses.field(default_factory=PageTable)
    num_drafted: int = 0  # positions behind `table.length` that hold drafts, and count once those are kept


class DraftModel(ModelProposer):
    """Drafts with a second model, which has its own pool. It prefills a sequence once drafting promises to pay."""

    def __init__(self, decoder: Decoder, eos_ids: Collection[int], cost: Cost, shapes: AssistantShapes) -> None:
        super().__init__(decoder, eos_ids, cost)
        self._shapes = shapes
        self._states: dict[RequestState, _DraftState] = {}
        self._to_prefill: dict[Sequence, int] = {}  # how far, before the model's next step

    def start(self, runner: Runner) -> None:
        decoder = self.decoder
        if decoder.vocab_size != runner.decoder.vocab_size:
            decoder = cast(Decoder, _Repadded(decoder, runner.decoder.vocab_size))
        shapes, self._model_sampler = self._shapes.own_shapes(runner.shapes), runner.sampler
        self.runner = Runner(decoder, shapes, self._eos_ids, Named(runner.programs, DRAFT))
        self._pages = PageAllocator(shapes.page_size)

    def forget_prefixes(self) -> None:
        self._pages, self._states, self._to_prefill = PageAllocator(self._pages.size), {}, {}

    def judge(self, sequence: Sequence, is_kept: bool) -> None:
        super().judge(sequence, is_kept)
        state = self._states[sequence]
        if is_kept and state.num_drafted:
            state.table.length, state.num_drafted = state.table.length + 1, state.num_drafted - 1

    def forget(self, request: RequestState) -> None:
        super().forget(request)
        if isinstance(request, Sequence) and (state := self._states.pop(request, None)):
            self._publish(request, state.table)
            self._pages.release(state.table)
            self._to_prefill.pop(request, None)

    def before(self, batch: Batch) -> None:
        self.reserve(batch.shape.capacity)  # now, so that both caches grow at once and the graphs go only once
        self._prefill()
        if batch.shape.kind == "draft":
            tables = {request: state.table for request, state in self._states.items()}
            for sequence, draft in self._fill(batch, tables).items():
                state = self._states[sequence]
                state.table.length, state.num_drafted = sequence.length, max(len(draft.new_tokens) - 1, 0)

    def warm_up(self, workload: Workload, steps: list[Shape]) -> None:
        self._warm_up(self._shapes.programs(self.runner.shapes, workload, steps))

    def reserve(self, capacity: int) -> None:
        self.runner.reserve(self._shapes.capacity(self.runner.shapes, capacity))

    def _offers(self, offers: list[Offer], capacity: int) -> list[Offer]:
        """Oldest first, as far as its context and its pool go."""
        shapes, pages, fitting = self.runner.shapes, self._pages, []
        capacity = self._shapes.capacity(shapes, capacity)
        pages.grow(shapes.pool_pages(capacity))
        tables = [self._table(offer.sequence) for offer in offers]
        free, listed = pages.available, shapes.most_listed(capacity)
        for (sequence, room, _), table in zip(offers, tables, strict=True):
            room = min(room, self.decoder.architecture.context_length + 1 - sequence.length)
            stop, behind = sequence.length + room - 1, sequence.length - table.length
            if room > 0 and pages.lacking(table, stop) <= free and shapes.pages_for(stop) <= listed:
                free, listed = free - pages.lacking(table, stop), listed - shapes.pages_for(stop)
                fitting.append(Offer(sequence, room, behind - 1 if behind > MOST_DECODED else 0))
        return fitting

    def _plan_prefill(self, offers: list[Offer], is_brief: bool) -> list[Offer]:
        """Beside a stream it prefills one short chunk a step, as the model does."""
        ready = []
        prefilled = 0
        budget = self.runner.shapes.first_chunk(Span(0, 1 << 40), is_brief=True).stop if is_brief else 1 << 40
        for offer in offers:
            count = min(offer.to_prefill, budget)
            prefilled += count
            budget -= count
            if count:
                self._to_prefill[offer.sequence] = self._states[offer.sequence].table.length + count
            if count == offer.to_prefill:
                ready.append(offer)
        self._pacer.pay(prefilled, [], 1)
        return ready

    def _prefill(self) -> None:
        runner, to_prefill = self.runner, self._to_prefill
        while sequences := [each for each, stop in to_prefill.items() if self._table(each).length < stop]:
            spans = [
                runner.shapes.first_chunk(Span(self._states[each].table.length, to_prefill[each])) for each in sequences
            ]
            shape, taken = runner.shapes.prefill_batch(spans, runner.capacity)
            works = [
                self._with_pages(DraftSequence(sequences[at], self._states[sequences[at]].table), spans[at])
                for at in taken
            ]
            runner.run(Batch(shape, dict(enumerate(works)), {}, {}, []))
            for at, work in zip(taken, works, strict=True):
                work.request.table.length = work.stop
                self._publish(sequences[at], work.request.table)
        to_prefill.clear()

    def _step(self, drafts: list[DraftSequence], depth: int, batch: Batch) -> Batch:
        works = [self._with_pages(each, None if depth else Span(each.table.length, each.length)) for each in drafts]
        shapes, query_len = self.runner.shapes, max(len(work.tokens) for work in works)
        longest = max(work.stop for work in works)
        rows = dict(enumerate(works))
        shape = shapes.decode_shape(longest, self.runner.capacity, query_len, attended_pages(works, shapes.page_size))
        return Batch(shape, rows, picking(rows), {}, [])

    def _with_pages(self, draft: DraftSequence, span: Span | None) -> Work:
        """The row that computes this span, or else the last token."""
        work = draft.work(span) if span else draft.next_work([])
        has_pages = self._pages.reserve(draft.table, work.stop)
        assert has_pages, "`_offers` has counted them"
        return work

    def _table(self, sequence: Sequence) -> PageTable:
        """With all the whole pages of its prompt that are in the pool by now."""
        if sequence not in self._states:
            self._states[sequence] = _DraftState()
        table = self._states[sequence].table
        if self.runner.shapes.shares_prefixes and table.depth == len(table.pages):
            self._pages.match(table, sequence.prompt, sequence.salt)
        return table

    def _publish(self, sequence: Sequence, table: PageTable) -> None:
        """Whole pages only, so that none is ever copied."""
        if self.runner.shapes.shares_prefixes:
            tokens = (sequence.prompt + sequence.token_ids)[: table.length - table.length % self._pages.size]
            self._pages.publish(table, tokens, sequence.salt)


class _Repadded:
    """A decoder with another model's count of token ids. The two differ only in ids that no tokenizer gives."""

    def __init__(self, decoder: Decoder, vocab_size: int) -> None:
        self._decoder, self.vocab_size = decoder, vocab_size

    def __getattr__(self, name: str) -> Any:
        return getattr(self._decoder, name)

    def __call__(self, step: Step, buffers: Items[Any], tap: None) -> Tensor:
        own = self._decoder.vocab_size
        logits = self._decoder(step._replace(tokens=step.tokens.clamp(max=own - 1)), buffers)
        return F.pad(logits[:, : self.vocab_size], (0, max(self.vocab_size - own, 0)), value=-torch.inf)
