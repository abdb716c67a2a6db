"""What each rank will hold and read, summed over the loader's own module tree without its weights."""

import math
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn

from optimum_gen.cache.specs import PerText, PerToken, Recurrent
from optimum_gen.cache.states import SPARE_STATES
from optimum_gen.devices.kernels import Kernels
from optimum_gen.engine.buckets import Buckets
from optimum_gen.fp8.adapt import compressor_settings
from optimum_gen.fp8.config import QuantConfig
from optimum_gen.fp8.selection import Selection
from optimum_gen.loading.adapters import Adapter
from optimum_gen.loading.build import build_skeleton, weight_splits
from optimum_gen.loading.unmerged import factor_splits, stacked_ranks
from optimum_gen.model import registry
from optimum_gen.model.config_fields import Config
from optimum_gen.model.family import Architecture, Family, Module
from optimum_gen.options import Options
from optimum_gen.parallel.group import Group
from optimum_gen.parallel.plan import INPUT_AXIS, Shard, Split
from optimum_gen.planning.graphs import Program

EXPERT = re.compile(r"\.experts\.(\d+)\.")
# Upper bounds, in bytes, on the engine's small tensors. Tests hold the stand-in's memory to the total.
INPUTS_PER_TOKEN, INPUTS_PER_SLOT = 64, 128  # of each program
INPUTS_PER_PAGE = 24
OUTPUTS_PER_TOKEN = 256  # a scored token's alternatives are the most
TABLES_PER_TOKEN_ID, HISTORY_PER_SLOT, ROTARY_TABLES = 32, 2048, 8192


@dataclass(frozen=True)
class Footprint:
    """One rank, in bytes unless named otherwise."""

    shard: Shard
    weights: int
    weights_while_loading: int  # FP8 starts from high precision
    cache_per_position: tuple[int, ...]  # of one row, for each layer
    vocab_size: int
    # The least that a step can do: its tokens all choose the same experts, and those are spread evenly over ranks.
    weights_read: float
    layer_products: float  # multiply-adds per token
    head_products: float
    graph_per_token: int  # what a captured step keeps
    values_per_position: tuple[int, ...]  # cached, for each layer
    blocks_per_page: int  # a page's heads, for each count of heads that some layer has
    state_per_text: int  # of all recurrent layers

    def cache(self, buckets: Buckets, capacity: int) -> int:
        return sum(self.cache_per_position) * math.prod(buckets.allocation(capacity)) + self.states(buckets)

    def states(self, buckets: Buckets) -> int:
        return self.state_per_text * (buckets.states + SPARE_STATES)

    def gathered(self, buckets: Buckets, capacity: int) -> int:
        """While a layer attends to the longest list: its pages, a 16-bit copy of them, and three tensors of scores."""
        if buckets.in_place or buckets.is_walked(1):
            return 0
        scores = 3 * 4 * len(self.shard.own_heads) * (buckets.draft_tokens + 1)
        pairs = max(self.cache_per_position) + 2 * max(self.values_per_position)
        return buckets.most_listed(capacity) * buckets.page_size * (pairs + scores)

    def logits(self, buckets: Buckets) -> int:
        """Per row of each rung: float32 logits, more for each column of a draft, and bans. Per slot: what it saw,
        how often it made each token, and its biases.
        """
        per_row = 4 + 4 * max(buckets.draft_widths, default=0) + 1
        return self.vocab_size * (sum(buckets.row_rungs) * per_row + (1 + 4 + 4) * (buckets.slots + 1))

    def graphs(self, programs: Iterable[Program]) -> int:
        per_page = (self.blocks_per_page + 1) * torch.long.itemsize  # where its heads lie, and who reads it
        return sum(each.tokens * self.graph_per_token + each.pages * per_page for each in programs if each.is_captured)

    def small_tensors(self, buckets: Buckets, programs: Iterable[Program]) -> int:
        """Each program's inputs, tables over the vocabulary, and the tokens that the host has yet to read."""
        slots = buckets.slots
        inputs = sum(
            each.tokens * INPUTS_PER_TOKEN + each.pages * INPUTS_PER_PAGE + slots * INPUTS_PER_SLOT for each in programs
        )
        tables = self.vocab_size * (TABLES_PER_TOKEN_ID + 4 + 4 + sum(buckets.row_rungs))  # with a row's counts, biases
        tables += 4 * math.ceil(self.vocab_size / 32) * sum(buckets.row_rungs)  # packed masks
        return inputs + tables + slots * HISTORY_PER_SLOT + ROTARY_TABLES

    def total(self, buckets: Buckets, capacity: int, programs: Collection[Program] = ()) -> int:
        state = self.cache(buckets, capacity) + self.logits(buckets) + self.small_tensors(buckets, programs)
        return self.weights + state + self.graphs(programs)


class _Weight(NamedTuple):
    shape: tuple[int, ...]
    split: Split | None
    expert: int | None
    is_fp8: bool
    is_table: bool  # an embedding, of which a step reads a few rows
    is_head: bool
    is_tied: bool  # a view of the embedding


class Layout:
    """A model's weights and cache, as they would be loaded with these options on Gaudi."""

    def __init__(
        self,
        config: Config,
        family: Family,
        architecture: Architecture,
        options: Options,
        fp8: QuantConfig | None,
        cache_dtype: torch.dtype | None = None,
        adapters: Collection[Adapter] = (),
    ) -> None:
        self.architecture, self._vocab_size, self._width = architecture, config.vocab_size, config.hidden_size
        self._element_size: int = getattr(torch, options.precision).itemsize
        self._splits_by_expert = options.parallel_strategy == "ep"
        model, _ = build_skeleton(config)
        registry.place_experts(model, family, architecture, Kernels(options))
        registry.patch(model, family, architecture, Kernels(options), Group())
        splits, in_fp8 = weight_splits(model, family), _fp8_modules(model, options, fp8)
        self.uses_fp8 = bool(in_fp8)
        self._weights = list(_list_weights(model, splits, in_fp8))
        for path, ranks in stacked_ranks(adapters, model, family).items():
            self._weights += _adapter_weights(model, path, sum(ranks), splits.get(path), self._element_size)
        self._family, self._in_fp8 = family, in_fp8
        self._cached_size = self._element_size if cache_dtype is None else cache_dtype.itemsize

    def footprint(self, rank: int, ranks: int) -> Footprint:
        architecture, mixture = self.architecture, self.architecture.mixture
        shard = Shard(architecture.heads, architecture.kv_heads, architecture.head_dim, rank, ranks)
        own_experts = mixture.own_experts(rank, ranks) if mixture and self._splits_by_expert else None
        held = loaded = 0
        read = layer_products = head_products = 0.0
        for weight in self._weights:
            if weight.expert is not None and own_experts is not None:
                count = math.prod(weight.shape) if weight.expert in own_experts else 0
            else:
                count = _own_elements(weight, shard)
            size = count * (1 if weight.is_fp8 else self._element_size)
            loaded += 0 if weight.is_tied else count * self._element_size
            held += 0 if weight.is_tied and not weight.is_fp8 else size
            if weight.is_table:
                continue
            used = mixture.top_k / mixture.experts if mixture and weight.expert is not None else 1
            read += size * used
            if weight.is_head:
                head_products += count
            elif len(weight.shape) == 2:
                layer_products += count * used
        cached = [self._cached(index, shard) for index in range(len(architecture.layers))]
        per_position = tuple(sum(count * size for count, size in buffers) for buffers in cached)
        values = tuple(sum(count for count, _ in buffers) for buffers in cached)
        blocks = sum({kind.state.cached_heads(shard) for kind in architecture.layers}) or 1
        buffers = [each for kind in architecture.layers for each in kind.state.buffers(shard)]
        state = sum(math.prod(each.shape) for each in buffers if isinstance(each, PerText)) * torch.float32.itemsize
        work, per_token = (read, layer_products, head_products), self._graph_per_token(shard, blocks)
        return Footprint(shard, held, loaded, per_position, self._vocab_size, *work, per_token, values, blocks, state)

    def _cached(self, layer: int, shard: Shard) -> list[tuple[int, int]]:
        """For each buffer of a layer that grows with the text: its values for one position, and the size of each."""
        path = f"{self._family.layers}.{layer}.{self._family.attention}"
        return [
            (each.heads * each.width, 1 if f"{path}.{each.module}" in self._in_fp8 else self._cached_size)
            for each in self.architecture.layers[layer].state.buffers(shard)
            if isinstance(each, PerToken)
        ]

    def _graph_per_token(self, shard: Shard, blocks: int) -> int:
        """A graph keeps its outputs, the views that its layers share, and what its collectives wrote."""
        layers = self.architecture.layers
        cos_and_sin = 2 * sum(kind.state.shard(shard).head_dim for kind in set(layers) if kind.rope)
        sums = 2 * len(layers) * self._width + self._vocab_size if shard.ranks > 1 else 0
        cache_rows = blocks * torch.long.itemsize
        groups = [kind.state.groups for kind in layers if isinstance(kind.state, Recurrent)]
        norms = sum(count for count in groups if count < shard.ranks) * torch.float32.itemsize
        return (cos_and_sin + sums) * self._element_size + norms + cache_rows + OUTPUTS_PER_TOKEN


def _fp8_modules(model: Module, options: Options, fp8: QuantConfig | None) -> Collection[str]:
    """Those that a run quantizes when its measurements cover them all."""
    if fp8 is None or fp8.measures:
        return ()
    settings = compressor_settings(fp8, "hpu", options.precision)
    return set(Selection(model, fp8, settings, on_gaudi=True).chosen)


def _list_weights(model: Module, splits: dict[str, Split], in_fp8: Collection[str]) -> Iterable[_Weight]:
    head, ties_head = model.get_output_embeddings(), getattr(model.config, "tie_word_embeddings", False)
    for path, module in model.named_modules():
        expert = EXPERT.search(path)
        for name, parameter in module.named_parameters(recurse=False):
            is_head = module is head and name == "weight"
            yield _Weight(
                shape=tuple(parameter.shape),
                split=splits.get(path),
                expert=int(expert[1]) if expert else None,
                is_fp8=path in in_fp8 and name == "weight",
                is_table=isinstance(module, nn.Embedding),
                is_head=is_head,
                is_tied=is_head and ties_head,
            )


def _adapter_weights(model: Module, path: str, rank: int, split: Split | None, element_size: int) -> list[_Weight]:
    """One layer's stacked A and B, and the list of their ranks' owners."""
    module = model.get_submodule(path)
    is_table, is_head = isinstance(module, nn.Embedding), module is model.get_output_embeddings()
    outputs, inputs = module.weight.shape[::-1] if is_table else module.weight.shape
    (down, up), owners = factor_splits(split), rank * torch.long.itemsize // element_size
    parts = (((rank, inputs), down, is_table), ((outputs, rank), up, False), ((owners,), None, True))
    return [_Weight(shape, cut, None, False, is_looked_up, is_head, False) for shape, cut, is_looked_up in parts]


def _own_elements(weight: _Weight, shard: Shard) -> int:
    whole, split = math.prod(weight.shape), weight.split
    if split is None:
        return whole
    if split.axis == INPUT_AXIS and len(weight.shape) == 1:
        return whole if shard.rank == 0 else 0
    size = weight.shape[split.axis]
    return whole // size * sum(map(len, split.runs(shard, size)))
