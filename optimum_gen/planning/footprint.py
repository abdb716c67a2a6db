"""What each rank will hold and read, summed over the loader's own module tree without its weights."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass

import torch

from optimum_gen.cache.specs import PerSequence, PerToken, Recurrent
from optimum_gen.cache.states import SPARE_STATES
from optimum_gen.devices import names_gaudi
from optimum_gen.devices.kernels import Kernels
from optimum_gen.engine.shapes import Shapes
from optimum_gen.fp8.adapt import compressor_settings
from optimum_gen.fp8.config import QuantConfig
from optimum_gen.fp8.selection import Selection
from optimum_gen.loading.adapters import Adapter
from optimum_gen.loading.build import build_skeleton, shard_for, weight_splits
from optimum_gen.loading.formats import weight_format
from optimum_gen.loading.formats.fp8 import Fp8
from optimum_gen.loading.matching import planned_schemes
from optimum_gen.loading.skeleton import meta_model
from optimum_gen.loading.unmerged import stacked_ranks
from optimum_gen.model import registry
from optimum_gen.model.config_fields import Config
from optimum_gen.model.family import Architecture, Family, Module
from optimum_gen.options import Options
from optimum_gen.parallel.group import Group
from optimum_gen.parallel.plan import Shard
from optimum_gen.planning.graphs import Program
from optimum_gen.planning.weights import adapter_weights, list_weights

# Upper bounds, in bytes, on the engine's small tensors. Tests hold the stand-in's memory to the total.
INPUTS_PER_TOKEN, INPUTS_PER_SLOT = 64, 128  # of each program
INPUTS_PER_PAGE = 32
OUTPUTS_PER_TOKEN = 256  # a scored token's alternatives are the most
TABLES_PER_TOKEN_ID, HISTORY_PER_SLOT, ROTARY_TABLES = 32, 2048, 8192


@dataclass(frozen=True)
class Footprint:
    """One rank, in bytes unless named otherwise."""

    shard: Shard
    weights: int
    weights_while_loading: int  # FP8 starts from high precision, a weight at a time
    cache_per_position: tuple[int, ...]  # of one row, for each layer
    windowed_per_position: int  # of all the layers that can have the smaller pool
    vocab_size: int
    # The least that a step can do: its tokens all choose the same experts, and those are spread evenly over ranks.
    weights_read: float
    layer_products: float  # multiply-adds per token
    head_products: float
    graph_per_token: int  # what a captured step keeps
    values_per_position: tuple[int, ...]  # cached, for each layer
    blocks_per_page: int  # a page's heads, for each count of heads that some layer has
    state_per_text: int  # of all recurrent layers
    scored_heads: int  # how many hold a prompt chunk's scores at once. A fused kernel holds only their mask
    element_size: int  # of activations
    expert_weights: int  # of all its routed experts
    widened_weights: int  # beside the experts: the wide form of those that each step dequantizes
    activations_per_token: float  # that linear layers read and write

    def cache(self, shapes: Shapes, capacity: int) -> int:
        pages, size = shapes.allocation(capacity)
        saved_pages = pages - shapes.window_pool_pages(capacity) - 1 if shapes.layer_window else 0
        per_offset = sum(self.cache_per_position) * pages - self.windowed_per_position * saved_pages
        return per_offset * size + self.states(shapes)

    def states(self, shapes: Shapes) -> int:
        return self.state_per_text * (shapes.states + SPARE_STATES)

    def gathered(self, shapes: Shapes, capacity: int) -> int:
        """While a layer attends to the longest list: its pages, a 16-bit copy of them, and three tensors of scores."""
        scores = 3 * 4 * len(self.shard.own_heads) * (shapes.draft_tokens + 1)
        pairs = max(self.cache_per_position) + 2 * max(self.values_per_position)
        return shapes.gathered_positions(capacity) * (pairs + scores)

    def logits(self, shapes: Shapes) -> int:
        """Per row of each rung: float32 logits, more for each column of a draft, and bans. Per slot: what it saw,
        how often it made each token, and its biases.
        """
        per_row = 4 + 4 * max(shapes.draft_query_lens, default=0) + 1
        return self.vocab_size * (sum(shapes.row_rungs) * per_row + (1 + 4 + 4) * (shapes.max_rows + 1))

    def graphs(self, programs: Iterable[Program]) -> int:
        per_page = (self.blocks_per_page + 1) * torch.long.itemsize  # where its heads lie, and who reads it
        return sum(each.tokens * self.graph_per_token + each.pages * per_page for each in programs if each.is_captured)

    def small_tensors(self, shapes: Shapes, programs: Iterable[Program]) -> int:
        """Each program's inputs, tables over the vocabulary, and the tokens that the host has yet to read."""
        max_rows = shapes.max_rows
        per_program = max_rows * INPUTS_PER_SLOT
        if not shapes.has_slots:  # a decode step's inputs count out a page's positions and heads
            per_program += (shapes.page_size + self.blocks_per_page) * torch.long.itemsize
        inputs = sum(each.tokens * INPUTS_PER_TOKEN + each.pages * INPUTS_PER_PAGE + per_program for each in programs)
        if shapes.layer_window:  # each pool has its own
            inputs *= 2
        tables = self.vocab_size * (TABLES_PER_TOKEN_ID + 4 + 4 + sum(shapes.row_rungs))  # with a row's counts, biases
        tables += 4 * math.ceil(self.vocab_size / 32) * sum(shapes.row_rungs)  # packed masks
        return inputs + tables + max_rows * HISTORY_PER_SLOT + ROTARY_TABLES

    def total(self, shapes: Shapes, capacity: int, programs: Collection[Program] = ()) -> int:
        state = self.cache(shapes, capacity) + self.logits(shapes) + self.small_tensors(shapes, programs)
        return self.weights + state + self.graphs(programs)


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
        self.parameters: int = meta_model(config).num_parameters()  # a tied head counts once
        model, _ = build_skeleton(config, family.buffers)
        kernels = _as_on_gaudi(options, fp8)
        registry.place_experts(model, family, architecture, kernels)
        registry.patch(model, family, architecture, kernels, Group())
        is_fused = all(getattr(module, "fuses_prompts", True) for module in model.modules())
        self._scores_by_head = not is_fused or any(kind.alibi for kind in architecture.layers)
        splits, in_fp8 = weight_splits(model, family), _fp8_modules(model, options, fp8)
        self.uses_fp8 = bool(in_fp8)
        self.format = weight_format(config, options.quantize)
        # Gaudi multiplies by codes only in FP8, and only beside bfloat16.
        self.widens = self.format is not None and (self.format.name != Fp8.name or options.precision != "bfloat16")
        self._on_gaudi = cache_dtype is None or names_gaudi(options.device)
        schemes = planned_schemes(model, family, self.format) if fp8 is None else {}  # its runs start from plain ones
        self._weights = [
            each._replace(split=None) if self._splits_by_expert and each.expert is not None else each
            for each in list_weights(model, splits, in_fp8, schemes, self._element_size)
        ]
        for path, ranks in stacked_ranks(adapters, model, family).items():
            self._weights += adapter_weights(model, path, sum(ranks), splits.get(path), self._element_size)
        self._family, self._in_fp8 = family, in_fp8
        self._cached_size = self._element_size if cache_dtype is None else cache_dtype.itemsize

    def footprint(self, rank: int, ranks: int) -> Footprint:
        architecture, mixture = self.architecture, self.architecture.mixture
        shard = shard_for(architecture, self.format, rank, ranks)
        own_experts = mixture.own_experts(rank, ranks) if mixture and self._splits_by_expert else None
        held = largest_in_fp8 = expert_weights = widened = 0
        read = layer_products = head_products = features = 0.0
        for weight in self._weights:
            if weight.expert is not None and own_experts is not None and weight.expert not in own_experts:
                continue
            count, size = weight.own_elements(shard), weight.own_bytes(shard, self._on_gaudi)
            held += 0 if weight.is_shared else size
            largest_in_fp8 = max(largest_in_fp8, count if weight.element_size == 1 else 0)
            if weight.is_table:
                continue
            used = mixture.top_k / mixture.experts if mixture and weight.expert is not None else 1
            read += size * used
            if weight.expert is not None:
                expert_weights += size
            elif len(weight.shape) == 2:  # a fused operator keeps its experts' activations to itself
                features += weight.own_features(shard)
                widened += count if weight.scheme is not None and self.widens else 0
            if weight.is_head:
                head_products += count
            elif len(weight.shape) == 2:
                layer_products += count * used
        cached = [self._cached(index, shard) for index in range(len(architecture.layers))]
        per_position = tuple(sum(count * size for count, size in buffers) for buffers in cached)
        values = tuple(sum(count for count, _ in buffers) for buffers in cached)
        blocks = sum({kind.state.cached_heads(shard) for kind in architecture.layers}) or 1
        if architecture.windowed_layers:  # each pool has its own addresses
            blocks *= 2
        buffers = [each for kind in architecture.layers for each in kind.state.buffers(shard)]
        state = sum(math.prod(each.shape) for each in buffers if isinstance(each, PerSequence)) * torch.float32.itemsize
        work, per_token = (read, layer_products, head_products), self._graph_per_token(shard, blocks)
        peak = held + 2 * largest_in_fp8 * self._element_size  # one weight in high precision, and its magnitudes
        scored_heads = len(shard.own_heads) if self._scores_by_head else 1
        windowed = sum(per_position[index] for index in architecture.windowed_layers)
        return Footprint(
            shard,
            held,
            peak,
            per_position,
            windowed,
            self._vocab_size,
            *work,
            per_token,
            values,
            blocks,
            state,
            scored_heads,
            element_size=self._element_size,
            expert_weights=expert_weights,
            widened_weights=widened * self._element_size,
            activations_per_token=features * self._element_size,
        )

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
        per_layer = self.architecture.sums_per_layer * self._width + 4  # and two float32 for a norm over all heads
        sums = len(layers) * per_layer + self._vocab_size if shard.ranks > 1 else 0
        cache_rows = blocks * torch.long.itemsize
        groups = [kind.state.groups for kind in layers if isinstance(kind.state, Recurrent)]
        norms = sum(count for count in groups if count < shard.ranks) * torch.float32.itemsize
        return (cos_and_sin + sums) * self._element_size + norms + cache_rows + OUTPUTS_PER_TOKEN


def _as_on_gaudi(options: Options, fp8: QuantConfig | None) -> Kernels:
    """Kernels that make each layer choose the form of attention that it has there."""
    kernels = Kernels(options)
    kernels.fuses_prompts = options.use_flash_attention is None and not options.attn_softmax_bf16
    kernels.keeps_one_attention = fp8 is not None
    return kernels


def _fp8_modules(model: Module, options: Options, fp8: QuantConfig | None) -> Collection[str]:
    """Those that a run quantizes when its measurements cover them all."""
    if fp8 is None or fp8.measures:
        return ()
    settings = compressor_settings(fp8, "hpu", options.precision)
    return set(Selection(model, fp8, settings, on_gaudi=True).chosen)
