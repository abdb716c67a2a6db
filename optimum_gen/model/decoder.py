"""Runs a `Step` through a patched model."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from optimum_gen.cache.grid import CacheGrid
from optimum_gen.cache.pool import Cache, Pair
from optimum_gen.cache.specs import Recurrent
from optimum_gen.devices.base import Device
from optimum_gen.layers.alibi import head_slopes, with_alibi
from optimum_gen.layers.lora import Choice
from optimum_gen.layers.moe import describe_load
from optimum_gen.layers.rotary import Rotary
from optimum_gen.layers.row_parallel import SumRanks
from optimum_gen.layers.step import Step, with_window
from optimum_gen.model.family import Architecture, AttentionKind, Family, Module, find_module
from optimum_gen.parallel.group import Group
from optimum_gen.parallel.plan import Shard

View = tuple[dict[str, Any], dict[str, Tensor]]  # the fields of a step, and of its `attention`, for one kind of layer


class Decoder:
    """Embedding, layers and output head of one rank."""

    def __init__(
        self, model: Module, family: Family, architecture: Architecture, shard: Shard, device: Device, group: Group
    ) -> None:
        self.model, self.family, self.architecture = model, family, architecture
        self.shard, self.device, self.group = shard, device, group
        self.vocab_size: int = model.config.vocab_size
        self.layers = list(model.get_submodule(family.layers))
        final = family.final_norm
        self._final_norm = model.get_submodule(final) if isinstance(final, str) else partial(final, model)
        self._own_vocabulary = shard.share(self.vocab_size)
        self._ranks = SumRanks(group)
        self.adapter_choice = Choice()
        self._expert_loads = self._start_counting() if device.options.count_expert_load else {}

        kinds = list(dict.fromkeys(architecture.layers))
        self._kind_of_layer = [kinds.index(kind) for kind in architecture.layers]
        self._kinds = [(kind, Rotary(kind.rope, device.torch_device) if kind.rope else None) for kind in kinds]
        self._cache_owners = architecture.cache_owners
        self.windowed_layers = architecture.windowed_layers
        heads = [kind.state.cached_heads(shard) for kind in kinds]
        self._grid_heads = next(filter(None, heads), 1)  # a step is built for these, and adapted to the other kinds
        self._cached_heads = [count or self._grid_heads for count in heads]
        slopes = [head_slopes(architecture.heads)[head] for head in shard.own_heads]
        self._slopes = torch.tensor(slopes, dtype=torch.float32).view(-1, 1, 1).to(device.torch_device)
        self._plain = (self._begin, _run_layer, self._finish)
        self._compiled = (device.compile(self._begin), device.compile(_run_layer), device.compile(self._finish))

    def __call__(
        self, step: Step, buffers: Sequence[Pair], *, compiled: bool = True, tap: Callable[[Tensor], None] | None = None
    ) -> Tensor:
        """Float32 logits [L, vocabulary] at `step.logit_index`. `tap` gets all states, after the final norm."""
        hidden = self.hidden(step, buffers, compiled)
        if tap is not None:
            tap(self._final_norm(hidden))
        return (self._compiled if compiled else self._plain)[-1](hidden, step.logit_index)

    def last_states(self, step: Step, buffers: Sequence[Pair]) -> Tensor:
        """Every position's state after the final norm, which is what a pooler reads."""
        return self._final_norm(self.hidden(step, buffers))

    def hidden(self, step: Step, buffers: Sequence[Pair], compiled: bool = True) -> Tensor:
        """The last layer's output. The cache's flat `buffers` are written in place."""
        begin, run_layer, _ = self._compiled if compiled else self._plain
        hidden, views, inputs = begin(step)
        added: list[Tensor] = []
        if step.images is not None:
            embeddings, *added = step.images.features
            hidden = torch.where(step.images.is_image, embeddings, hidden)
        steps = [
            _for_kind(_in_own_pool(step, kind), heads, *view)
            for (kind, _), heads, view in zip(self._kinds, self._cached_heads, views, strict=True)
        ]
        for index, layer in enumerate(self.layers):
            if self.group.size == 1:  # otherwise each sum over the ranks sends the queued work
                self.device.flush()
            kind, pair = self._kind_of_layer[index], buffers[self._cache_owners[index]]
            own = steps[kind]._replace(layer_input=inputs[index]) if inputs else steps[kind]
            hidden = run_layer(layer, hidden, self._with_states(own, kind, pair), pair)
            if index < len(added):
                hidden = hidden + added[index]
        return hidden

    def new_cache(self, pages: int, page_size: int, states: int | None = None, windowed: bool | None = None) -> Cache:
        """A cache that is still to be allocated, or to take over existing pairs.

        If `windowed` is given, it has buffers only for the windowed layers, or only for the others.
        """
        attentions = [find_module(layer, self.family.attention) for layer in self.layers]
        layouts = [
            kind.state.buffers(self.shard) if windowed in (None, index in self.windowed_layers) else ()
            for index, kind in enumerate(self.architecture.layers)
        ]
        grid, device = CacheGrid(pages, self._grid_heads, page_size), self.device
        return Cache(attentions, grid, device.cache_dtype, device.torch_device, layouts, states)

    def expert_load(self) -> dict[int, list[int]]:
        """By MoE layer, how many tokens have chosen each expert. Empty unless `count_expert_load` is set."""
        return {layer: load.cpu().tolist() for layer, load in self._expert_loads.items()}

    def expert_load_report(self) -> list[str]:
        if self.architecture.mixture is None:
            return ["Expert load: this model has no mixture-of-experts layers."]
        if not self.device.options.count_expert_load:
            return ["Expert load: not counted, since count_expert_load is off."]
        return ["Expert load:", *(describe_load(layer, load) for layer, load in self.expert_load().items())]

    @contextmanager
    def uncounted(self) -> Iterator[None]:
        """Leave the steps run inside out of the expert load, as warm-up's filler should be."""
        before = [(load, load.clone()) for load in self._expert_loads.values()]
        try:
            yield
        finally:
            for load, counts in before:
                load.copy_(counts)

    def _start_counting(self) -> dict[int, Tensor]:
        mixture, loads = self.architecture.mixture, {}
        for index in mixture.layers if mixture else ():
            block = self.layers[index].get_submodule(self.family.moe)
            block.load = loads[index] = torch.zeros(
                block.num_experts, dtype=torch.long, device=self.device.torch_device
            )
        return loads

    def _with_states(self, step: Step, kind: int, pair: Pair) -> Step:
        """Read outside the layer: Gaudi would copy a whole buffer that one compiled graph reads and then writes."""
        if step.states is None or not isinstance(self._kinds[kind][0].state, Recurrent):
            return step
        is_in_place = self.device.kernels.advance_states is not None or step.states.owners is not None
        before = tuple(buffer.index_select(0, step.states.reads) for buffer in (pair[:1] if is_in_place else pair))
        return step._replace(states=step.states._replace(before=before))

    def _begin(self, step: Step) -> tuple[Tensor, list[View], list[Tensor]]:
        """The embedding, the view of the step for each kind of layer, and each layer's own input if it has one."""
        views = []
        for (kind, rotary), heads in zip(self._kinds, self._cached_heads, strict=True):
            own = _in_own_pool(step, kind)
            addresses = {} if heads == self._grid_heads else own.attention.addresses_for(heads, own)
            views.append((self._view(own, kind, rotary), addresses))
        hidden = self.family.embed(self.model, step)
        return hidden, views, self.family.layer_inputs(self.model, step, hidden)

    def _view(self, step: Step, kind: AttentionKind, rotary: Rotary | None) -> dict[str, Any]:
        """The fields of the step that differ between kinds of layer."""
        step = with_window(step, kind.window, kind.chunked)
        if kind.alibi is not None:
            step = with_alibi(step, kind.alibi, self._slopes)
        positions = step.positions if step.rotary_positions is None else step.rotary_positions
        rotation = rotary(positions, step.lengths, self.device.dtype) if rotary else None
        return {"mask": step.mask, "causal": step.causal, "rotation": rotation}

    def _finish(self, hidden: Tensor, logit_index: Tensor | None) -> Tensor:
        hidden = hidden.flatten(0, 1)
        if logit_index is not None:
            hidden = hidden.index_select(0, logit_index)
        # Three axes, which Gaudi's norm kernel needs.
        logits = self.model.get_output_embeddings()(self._final_norm(hidden[None]))[0]
        logits = self._ranks.gather(logits, self._own_vocabulary, self.vocab_size).float()
        scale, cap = self.architecture.logit_scale, self.architecture.logit_cap
        if scale != 1.0:
            logits = logits * scale
        return logits if cap is None else torch.tanh(logits / cap) * cap


def _in_own_pool(step: Step, kind: AttentionKind) -> Step:
    """The step whose addresses are in the pool of this kind of layer."""
    return step if step.windowed is None or kind.window is None else step.windowed


def _for_kind(step: Step, kv_heads: int, fields: dict[str, Any], addresses: dict[str, Tensor]) -> Step:
    """The step as one kind of layer sees it."""
    attention = replace(step.attention, **addresses) if addresses else step.attention
    return step._replace(grid=step.grid._replace(kv_heads=kv_heads), attention=attention, windowed=None, **fields)


def _run_layer(layer: Module, hidden: Tensor, step: Step, pair: Pair) -> Tensor:
    """The layer is an argument, so that one compiled graph serves them all."""
    return layer(hidden, step, pair)
