"""The engine's interface over a plain transformers model: one request at a time, a token a step."""

from collections.abc import Collection

import torch
from torch import Tensor

from optimum_gen.devices.base import Device
from optimum_gen.devices.cpu.device import CpuDevice
from optimum_gen.engine import sampling
from optimum_gen.engine.beam import BeamSearch
from optimum_gen.engine.buckets import SCORE_TOKENS, Buckets, Shape
from optimum_gen.engine.loop import accept_scores, accept_token
from optimum_gen.engine.picker import Picker, token_result
from optimum_gen.engine.programs import Programs
from optimum_gen.engine.scheduler import Scheduler
from optimum_gen.engine.sequence import Request, Scoring, Sequence
from optimum_gen.engine.warm_up import Workload
from optimum_gen.fallback.drivers import Driver, Steps, forward
from optimum_gen.family import Module
from optimum_gen.options import Options
from optimum_gen.parallel.group import Group

MEMORY_REMEDY = "Lower --max_new_tokens or --max_input_tokens, or add --bf16."
FIRST_TURN = torch.zeros(1, dtype=torch.long, device="cpu")


class PlainEngine:
    """Requests never overlap, since some models keep state in their modules. The engine's own picker runs on the
    host, so seeds, penalties and stopping act as they do for a family.
    """

    graphs_built = 0
    past_key_values = None  # the cache belongs to the model's own code

    def __init__(self, model: Module, driver: Driver, device: Device, vocab_size: int, eos_ids: Collection[int]):
        self.model, self.device = model, device
        self.decode_steps = 0
        self.just_picked: dict[int, Sequence] = {}
        self.scheduler = Scheduler(_buckets(slots=1))
        self._driver, self._vocab_size, self._eos_ids = driver, vocab_size, eos_ids
        self._host = CpuDevice(Options(device="cpu"))
        self._picker = self._new_picker(slots=1)
        self._steps: Steps | None = None  # of the running sequence

    def submit(self, request: Request) -> None:
        self.scheduler.submit(request)

    def cancel(self, request: Request) -> None:
        request.finished = True
        if request.slots and self._steps is not None:
            steps, self._steps = self._steps, None
            steps.close()
        self.scheduler.release(request)

    def step(self) -> list[Request]:
        if self.scheduler.idle:
            return []
        request = self.scheduler.running[0] if self.scheduler.running else self._admit()
        self.just_picked = {}
        try:
            with torch.inference_mode(False), self.device.explaining_memory("generating", MEMORY_REMEDY):
                self._advance(request)
        except BaseException as error:
            request.failure = error
            self.cancel(request)
            raise
        if request.finished:
            self.cancel(request)
        return [request] if request.finished or isinstance(request, Sequence) else []

    def last_logits(self) -> Tensor:
        return self._picker.logits.clone()

    def job_shapes(self, lengths: Collection[tuple[int, int]], stops_early: bool = True) -> list[Shape]:
        return []

    def warm_up(self, workload: Workload, progress: bool = False) -> None:
        """No shape is known ahead, so there is nothing to build."""

    def drop_graphs(self, cause: str) -> None:
        """It holds none of its own."""

    def _new_picker(self, slots: int) -> Picker:
        with torch.inference_mode(False):
            return Picker(Programs(self._host), Group(), slots, self._vocab_size, self._eos_ids)

    def _admit(self) -> Request:
        width = next(iter(self.scheduler.waiting)).width
        if width != self._picker.slots:
            self.scheduler.resize(_buckets(slots=width))
            self._picker = self._new_picker(slots=width)
        [request] = self.scheduler.admit()
        return request

    def _advance(self, request: Request) -> None:
        if isinstance(request, Scoring):
            self._score_next_continuation(request)
            return
        assert isinstance(request, Sequence)
        self.decode_steps += bool(request.picked)
        if isinstance(request, BeamSearch):
            self._extend_beams(request)
        else:
            self._extend(request)

    def _extend(self, sequence: Sequence) -> None:
        picker = self._picker
        if self._steps is None:
            self._steps = self._driver(sequence.prompt, sequence.max_new_tokens)
            picker.set_seen(0, sequence.prompt)
            logits = next(self._steps)
        else:
            logits = self._steps.send(sequence.token_ids[-1])
        picker.take_likeliest(self._in_vocabulary(logits)[None], FIRST_TURN)
        if candidates := sampling.candidates_needed([sequence.params], self._vocab_size):
            picker.sample({0: sequence}, candidates, turn=0)
        sequence.picked += 1
        accept_token(sequence, picker.read(with_details=bool(candidates))[0][0])
        self.just_picked = {0: sequence}

    def _extend_beams(self, search: BeamSearch) -> None:
        """Each beam is read whole, since a cache of unknown form cannot be copied from one beam to another."""
        beams = search.beams()
        for slot, beam in beams.items():
            self._picker.logits[slot] = self._in_vocabulary(forward(self.model, beam.prompt + beam.token_ids)[-1])
        search.advance(self._picker.options(beams, search.candidates))

    def _score_next_continuation(self, scoring: Scoring) -> None:
        chunks = scoring.chunks
        while not chunks[0].span.scored:
            chunks.popleft()
        index = chunks[0].continuation
        logits = forward(self.model, (scoring.context + scoring.continuations[index])[:-1])
        while not scoring.finished and chunks[0].continuation == index:
            chunk = chunks.popleft()
            targets, own = chunk.targets or [], self._in_vocabulary(logits[chunk.span.start : chunk.span.stop])
            details = sampling.describe(own, torch.tensor(targets)).tolist()
            accept_scores(scoring, chunk, list(map(token_result, targets, details)))

    def _in_vocabulary(self, logits: Tensor) -> Tensor:
        """Some output heads are padded beyond the config's vocabulary."""
        return logits.float().cpu()[..., : self._vocab_size]


def _buckets(slots: int) -> Buckets:
    return Buckets(slots, bucket_size=0, prefill_chunk=SCORE_TOKENS)
