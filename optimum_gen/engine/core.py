"""The engine of a built-in family. In each step the scheduler plans, the runner executes, and the scheduler commits."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor

from optimum_gen.cache.pool import Cache
from optimum_gen.engine.batch import Batch
from optimum_gen.engine.image_positions import require_whole_chunk
from optimum_gen.engine.image_runner import ImageRunner
from optimum_gen.engine.interface import Stats, TokenLogits
from optimum_gen.engine.runner import Runner
from optimum_gen.engine.scheduler import Scheduler
from optimum_gen.engine.shapes import ProgramList, Shape, Shapes
from optimum_gen.engine.sleeping import free_caches, restore_caches
from optimum_gen.engine.speculative.draft_head import DraftHead
from optimum_gen.engine.speculative.drafter import Drafter
from optimum_gen.engine.speculative.proposer import Proposer
from optimum_gen.engine.state import RequestState, RopeLimits
from optimum_gen.engine.tasks import new_state
from optimum_gen.engine.warm_up import Workload
from optimum_gen.errors import DroppedError, InputError
from optimum_gen.loading.updating.catalog import Catalog
from optimum_gen.loading.updating.decoders import decoder_catalog, prediction_head_catalog, vision_catalog
from optimum_gen.loading.vision import VisionEncoder
from optimum_gen.model.decoder import Decoder
from optimum_gen.progress import tracked
from optimum_gen.request import Output, Request
from optimum_gen.text.vocabulary import Vocabulary

MEMORY_REMEDY = (
    "Lower --batch_size, --max_new_tokens, --max_input_tokens or --prefill_chunk; "
    "or add --limit_hpu_graphs, a larger --bucket_size or --bf16; or use more cards."
)


class EngineCore:
    """Continuous batching: requests join and leave the running batch between steps. Each rank has one."""

    def __init__(
        self,
        decoder: Decoder,
        shapes: Shapes,
        vocabulary: Vocabulary,
        measuring: bool = False,
        proposer: Proposer | None = None,
        vision: VisionEncoder | str = "This model reads no images.",
    ) -> None:
        """While `measuring` for FP8, nothing but real tokens may run: no filler, no draft, no step past a stop.

        `vision` is the model's encoder, or else what a request with images is refused with.
        """
        self._vision = vision
        self.decoder = decoder
        self.model = decoder.model
        self.device = decoder.device
        self.measuring = measuring
        if measuring:
            shapes = dataclasses.replace(shapes, draft_tokens=0)
        self.drafter = Drafter(self.device.step_overhead, proposer)
        self.proposer = self.drafter.proposer
        self.scheduler = Scheduler(shapes, self.drafter, 1 if measuring else self.device.read_interval)
        self.decode_steps = 0
        self._vocabulary = vocabulary
        self._rope_limits = RopeLimits(decoder.architecture.trained_length, decoder.architecture.reread_length)
        self._states: dict[int, RequestState] = {}  # by id, until their last output
        self._lost: dict[int, RequestState] = {}  # those of them that a failed step took with it
        self._last_batch: Batch | None = None
        with self._running():
            self.runner = self._new_runner(shapes)
            self.proposer.start(self.runner)

    @property
    def past_key_values(self) -> list[list[Tensor]] | None:
        cache = self.runner.cache
        if cache is None or not self.scheduler.shapes.has_slots:
            return None
        self.proposer.note_cache_exposed()
        return cache.pairs

    def stats(self) -> Stats:
        scheduler = self.scheduler
        return Stats(
            waiting=len(scheduler.waiting),
            running=len(scheduler.running),
            rows=scheduler.shapes.max_rows,
            graphs_built=self.runner.programs.graphs_built,
            decode_steps=self.decode_steps,
            drafted=self.drafter.drafted,
            accepted=self.drafter.accepted,
            pages=scheduler.pages.count,
            pages_held=scheduler.pages.count - scheduler.pages.available,
            window_pages_held=scheduler.window_pages_held,
            preempted=scheduler.preempted,
        )

    def prompt_logits(self, token_ids: list[int]) -> Tensor:
        with torch.no_grad():
            return self.model(torch.tensor([token_ids]).to(self.model.device)).logits.cpu()[0].float()

    def last_logits(self) -> dict[int, TokenLogits]:
        batch = self._last_batch
        if not batch or not batch.picks:
            return {}
        logits = self.runner.last_logits(batch)
        return {each.id: TokenLogits(each.num_sampled - 1, logits[row]) for row, each in batch.picks.items()}

    def drop_graphs(self, cause: str) -> None:
        self.runner.programs.drop(cause)

    def submit(self, request_id: int, request: Request) -> None:
        if request.prompt.images and isinstance(self._vision, str):
            raise InputError(self._vision)
        for image in request.prompt.images:
            require_whole_chunk(image, self.scheduler.shapes.prefill_chunk)
        state = new_state(request_id, request, self._vocabulary, self._rope_limits)
        self.scheduler.submit(state)
        self._states[request_id] = state

    def cancel(self, request_id: int) -> None:
        state = self._states.pop(request_id, None)
        if state is None:
            return
        self._lost.pop(request_id, None)
        state.finished = True
        self.scheduler.release(state)
        self._rest_if_idle()

    def step(self) -> list[Output]:
        if self._lost:
            updated = list(self._lost.values())
            self._lost.clear()
        elif self.scheduler.idle:
            return []
        else:
            with self._starting_over_on_failure(), self._running():
                updated = self._step()
        for state in updated:
            if state.finished:
                del self._states[state.id]
        return [state.timed_output() for state in updated]

    def wake(self) -> None:
        """A step here never waits for anything but the device."""

    def programs(self, workload: Workload) -> ProgramList:
        if self.runner.images is None or not self.device.builds_per_shape:  # a CPU has nothing to prepare for them
            workload = dataclasses.replace(workload, images=None)
        return self.scheduler.shapes.programs(workload, self.runner.capacity)

    def warm_up(self, workload: Workload, progress: bool = False) -> None:
        """Runs everything that the job can reach once, on filler, so that no request waits for a graph to be built."""
        if self.measuring:
            return
        with self._starting_over_on_failure(), self._running(), self.decoder.uncounted():
            self._fit_rows(workload.beams)
            runner = self.runner
            runner.adopt()
            programs = self.programs(workload)
            steps = programs.steps
            done: list[Shape] = []
            for shape in tracked(steps, "Warming up", "shapes", shown=progress):
                if done and shape.capacity > done[0].capacity:  # before the caches grow
                    self.proposer.warm_up(workload, done)
                    done = []
                done.append(shape)
                runner.reserve(shape.capacity)
                self.proposer.reserve(shape.capacity)
                runner.programs.cause = "warm-up"
                runner.warm_up_page_work(programs.page_work)
                runner.warm_up_step(shape)
            runner.warm_up_sampler(programs)
            if runner.images:
                runner.images.warm_up(programs.encoder_sizes)
            self.proposer.warm_up(workload, done)
            self.device.synchronize()
            runner.programs.cause = "not covered by warm-up"
        self._rest_if_idle()

    def weight_catalogs(self) -> list[Catalog]:
        """A draft model is not among them. It keeps its weights, and can still change no answer."""
        catalogs = []
        if isinstance(self._vision, VisionEncoder):
            catalogs.append(vision_catalog(self._vision))
        if isinstance(self.proposer, DraftHead):
            catalogs.append(prediction_head_catalog(self.proposer.decoder, self.decoder))
        return [*catalogs, decoder_catalog(self.decoder)]

    def forget_results(self) -> None:
        self._forget_prefixes()
        if self.runner.images:
            self.runner.images.forget_features()

    def free_cache(self) -> None:
        with self._running():
            self.runner.adopt()
            self._forget_prefixes()
            free_caches(self._caches(), self.runner.programs)

    def restore_cache(self) -> None:
        with self._running(), self.decoder.uncounted():
            restore_caches(self._caches(), self.runner.programs, self.decoder.group)

    def _forget_prefixes(self) -> None:
        """Snapshots of recurrent states go with them. The tensors stay, and a page is cleared before its next use."""
        self.scheduler.reset(self.scheduler.shapes)
        self.proposer.forget_prefixes()

    def _caches(self) -> list[Cache]:
        runners = [self.runner, *self.proposer.runners()]
        return [pool.cache for runner in runners for pool in runner.pools if pool.cache is not None]

    @contextmanager
    def _running(self) -> Iterator[None]:
        # The engine's tensors outlive the call, so they must not become inference tensors of the caller's.
        normal_mode = torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext()
        with normal_mode, torch.no_grad(), self.device.explaining_memory("generating", MEMORY_REMEDY):
            yield

    @contextmanager
    def _starting_over_on_failure(self) -> Iterator[None]:
        """Half a step, or half an allocation, leaves the cache and the host at odds. Neither can be trusted."""
        try:
            yield
        except BaseException as error:
            # A request that finished within the step is no longer running, and its output was lost too.
            for state in self._states.values():
                if state not in self.scheduler.waiting:
                    state.fail(DroppedError(error))
                    self.scheduler.release(state)
                    self._lost[state.id] = state
            self._release()
            self.scheduler.reset(self.scheduler.shapes)
            raise

    def _new_runner(self, shapes: Shapes) -> Runner:
        runner = Runner(self.decoder, shapes, self._vocabulary.eos_ids)
        if isinstance(self._vision, VisionEncoder):
            runner.images = ImageRunner(self._vision, self.decoder.architecture, runner.programs)
        return runner

    def _step(self) -> list[RequestState]:
        scheduler = self.scheduler
        if not scheduler.running:
            self._fit_rows(scheduler.most_beams)
        self.runner.adopt()
        scheduler.capacity = self.runner.capacity
        batch = self._last_batch = scheduler.plan()
        if batch.shape.decodes and not batch.column:
            self.decode_steps += 1
        results = self.runner.run(batch, self.proposer.before)
        if not batch.column:
            self.proposer.after(batch)
        updated = scheduler.commit(batch, results)
        self._rest_if_idle()
        return updated

    def _fit_rows(self, beams: int) -> None:
        """Give each of `batch_size` requests a row for each beam. With pages, spare rows are kept."""
        shapes = self.scheduler.shapes
        if beams > shapes.beams or (beams < shapes.beams and shapes.has_slots):
            self._release()
            self.scheduler.reset(shapes)
            max_rows = self.device.options.batch_size * beams
            shapes = dataclasses.replace(shapes, max_rows=max_rows, beams=beams)
            runner = self._new_runner(shapes)  # first, since it may not fit
            self.proposer.start(runner)
            runner.programs.graphs_built = self.runner.programs.graphs_built
            runner.programs.cause = f"the batch changed to {max_rows} rows"
            self.runner = runner
            self.scheduler.reset(shapes)

    def _rest_if_idle(self) -> None:
        if self.scheduler.idle and self.scheduler.shapes.has_slots and not self.device.options.keeps_cache:
            self._release()

    def _release(self) -> None:
        self.runner.release()
        self.proposer.release()
