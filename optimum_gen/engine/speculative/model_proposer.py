"""What a draft model and a checkpoint's own head do alike: run a few steps ahead of the model, at a pace that pays."""

from abc import abstractmethod
from collections.abc import Collection, Mapping

from torch import Tensor

from optimum_gen.cache.pages import PageTable
from optimum_gen.engine.batch import Batch, Work
from optimum_gen.engine.programs import weakly
from optimum_gen.engine.runner import Runner
from optimum_gen.engine.sampler import Sampler
from optimum_gen.engine.sequence import Sequence
from optimum_gen.engine.shapes import ProgramList, Shapes
from optimum_gen.engine.speculative.draft_sequence import DraftSequence
from optimum_gen.engine.speculative.pacing import Cost, Offer, Pacer, Round, query_len_for
from optimum_gen.engine.speculative.proposer import Drafts, Proposer
from optimum_gen.engine.state import RequestState
from optimum_gen.model.decoder import Decoder


class ModelProposer(Proposer):
    """A proposer that runs a network.

    It has a runner of its own, whose sampler gets the model's settings and noise, so sampled drafts are kept too.
    """

    runner: Runner
    _model_sampler: Sampler

    def __init__(self, decoder: Decoder, eos_ids: Collection[int], cost: Cost) -> None:
        self.decoder = decoder
        self._eos_ids = eos_ids
        device = decoder.device
        self._pacer = Pacer(cost, device.step_overhead, device.options.prefill_chunk or device.default_prefill_chunk)
        self.needs_tokens = self._is_constant = device.options.num_assistant_tokens_schedule == "constant"

    def propose(self, rooms: Mapping[Sequence, int], shapes: Shapes, capacity: int) -> tuple[int, Drafts]:
        offers = self._offers([Offer(sequence, room) for sequence, room in rooms.items() if room], capacity)
        planned = Round(offers, shapes.draft_tokens)
        if not self._is_constant:
            planned = self._pacer.plan(offers, shapes.draft_query_lens, len(rooms), shapes.row_rung(len(rooms)))
        self.needs_tokens = self._is_constant or bool(planned.offers)
        if not planned.offers or any(sequence.num_pending for sequence in rooms):  # then this step's end reads them
            return 1, {}
        ready = self._plan_prefill(planned.offers, is_brief=any(sequence.streams for sequence in rooms))
        counts = {offer.sequence: min(offer.room, planned.tokens) for offer in ready}
        query_len = query_len_for(max(counts.values(), default=0), shapes.draft_query_lens)
        self._pacer.pay(0, list(counts.values()), query_len)
        return query_len, {sequence: [0] * count for sequence, count in counts.items()}

    def judge(self, sequence: Sequence, is_kept: bool) -> None:
        self._pacer.judge(sequence, is_kept)

    def forget(self, request: RequestState) -> None:
        self._pacer.forget(request)

    def after(self, batch: Batch) -> None:
        self._pacer.earn(batch.shape.rows * (1 if batch.shape.decodes else batch.shape.query_len))

    def runners(self) -> list[Runner]:
        return [self.runner]

    def release(self) -> None:
        self.runner.release()
        self.forget_prefixes()

    def _offers(self, offers: list[Offer], capacity: int) -> list[Offer]:
        """Those that it can take up, each with what it would have to prefill first."""
        return offers

    def _plan_prefill(self, offers: list[Offer], is_brief: bool) -> list[Offer]:
        """Those that it will have prefilled by the next step."""
        return offers

    @abstractmethod
    def _step(self, drafts: list[DraftSequence], depth: int, batch: Batch) -> Batch:
        """The step that gives each draft its token number `depth`, for the model's `batch`."""

    def _warm_up(self, programs: ProgramList) -> None:
        if not programs.steps:
            return
        self.runner.warm_up_page_work(programs.page_work)
        for shape in programs.steps:
            self.runner.warm_up_step(shape)
        self.runner.warm_up_sampler(programs)
        self._copy_penalties(seen=True, penalties=True)

    def _fill(self, batch: Batch, tables: Mapping[RequestState, PageTable]) -> dict[Sequence, DraftSequence]:
        """Draft the tokens that `batch` has left room for. Each feeds the next step on the device."""
        works = {batch.picks[row]: work for row, work in batch.rows.items() if len(work.tokens) > 1}
        drafts = {sequence: DraftSequence(sequence, tables[sequence]) for sequence in works}
        for draft in drafts.values():
            draft.wants_details = False
        self._copy_penalties(
            seen=any(each.params.repetition_penalty != 1.0 for each in works),
            penalties=any(each.has_penalties for each in works),
        )
        interval = 1 if any(each.is_restricted for each in works) else self.runner.device.read_interval
        depths = max((len(work.tokens) - 1 for work in works.values()), default=0)
        for depth in range(depths):
            live = [each for real, each in drafts.items() if depth + 1 < len(works[real].tokens) and not each.finished]
            if live:
                self.runner.run(self._step(live, depth, batch))
            for draft in live:
                draft.num_sampled += 1
            if depth + 1 == depths or (depth + 1) % interval == 0:
                self._read([draft for draft in drafts.values() if draft.num_pending and not draft.finished])
        for sequence, draft in drafts.items():
            works[sequence].tokens[1 : 1 + len(draft.new_tokens)] = draft.new_tokens
        return drafts

    def _read(self, drafts: list[DraftSequence]) -> None:
        results = self.runner.sampler.read({draft: draft.num_pending for draft in drafts}) if drafts else {}
        for draft in drafts:
            for result in results[draft]:
                draft.append(result)

    def _copy_penalties(self, seen: bool, penalties: bool) -> None:
        for name, is_needed in {"seen": seen, "counts": penalties, "biases": penalties}.items():
            if is_needed:
                self.runner.programs.run(f"copy of {name}", weakly(self._copy_table, name))

    def _copy_table(self, name: str) -> Tensor:
        return getattr(self.runner.sampler, name).copy_(getattr(self._model_sampler, name))


def picking(rows: Mapping[int, Work]) -> dict[int, Sequence]:
    return {row: work.request for row, work in rows.items() if isinstance(work.request, Sequence)}
