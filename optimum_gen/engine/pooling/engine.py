"""`PoolingEngine`: the engine's interface over a model that embeds or reranks."""

import itertools
import time
from collections.abc import Iterator

import torch
from torch import Tensor

from optimum_gen.devices.base import Device
from optimum_gen.engine.interface import Stats, TokenLogits
from optimum_gen.engine.pooling.backbones import Backbone, Rows
from optimum_gen.engine.pooling.packing import Packing, PoolingShape
from optimum_gen.engine.programs import Programs, run_on_columns
from optimum_gen.engine.sleeping import free_caches, restore_caches
from optimum_gen.engine.warm_up import Workload
from optimum_gen.errors import DroppedError, GenerationError, InputError
from optimum_gen.fair_queue import FairQueue
from optimum_gen.loading.updating.catalog import Catalog
from optimum_gen.loading.updating.pooling import classifier_catalog
from optimum_gen.model.pooler import Pooler
from optimum_gen.progress import tracked
from optimum_gen.request import Output, PoolTask, Request

MEMORY_REMEDY = "Lower --prefill_chunk or --max_length, or add --bf16."
LOOKAHEAD = 256  # how many of the next texts a step chooses from


class PoolingEngine:
    """Each step packs the text whose turn it is with others that fit, and answers them all."""

    decoder = past_key_values = None  # it generates nothing, and keeps no cache

    def __init__(self, backbone: Backbone, pooler: Pooler, packing: Packing, device: Device) -> None:
        self.model = backbone.model
        self.device = device
        self.programs = Programs(device)
        self._backbone, self._pooler, self._packing = backbone, pooler, packing
        self._waiting: dict[int, Request] = {}  # by id
        self._turns = FairQueue[int]()  # of those
        self._alone: dict[int, Request] = {}  # their step gave NaN, which may have come from another text
        self._lost: dict[int, Output] = {}  # with a step that raised

    def submit(self, request_id: int, request: Request) -> None:
        if not isinstance(request.task, PoolTask):
            raise InputError("This model embeds or reranks, and cannot generate.")
        if request.max_length > self._packing.max_length:
            raise InputError(f"A text has {request.max_length} tokens, and the limit is {self._packing.max_length}.")
        self._waiting[request_id] = request
        self._turns.add(request_id, request.ticket)

    def cancel(self, request_id: int) -> None:
        for held in (self._waiting, self._alone, self._lost):
            held.pop(request_id, None)
        self._turns.discard(request_id)

    def step(self) -> list[Output]:
        if self._lost:
            lost, self._lost = self._lost, {}
            return list(lost.values())
        if self._alone:
            queue, ids = self._alone, [next(iter(self._alone))]
        else:
            queue, ids = self._waiting, list(itertools.islice(self._turns.upcoming(), LOOKAHEAD))
        if not ids:
            return []
        shape, packed = self._packing.pack([queue[request_id].max_length for request_id in ids])
        rows = [[queue[ids[index]] for index in row] for row in packed]
        taken = {ids[index]: queue.pop(ids[index]) for row in packed for index in row}
        if queue is self._waiting:
            self._turns.start(ids[0])  # the others only fill its step, which costs their callers no turn
        for request_id in taken:
            self._turns.discard(request_id)
        started = time.monotonic()
        try:
            vectors = list(self._pool(rows, self._run(shape, rows).cpu()))
        except BaseException as error:
            self._lost = {request_id: Output(request_id, error=DroppedError(error)) for request_id in taken}
            raise
        outputs, seconds = [], time.monotonic() - started
        for (request_id, request), vector in zip(taken.items(), vectors, strict=True):
            if vector.isfinite().all():
                outputs.append(Output(request_id, result=[vector.tolist()], running_seconds=seconds))
            elif len(taken) > 1:
                self._alone[request_id] = request
            else:
                fault = GenerationError("The model gave NaN or infinity for this text. Try --dtype float32.")
                outputs.append(Output(request_id, error=fault))
        return outputs

    def wake(self) -> None:
        """A step here never waits for anything but the device."""

    def warm_up(self, workload: Workload, progress: bool = False) -> None:
        """Builds every shape, whatever the workload: there are few."""
        if not self._packing.is_static:
            return
        shapes = [shape for shape in self._packing.shapes() if shape not in self.programs]
        for shape in tracked(shapes, "Warming up", "shapes", shown=progress):
            self._run(shape, []).cpu()

    def drop_graphs(self, cause: str) -> None:
        self.programs.drop(cause)

    def prompt_logits(self, token_ids: list[int]) -> Tensor:
        raise InputError("This model embeds or reranks, and has no logits.")

    def last_logits(self) -> dict[int, TokenLogits]:
        return {}

    def stats(self) -> Stats:
        waiting = len(self._waiting) + len(self._alone)
        rows = self.device.options.batch_size
        return Stats(waiting=waiting, running=0, rows=rows, graphs_built=self.programs.graphs_built)

    def weight_catalogs(self) -> list[Catalog]:
        return [classifier_catalog(self._pooler), self._backbone.catalog(self.device)]

    def forget_results(self) -> None:
        """Nothing is kept from one step to the next."""

    def free_cache(self) -> None:
        free_caches(self._backbone.caches, self.programs)

    def restore_cache(self) -> None:
        restore_caches(self._backbone.caches, self.programs, self._backbone.group)

    def _run(self, shape: PoolingShape, rows: Rows) -> Tensor:
        device, backbone = self.device, self._backbone
        filler: Rows = [[] for _ in range(shape.rows - len(rows))]
        columns = backbone.columns(shape, [*rows, *filler])
        with torch.inference_mode(False), torch.no_grad(), device.explaining_memory("reading texts", MEMORY_REMEDY):
            if not self._packing.is_static:  # a program for each of its many shapes would only hold memory
                return backbone.states(shape, {name: torch.tensor(column) for name, column in columns.items()})
            if shape not in self.programs:
                device.expect_compilations(backbone.num_layers)
            capture = device.should_capture(is_decode=False, tokens=shape.rows * shape.width)
            return run_on_columns(self.programs, shape, backbone.states, columns, capture)

    def _pool(self, rows: Rows, states: Tensor) -> Iterator[Tensor]:
        """Each text's embedding or scores, in the order of the rows."""
        for row, row_states in zip(rows, states, strict=False):
            start = 0
            for request in row:
                task, token_ids = request.task, request.prompt.token_ids
                assert isinstance(task, PoolTask)
                own = row_states[start : start + len(token_ids)]
                yield self._pooler(own, token_ids, task.first_pooled, task.dimensions)
                start += len(token_ids)
