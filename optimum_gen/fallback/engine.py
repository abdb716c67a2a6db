"""The engine's interface over a plain transformers model: one request at a time, a token a step."""

from collections import OrderedDict
from collections.abc import Collection

import torch
from torch import Tensor

from optimum_gen.cache.pages import PageAllocator
from optimum_gen.devices.base import Device
from optimum_gen.devices.cpu.device import CpuDevice
from optimum_gen.engine.beam import BeamSearch
from optimum_gen.engine.buckets import SCORE_TOKENS
from optimum_gen.engine.programs import Programs
from optimum_gen.engine.sampler import Sampler, token_result
from optimum_gen.engine.sequence import Sequence
from optimum_gen.engine.session import Stats
from optimum_gen.engine.state import RequestState, Results, Scoring
from optimum_gen.engine.warm_up import Workload
from optimum_gen.fallback.drivers import Driver, Steps, forward
from optimum_gen.model.family import Module
from optimum_gen.options import Options
from optimum_gen.parallel.group import Group
from optimum_gen.sampling import functions

MEMORY_REMEDY = "Lower --max_new_tokens or --max_input_tokens, or add --bf16."


class PlainEngine:
    """Requests never overlap, since some models keep state in their modules. The engine's own picker runs on the
    host, so seeds, penalties and stopping act as they do for a family.
    """

    decoder = past_key_values = None  # layers and cache belong to the model's own code

    def __init__(self, model: Module, driver: Driver, device: Device, vocab_size: int, eos_ids: Collection[int]):
        self.model, self.device = model, device
        self.decode_steps = 0
        self._driver, self._vocab_size, self._eos_ids = driver, vocab_size, eos_ids
        self._queue: OrderedDict[RequestState, None] = OrderedDict()  # the first is running
        self._sampler: Sampler | None = None
        self._logits: dict[Sequence, Tensor] = {}
        self._steps: Steps | None = None  # of the running sequence

    def submit(self, request: RequestState) -> None:
        self._queue[request] = None

    def cancel(self, request: RequestState) -> None:
        request.finished = True
        self._queue.pop(request, None)
        if request.sampler_rows and self._steps is not None:
            steps, self._steps = self._steps, None
            steps.close()
        request.sampler_rows = []

    def step(self) -> list[RequestState]:
        if not self._queue:
            return []
        request, self._logits = next(iter(self._queue)), {}
        request.sampler_rows = list(range(request.width))
        try:
            with torch.inference_mode(False), self.device.explaining_memory("generating", MEMORY_REMEDY):
                if isinstance(request, Scoring):
                    self._score_next_continuation(request)
                elif isinstance(request, Sequence):
                    self._extend(request)
        except BaseException as error:
            request.fail(error)
            raise
        finally:
            if request.finished:
                self.cancel(request)
        return [request] if request.finished or isinstance(request, Sequence) else []

    def stats(self) -> Stats:
        count = len(self._queue)
        return Stats(waiting=max(count - 1, 0), running=min(count, 1), rows=1, decode_steps=self.decode_steps)

    def last_logits(self) -> dict[Sequence, Tensor]:
        return self._logits

    def warm_up(self, workload: Workload, progress: bool = False) -> None:
        """No shape is known ahead, so there is nothing to build."""

    def drop_graphs(self, cause: str) -> None:
        """It holds none of its own."""

    def _extend(self, sequence: Sequence) -> None:
        self.decode_steps += bool(sequence.num_sampled)
        if isinstance(sequence, BeamSearch):
            # Each beam is read whole, since a cache of unknown form cannot be copied from one beam to another.
            logits = {beam: forward(self.model, beam.prompt + beam.token_ids)[-1] for beam in sequence.sequences()}
            sequence.advance(self._pick(logits, sequence.width), PageAllocator())
            return
        if self._steps is None:
            self._steps = self._driver(sequence.prompt, sequence.max_new_tokens)
        row = self._steps.send(sequence.token_ids[-1]) if sequence.num_sampled else next(self._steps)
        [result] = self._pick({sequence: row}, 1)[sequence]
        sequence.num_sampled += 1
        sequence.accept(result)

    def _pick(self, logits: dict[Sequence, Tensor], rows: int) -> Results:
        if self._sampler is None or self._sampler.slots != rows:
            programs = Programs(CpuDevice(Options(device="cpu", use_hpu_graphs=False)))
            self._sampler = Sampler(programs, Group(), [rows], self._vocab_size, self._eos_ids)
        sampler, picks = self._sampler, dict(enumerate(logits))
        self._logits = {sequence: self._in_vocabulary(row) for sequence, row in logits.items()}
        sampler.take_likeliest(
            torch.stack(([*self._logits.values()] * rows)[:rows]), torch.tensor(sampler.cells(picks, rows))
        )
        return sampler.pick(picks, rows) or sampler.read(dict.fromkeys(logits, 1))

    def _score_next_continuation(self, scoring: Scoring) -> None:
        targets = scoring.continuation
        logits = forward(self.model, (scoring.context + targets)[:-1])[-len(targets) :]
        parts = zip(logits.split(SCORE_TOKENS), torch.tensor(targets).split(SCORE_TOKENS), strict=True)
        details = [row for part, own in parts for row in functions.describe(self._in_vocabulary(part), own).tolist()]
        scoring.accept(list(map(token_result, targets, details)))

    def _in_vocabulary(self, logits: Tensor) -> Tensor:
        """Some output heads are padded beyond the config's vocabulary."""
        return logits.float().cpu()[..., : self._vocab_size]
