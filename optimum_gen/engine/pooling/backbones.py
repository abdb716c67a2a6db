"""The two kinds of model whose states are pooled. Each turns rows of texts into columns, and columns into states."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from optimum_gen.cache.pool import Cache
from optimum_gen.cache.states import idle_move
from optimum_gen.devices.base import Device
from optimum_gen.engine.pooling.packing import LEAST_WIDTH, PoolingShape, power_of_two
from optimum_gen.layers.backends import Columns, Layout, SlotAttention
from optimum_gen.layers.backends.base import padded_rows
from optimum_gen.layers.step import StateRows, Step
from optimum_gen.loading.updating.catalog import Catalog
from optimum_gen.loading.updating.decoders import decoder_catalog
from optimum_gen.loading.updating.pooling import encoder_catalog
from optimum_gen.model.decoder import Decoder
from optimum_gen.model.encoder import Encoder
from optimum_gen.model.family import Module
from optimum_gen.parallel.group import Group
from optimum_gen.request import PoolTask, Request

Rows = Sequence[Sequence[Request]]  # the texts of each row of a step. A row of filler has none


class Backbone(Protocol):
    """A model without its head."""

    model: Module
    num_layers: int
    group: Group
    caches: list[Cache]

    def catalog(self, device: Device) -> Catalog:
        """Its weights, for an update."""

    def columns(self, shape: PoolingShape, rows: Rows) -> Columns:
        """A step's inputs, on the host."""

    def states(self, shape: PoolingShape, inputs: dict[str, Tensor]) -> Tensor:
        """The last states [rows, width, features]. It runs on the device, perhaps only once as Python."""


class EncoderBackbone:
    """An encoder. A row holds several texts, which a mask keeps apart."""

    def __init__(self, encoder: Encoder) -> None:
        self.model = encoder
        self.num_layers = len(encoder.layers)
        self.group = Group()
        self.caches: list[Cache] = []

    def catalog(self, device: Device) -> Catalog:
        return encoder_catalog(self.model, device)

    def columns(self, shape: PoolingShape, rows: Rows) -> Columns:
        columns: dict[str, list[int]] = {"tokens": [], "positions": [], "token_types": [], "texts": []}
        for index, row in enumerate(rows):
            for number, request in enumerate(row, start=1):
                assert isinstance(request.task, PoolTask)
                token_ids = request.prompt.token_ids
                columns["tokens"] += token_ids
                columns["positions"] += self.model.positions(token_ids)
                columns["token_types"] += request.task.token_types or [0] * len(token_ids)
                columns["texts"] += [number] * len(token_ids)
            for column in columns.values():  # the padding is a text of its own, number 0
                column += [0] * ((index + 1) * shape.width - len(column))
        return columns

    def states(self, shape: PoolingShape, inputs: dict[str, Tensor]) -> Tensor:
        return self.model(**{name: column.view(shape) for name, column in inputs.items()})


class DecoderBackbone:
    """A decoder family. A row holds one text, and the KV cache is scratch space that every step overwrites."""

    def __init__(self, decoder: Decoder, max_tokens: int) -> None:
        self.model = decoder.model
        self.num_layers = len(decoder.layers)
        self._decoder, self._max_tokens = decoder, max_tokens
        self._cache = decoder.new_cache(1, max_tokens, states=1)
        self._cache.is_lazy = decoder.device.name == "cpu"
        self._cache.allocate()
        self.group, self.caches = decoder.group, [self._cache]
        decoder.device.flush()

    def catalog(self, device: Device) -> Catalog:
        return decoder_catalog(self._decoder)

    def columns(self, shape: PoolingShape, rows: Rows) -> Columns:
        texts = [row[0].prompt.token_ids if row else [0] for row in rows]
        # Padding repeats the last token at its own position, and is written behind it, where the mask hides it.
        return {
            "tokens": padded_rows(texts, shape.width),
            "positions": padded_rows([range(len(text)) for text in texts], shape.width),
            "writes": padded_rows([range(shape.width)] * shape.rows, shape.width),
            "slots": list(range(shape.rows)),
            "lengths": [len(text) for text in texts],
        }

    def states(self, shape: PoolingShape, inputs: dict[str, Tensor]) -> Tensor:
        decoder, slot = self._decoder, max(power_of_two(shape.width), LEAST_WIDTH)
        grid = self._cache.grid._replace(pages=self._max_tokens // slot, page_size=slot)
        layout = Layout(grid, shape.width, shape.width, slot, decodes=False, dtype=decoder.device.dtype)
        tokens, positions = inputs["tokens"].view(shape), inputs["positions"].view(shape)
        attention, mask = SlotAttention.prepare(inputs, positions, layout)
        step = Step(tokens, positions, inputs["lengths"], attention, mask, None, grid)
        if decoder.architecture.is_recurrent:
            reads, writes = (torch.full_like(inputs["slots"], row) for row in idle_move(self._cache.states))
            step = step._replace(states=StateRows(reads, writes))
        return decoder.last_states(step, self._cache.buffers)
