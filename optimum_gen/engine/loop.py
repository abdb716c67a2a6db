"""The generation loop: admit, run one step, and now and then read the new tokens."""

import dataclasses
import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from optimum_gen.decoder import Decoder
from optimum_gen.engine import faults
from optimum_gen.engine.beam import BeamSearch
from optimum_gen.engine.buckets import Buckets, Shape, in_warm_up_order
from optimum_gen.engine.drafter import Drafter
from optimum_gen.engine.runner import Runner
from optimum_gen.engine.sampling import candidates_needed
from optimum_gen.engine.scheduler import Scheduler
from optimum_gen.engine.sequence import Chunk, Request, Scoring, Sequence, TokenResult
from optimum_gen.engine.warm_up import Workload, warm_up

MEMORY_REMEDY = (
    "Lower --batch_size, --max_new_tokens, --max_input_tokens or --prefill_chunk; "
    "or add --limit_hpu_graphs, a larger --bucket_size or --bf16; or use more cards."
)


class Engine:
    """Requests join and leave the running batch between steps. On several ranks, each makes the same calls."""

    def __init__(self, decoder: Decoder, eos_ids: Collection[int], measuring: bool = False) -> None:
        """While `measuring` for FP8, nothing but real text may run: no filler, no draft, no step past a stop."""
        self.decoder, self.model, self.device, self.measuring = decoder, decoder.model, decoder.device, measuring
        chunk, reread_length = self.device.default_prefill_chunk, decoder.architecture.reread_length
        self.buckets = Buckets.from_options(self.device.options, chunk, reread_length)
        if measuring:
            self.buckets = dataclasses.replace(self.buckets, draft_tokens=0)
        self.scheduler = Scheduler(self.buckets)
        self.drafter = Drafter(decoder.architecture, self.device.name == "cpu")
        self.read_interval = 1 if measuring else self.device.read_interval
        self.decode_steps = 0
        self.just_picked: dict[int, Sequence] = {}  # by slot: whose logits `last_logits` holds
        self._eos_ids = eos_ids
        self._longest = self._widest = 0  # of the requests submitted since the engine was last idle
        self._unread: list[dict[int, Sequence]] = []  # for each turn in the picker's history, who got a token
        with self._running():
            self.runner = Runner(decoder, self.buckets, eos_ids)

    @property
    def graphs_built(self) -> int:
        return self.runner.programs.graphs_built

    @property
    def past_key_values(self) -> list[list[Tensor]] | None:
        return None if self.runner.cache is None else self.runner.cache.pairs

    def last_logits(self) -> Tensor:
        """A copy on the host, [slots, vocabulary]."""
        return self.runner.picker.logits.to("cpu", copy=True)

    def drop_graphs(self, cause: str) -> None:
        self.runner.programs.drop(cause)

    def submit(self, request: Request) -> None:
        self._longest, self._widest = max(self._longest, request.max_length), max(self._widest, request.width)
        self.scheduler.submit(request)

    def cancel(self, request: Request) -> None:
        """Stop work on a request and free its slots. Nothing happens if it has finished."""
        request.finished = True
        self._release(request)

    def step(self) -> list[Request]:
        """Run the model at most once. Returns the requests that have news: tokens on the host, or their end."""
        if self.scheduler.idle:
            return []
        try:
            with self._running():
                return self._step()
        except BaseException as error:
            # Half a step leaves the cache and the host at odds, so no running request can be trusted.
            for request in list(self.scheduler.running):
                request.failure = error
                self.cancel(request)
            self.runner.release()
            self._unread = []
            raise

    def job_shapes(self, lengths: Collection[tuple[int, int]], stops_early: bool = True) -> list[Shape]:
        """The shapes that (prompt length, new tokens) requests can reach here."""
        capacity = self.buckets.capacity(max(prompt + new for prompt, new in lengths))
        return self.buckets.job_shapes(lengths, max(capacity, self.runner.capacity), stops_early)

    def warm_up(self, workload: Workload, progress: bool = False) -> None:
        assert self.scheduler.idle, "filler would overwrite running requests"
        if self.measuring:
            return
        with self._running(), self.decoder.uncounted():
            self._fit_slots(workload.beams)
            # Beams fill several slots each, so even a short job may be admitted in several waves.
            in_waves = workload.beams > 1 and len(workload.lengths) > self.device.options.batch_size
            shapes = set(
                self.job_shapes([*workload.lengths] * (workload.beams if in_waves else 1), workload.stops_early)
            )
            if workload.scoring:
                shapes = shapes.union(*map(self.buckets.scoring_shapes, {shape.capacity for shape in shapes}))
            warm_up(self.runner, in_warm_up_order(shapes), workload, progress)
        self._rest()

    @contextmanager
    def _running(self) -> Iterator[None]:
        # The engine's tensors outlive the call, so they must not become inference tensors of the caller's.
        with torch.inference_mode(False), torch.no_grad(), self.device.explaining_memory("generating", MEMORY_REMEDY):
            yield

    def _step(self) -> list[Request]:
        self.just_picked = {}
        if agreeing := self.drafter.still_agreeing():
            return self._pick_after_draft(agreeing)
        if not self.scheduler.running:
            self._fit_slots(self._widest)
        admitted = self.scheduler.admit()
        self.runner.reserve(self._capacity_needed())
        for request in admitted:
            self.runner.clear_slot(request.slots[0])
            if isinstance(request, Sequence) and request.params.repetition_penalty != 1.0:
                self.runner.picker.set_seen(request.slots[0], request.prompt)
        if batch := self.scheduler.next_prefill(self.runner.capacity):
            return self._score(*batch) if batch[0].kind == "score" else self._prefill(*batch)
        return self._decode(self.scheduler.decoding())

    def _fit_slots(self, beams: int) -> None:
        """`batch_size` counts prompts, and each has a slot per beam."""
        slots = self.device.options.batch_size * beams
        if slots != self.buckets.slots:
            self.runner.release()
            buckets = dataclasses.replace(self.buckets, slots=slots)
            runner = Runner(self.decoder, buckets, self._eos_ids)  # first, since it may not fit
            runner.programs.graphs_built = self.graphs_built
            runner.programs.cause = f"the batch changed to {slots} slots"
            self.runner, self.buckets, self._unread = runner, buckets, []
            self.scheduler.resize(buckets)

    def _capacity_needed(self) -> int:
        if not self.buckets.grows:
            return self.buckets.capacity(self._longest)
        running = self.scheduler.running
        prompts_pending = any(request.chunks for request in running)
        return self.buckets.capacity(max(_length_after_step(request, prompts_pending) for request in running))

    def _score(self, shape: Shape, batch: list[tuple[Request, Chunk]]) -> list[Request]:
        results = self.runner.score(shape, {request.slots[0]: chunk for request, chunk in batch})
        for (request, chunk), tokens in zip(batch, results, strict=True):
            assert isinstance(request, Scoring)
            accept_scores(request, chunk, tokens)
        finished = [request for request, _ in batch if request.finished]
        for request in finished:
            self._release(request)
        return finished

    def _prefill(self, shape: Shape, batch: list[tuple[Request, Chunk]]) -> list[Request]:
        picking = [request for request, _ in batch if isinstance(request, Sequence) and not request.chunks]
        chunks = {request.slots[0]: chunk for request, chunk in batch}
        self.runner.prefill(shape, chunks, {sequence.slots[0] for sequence in picking}, len(self._unread))
        return self._after_pick(picking, must_read=True)

    def _decode(self, sequences: list[Sequence]) -> list[Request]:
        self.decode_steps += 1
        if drafted := self.drafter.propose(sequences, self.buckets, self.runner.capacity):
            self.runner.check_drafts(*drafted)
            return self._pick_after_draft(sequences)
        positions = {slot: sequence.length - 1 for sequence in sequences for slot in _open_slots(sequence)}
        shape = self.buckets.decode_shape(max(positions.values()) + 1, self.runner.capacity)
        self.runner.decode(shape, positions, len(self._unread))
        return self._after_pick(sequences, must_read=bool(self.buckets.draft_tokens))

    def _pick_after_draft(self, sequences: list[Sequence]) -> list[Request]:
        self.runner.pick_column(self.drafter.next_column(), {sequence.slots[0] for sequence in sequences}, turn=0)
        return self._after_pick(sequences, must_read=True)

    def _after_pick(self, picking: list[Sequence], must_read: bool) -> list[Request]:
        searches = [sequence for sequence in picking if isinstance(sequence, BeamSearch)]
        sequences = {sequence.slots[0]: sequence for sequence in picking if not isinstance(sequence, BeamSearch)}
        if searches:
            self._advance(searches)
        if not sequences:
            return [*searches]
        if candidates := candidates_needed((each.params for each in sequences.values()), self.decoder.vocab_size):
            self.runner.picker.sample(sequences, candidates, len(self._unread))
        self._unread.append(sequences)
        self.just_picked = sequences
        outgrown = [sequence for sequence in sequences.values() if sequence.length == self.buckets.reread_length]
        for sequence in sequences.values():
            sequence.picked += 1
        must_read = (
            must_read
            or bool(outgrown)
            or len(self._unread) >= self.read_interval
            or bool(self.scheduler.waiting)  # a finished row should give up its slot at once
            or any(each.needs_host or each.picked == each.max_new_tokens for each in sequences.values())
        )
        news = self._read() if must_read else []
        for sequence in outgrown:
            if not sequence.finished:
                sequence.plan(self.buckets)
        return [*searches, *news]

    def _advance(self, searches: list[BeamSearch]) -> None:
        beams = {slot: beam for search in searches for slot, beam in search.beams().items()}
        options = self.runner.picker.options(beams, max(search.candidates for search in searches))
        tokens: dict[int, int] = {}
        for search in searches:
            for source, target in search.advance(options):
                self.runner.copy_slot(source, target)
            if search.finished:
                self._release(search)
            else:
                tokens |= {slot: beam.token_ids[-1] for slot, beam in search.beams().items()}
        self.runner.picker.set_tokens(tokens)

    def _read(self) -> list[Request]:
        turns, self._unread = self._unread, []
        involved = dict.fromkeys(sequence for turn in turns for sequence in turn.values() if not sequence.finished)
        with_details = any(sequence.params.logprobs or sequence.params.top_logprobs for sequence in involved)
        for sequences, results in zip(turns, self.runner.picker.read(with_details), strict=False):
            for slot, sequence in sequences.items():
                if not sequence.finished:  # tokens past a stop are discarded
                    accept_token(sequence, results[slot])
        for sequence in involved:
            if sequence.finished:
                self._release(sequence)
        return list(involved)

    def _release(self, request: Request) -> None:
        self.scheduler.release(request)
        self.drafter.forget(request)
        if self.scheduler.idle:
            self._rest()

    def _rest(self) -> None:
        self._longest, self._widest, self._unread = 0, 0, []
        if not self.device.options.keeps_cache:
            self.runner.release()


def accept_token(sequence: Sequence, result: TokenResult) -> None:
    if result.token < 0:
        sequence.failure, sequence.finished = faults.explain(result.token), True
    else:
        sequence.accept(result)


def accept_scores(scoring: Scoring, chunk: Chunk, results: list[TokenResult]) -> None:
    scoring.accept(chunk, results)
    if any(math.isnan(result.logprob) for result in results):
        scoring.failure, scoring.finished = faults.explain(faults.NOT_FINITE), True


def _open_slots(sequence: Sequence) -> Collection[int]:
    return sequence.beams() if isinstance(sequence, BeamSearch) else sequence.slots


def _length_after_step(request: Request, prompts_pending: bool) -> int:
    if not isinstance(request, Sequence):
        return request.max_length
    return request.length if prompts_pending and not request.chunks else request.length + 1
