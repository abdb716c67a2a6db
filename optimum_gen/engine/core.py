"""The engine: the scheduler plans a step, the runner carries it out, and the scheduler books the result."""

import dataclasses
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from tqdm import tqdm

from optimum_gen.engine.buckets import Buckets, Shape
from optimum_gen.engine.runner import Runner
from optimum_gen.engine.scheduler import Scheduler
from optimum_gen.engine.sequence import Sequence
from optimum_gen.engine.session import Stats
from optimum_gen.engine.speculative.drafter import Drafter
from optimum_gen.engine.speculative.proposer import Proposer
from optimum_gen.engine.state import Batch, RequestState
from optimum_gen.engine.warm_up import Workload, sampler_rungs
from optimum_gen.model.decoder import Decoder

MEMORY_REMEDY = (
    "Lower --batch_size, --max_new_tokens, --max_input_tokens or --prefill_chunk; "
    "or add --limit_hpu_graphs, a larger --bucket_size or --bf16; or use more cards."
)


class EngineCore:
    """Requests join and leave the running batch between steps. On several ranks, each makes the same calls."""

    def __init__(
        self,
        decoder: Decoder,
        buckets: Buckets,
        eos_ids: Collection[int],
        measuring: bool = False,
        proposer: Proposer | None = None,
    ) -> None:
        """While `measuring` for FP8, nothing but real text may run: no filler, no draft, no step past a stop."""
        self.decoder, self.model, self.device, self.measuring = decoder, decoder.model, decoder.device, measuring
        device, buckets = self.device, dataclasses.replace(buckets, draft_tokens=0) if measuring else buckets
        self.drafter = Drafter(device.step_overhead, proposer)
        self.proposer = self.drafter.proposer
        self.scheduler = Scheduler(buckets, self.drafter, 1 if measuring else device.read_interval)
        self.decode_steps = 0
        self._batch: Batch | None = None  # the last
        self._eos_ids = eos_ids
        with self._running():
            self.runner = Runner(decoder, buckets, eos_ids)
            self.proposer.start(self.runner)

    @property
    def past_key_values(self) -> list[list[Tensor]] | None:
        cache = self.runner.cache
        return cache.pairs if cache is not None and self.scheduler.buckets.in_place else None

    def stats(self) -> Stats:
        scheduler, drafter = self.scheduler, self.drafter
        counts = len(scheduler.waiting), len(scheduler.running), scheduler.buckets.slots
        work = self.runner.programs.graphs_built, self.decode_steps, drafter.drafted, drafter.accepted
        pages = scheduler.pages
        return Stats(*counts, *work, pages.count, pages.count - pages.available, scheduler.preempted)

    def last_logits(self) -> dict[Sequence, Tensor]:
        if not (batch := self._batch) or not batch.picks:
            return {}
        logits = self.runner.last_logits(batch)
        return {sequence: logits[row] for row, sequence in batch.picks.items()}

    def drop_graphs(self, cause: str) -> None:
        self.runner.programs.drop(cause)

    def submit(self, request: RequestState) -> None:
        self.scheduler.submit(request)

    def cancel(self, request: RequestState) -> None:
        request.finished = True
        self.scheduler.release(request)
        self._rest_if_idle()

    def step(self) -> list[RequestState]:
        if self.scheduler.idle:
            return []
        with self._starting_over_on_failure(), self._running():
            return self._step()

    def job_shapes(self, workload: Workload) -> list[Shape]:
        return workload.shapes(self.scheduler.buckets, self.device.options.batch_size, self.runner.capacity)

    def warm_up(self, workload: Workload, progress: bool = False) -> None:
        """Runs everything that the job can reach once, on filler, so that no request waits for a graph to be built."""
        if self.measuring:
            return
        with self._starting_over_on_failure(), self._running(), self.decoder.uncounted():
            self._fit_slots(workload.beams)
            runner = self.runner
            runner.adopt()
            shapes, done = self.job_shapes(workload), list[Shape]()
            for shape in tqdm(shapes, desc="Warming up", unit="shape", disable=not (progress and shapes)):
                if done and shape.capacity > done[0].capacity:  # before the caches grow
                    self.proposer.warm_up(workload, done)
                    done = []
                done.append(shape)
                runner.reserve(shape.capacity)
                self.proposer.reserve(shape.capacity)
                runner.programs.cause = "warm-up"
                runner.clear_page(0)
                if workload.copies_pages(runner.buckets):
                    runner.copy_page(0, 0)
                runner.run(Batch(shape, {}, {}, {}, []))
            runner.sampler.warm_up(sampler_rungs(shapes, runner.buckets), workload.samplers, workload.beam_candidates)
            self.proposer.warm_up(workload, done)
            self.device.synchronize()
            runner.programs.cause = "not covered by warm-up"
        self._rest_if_idle()

    @contextmanager
    def _running(self) -> Iterator[None]:
        # The engine's tensors outlive the call, so they must not become inference tensors of the caller's.
        with torch.inference_mode(False), torch.no_grad(), self.device.explaining_memory("generating", MEMORY_REMEDY):
            yield

    @contextmanager
    def _starting_over_on_failure(self) -> Iterator[None]:
        """Half a step, or half an allocation, leaves the cache and the host at odds. Neither can be trusted."""
        try:
            yield
        except BaseException as error:
            for request in list(self.scheduler.running):
                request.fail(error)
                self.scheduler.release(request)
            self._release()
            self.scheduler.reset(self.scheduler.buckets)
            raise

    def _step(self) -> list[RequestState]:
        scheduler = self.scheduler
        if not scheduler.running:
            self._fit_slots(scheduler.widest)
        self.runner.adopt()
        scheduler.capacity = self.runner.capacity
        batch = self._batch = scheduler.plan()
        self.decode_steps += batch.shape.decodes and not batch.column
        results = self.runner.run(batch, self.proposer.before)
        if not batch.column:
            self.proposer.after(batch)
        news = scheduler.commit(batch, results)
        self._rest_if_idle()
        return news

    def _fit_slots(self, beams: int) -> None:
        """`batch_size` counts prompts, and each has a slot per beam. With pages, spare slots are kept."""
        buckets = self.scheduler.buckets
        if beams > buckets.beams or (beams < buckets.beams and buckets.in_place):
            self._release()
            self.scheduler.reset(buckets)
            slots = self.device.options.batch_size * beams
            buckets = dataclasses.replace(buckets, slots=slots, beams=beams)
            runner = Runner(self.decoder, buckets, self._eos_ids)  # first, since it may not fit
            self.proposer.start(runner)
            runner.programs.graphs_built = self.runner.programs.graphs_built
            runner.programs.cause = f"the batch changed to {slots} slots"
            self.runner = runner
            self.scheduler.reset(buckets)

    def _rest_if_idle(self) -> None:
        if self.scheduler.idle and self.scheduler.buckets.in_place and not self.device.options.keeps_cache:
            self._release()

    def _release(self) -> None:
        self.runner.release()
        self.proposer.release()
