"""The engine's interface over a plain transformers model: one request at a time, a token a step."""

import torch
from torch import Tensor

from optimum_gen.cache.pages import PageAllocator
from optimum_gen.devices.base import Device
from optimum_gen.devices.cpu.device import CpuDevice
from optimum_gen.engine.batch import Results
from optimum_gen.engine.interface import Stats, TokenLogits
from optimum_gen.engine.programs import Programs
from optimum_gen.engine.sampler import Sampler, token_result
from optimum_gen.engine.scoring import Scoring
from optimum_gen.engine.sequence import Sequence
from optimum_gen.engine.shapes import SCORE_TOKENS
from optimum_gen.engine.state import RequestState, RopeLimits
from optimum_gen.engine.tasks import new_state
from optimum_gen.engine.warm_up import Workload
from optimum_gen.errors import DroppedError
from optimum_gen.fair_queue import FairQueue
from optimum_gen.fallback.drivers import Driver, Steps, forward
from optimum_gen.loading.updating.catalog import Catalog
from optimum_gen.loading.updating.plain import plain_catalog
from optimum_gen.model.family import Module
from optimum_gen.options import Options
from optimum_gen.parallel.group import Group
from optimum_gen.request import Output, Request
from optimum_gen.sampling import functions
from optimum_gen.text.vocabulary import Vocabulary

MEMORY_REMEDY = "Lower --max_new_tokens or --max_input_tokens, or add --bf16."


class PlainEngine:
    """The engine of a model without a family. Requests never overlap, since some models keep state in their modules.

    The core's own sampler runs on the host, so seeds, penalties and stopping act as they do for a family.
    """

    decoder = past_key_values = None  # layers and cache belong to the model's own code

    def __init__(self, model: Module, driver: Driver, device: Device, vocab_size: int, vocabulary: Vocabulary):
        self.model = model
        self.device = device
        self.decode_steps = 0
        self._driver = driver
        self._vocab_size = vocab_size
        self._vocabulary = vocabulary
        self._states: dict[int, RequestState] = {}  # by id, until their last output
        self._queue = FairQueue[RequestState]()
        self._running: RequestState | None = None
        self._sampler: Sampler | None = None
        self._logits: dict[Sequence, Tensor] = {}
        self._steps: Steps | None = None  # of the running sequence

    def submit(self, request_id: int, request: Request) -> None:
        state = self._states[request_id] = new_state(request_id, request, self._vocabulary, RopeLimits())
        self._queue.add(state, request.ticket)

    def cancel(self, request_id: int) -> None:
        state = self._states.pop(request_id, None)
        if state is None:
            return
        self._queue.discard(state)
        if state is self._running:
            self._running = None
            self._close_steps()

    def step(self) -> list[Output]:
        if not self._states:
            return []
        if self._running is None:
            self._running = self._queue.first()
            self._queue.start(self._running)
        state = self._running
        state.note_admitted()
        state.sampler_rows = list(range(state.num_beams))
        self._logits = {}
        try:
            with torch.inference_mode(False), self.device.explaining_memory("generating", MEMORY_REMEDY):
                has_output = state.finished or state.accept(self._run(state), PageAllocator())
        except BaseException as error:
            state.fail(DroppedError(error))  # the next step reports it
            self._close_steps()
            raise
        if state.finished:
            self.cancel(state.id)
        return [state.timed_output()] if has_output else []

    def wake(self) -> None:
        """A step here never waits for anything but the device."""

    def stats(self) -> Stats:
        count = len(self._states)
        return Stats(waiting=max(count - 1, 0), running=min(count, 1), rows=1, decode_steps=self.decode_steps)

    def prompt_logits(self, token_ids: list[int]) -> Tensor:
        return forward(self.model, token_ids).cpu().float()

    def last_logits(self) -> dict[int, TokenLogits]:
        return {each.id: TokenLogits(each.num_sampled - 1, logits) for each, logits in self._logits.items()}

    def warm_up(self, workload: Workload, progress: bool = False) -> None:
        """No shape is known ahead, so there is nothing to build."""

    def drop_graphs(self, cause: str) -> None:
        """It holds none of its own."""

    def weight_catalogs(self) -> list[Catalog]:
        return [plain_catalog(self.model)]

    def forget_results(self) -> None:
        """Nothing is kept from one request to the next."""

    def free_cache(self) -> None:
        """Each request's cache has gone with it, but the allocator may still hold the memory."""
        self.device.trim_memory()

    def restore_cache(self) -> None:
        """Each request makes its own."""

    def _run(self, state: RequestState) -> Results:
        if isinstance(state, Scoring):
            return self._score_next_continuation(state)
        assert isinstance(state, Sequence)
        if state.num_sampled:
            self.decode_steps += 1
        if state.is_beam:
            # Each beam is computed whole, since a cache of unknown form cannot be copied from one beam to another.
            logits = {beam: forward(self.model, beam.prompt + beam.token_ids)[-1] for beam in state.sequences()}
            return self._pick(logits, state.num_beams)
        results = self._pick({state: self._next_logits(state)}, 1)
        state.num_sampled += 1
        return results

    def _next_logits(self, sequence: Sequence) -> Tensor:
        if self._steps is not None:
            return self._steps.send(sequence.token_ids[-1])
        self._steps = self._driver(sequence.prompt, sequence.max_new_tokens)
        logits = next(self._steps)
        for token in sequence.token_ids:  # those that it resumes from
            logits = self._steps.send(token)
        return logits

    def _close_steps(self) -> None:
        steps, self._steps = self._steps, None
        if steps is not None:
            steps.close()

    def _pick(self, logits: dict[Sequence, Tensor], rows: int) -> Results:
        if self._sampler is None or self._sampler.max_rows != rows:
            programs = Programs(CpuDevice(Options(device="cpu", use_hpu_graphs=False)))
            self._sampler = Sampler(programs, Group(), [rows], self._vocab_size, self._vocabulary.eos_ids)
        sampler, picks = self._sampler, dict(enumerate(logits))
        self._logits = {sequence: self._in_vocabulary(row) for sequence, row in logits.items()}
        sampler.take_likeliest(
            torch.stack(([*self._logits.values()] * rows)[:rows]), torch.tensor(sampler.cells(picks, rows))
        )
        return sampler.pick(picks, rows) or sampler.read(dict.fromkeys(logits, 1))

    def _score_next_continuation(self, scoring: Scoring) -> Results:
        targets = scoring.continuation
        logits = forward(self.model, (scoring.prompt + targets)[:-1])[-len(targets) :]
        parts = zip(logits.split(SCORE_TOKENS), torch.tensor(targets).split(SCORE_TOKENS), strict=True)
        details = [row for part, own in parts for row in functions.describe(self._in_vocabulary(part), own).tolist()]
        return {scoring: list(map(token_result, targets, details))}

    def _in_vocabulary(self, logits: Tensor) -> Tensor:
        """Some output heads are padded beyond the config's vocabulary."""
        return logits.float().cpu()[..., : self._vocab_size]
