"""Checkpoint in, patched module tree out, holding only this rank's slices."""

import copy
import dataclasses
import functools
import gc
from collections.abc import Collection

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from optimum_gen.devices.base import Device
from optimum_gen.devices.kernels import Kernels
from optimum_gen.layers.moe import MoeBlock
from optimum_gen.layers.quantized import DividedActivation
from optimum_gen.loading.checkpoint import Checkpoint
from optimum_gen.loading.filling import Filler
from optimum_gen.loading.formats import weight_format
from optimum_gen.loading.formats.base import StoredFormat, WeightFormat
from optimum_gen.loading.kernel_sizes import kernel_sizes
from optimum_gen.loading.matching import match_weights, matrices
from optimum_gen.loading.skeleton import meta_model
from optimum_gen.loading.waiting import Waiting
from optimum_gen.model import registry
from optimum_gen.model.config_fields import Config
from optimum_gen.model.decoder import Decoder
from optimum_gen.model.direct_call import direct_call
from optimum_gen.model.family import Architecture, Family, Module
from optimum_gen.options import Options
from optimum_gen.parallel.group import Group
from optimum_gen.parallel.plan import WIDTH, Shard, Split, by_output, by_token

MEMORY_REMEDY = "Use --bf16 or --quantize, or more cards with gaudi_spawn.py."


def load_decoder(
    config: Config,
    family: Family,
    architecture: Architecture,
    checkpoint: Checkpoint,
    device: Device,
    group: Group,
    waiting: dict[str, Waiting] | None = None,
) -> Decoder:
    """With `waiting`, the linear layers are listed there by path, for the caller to load as plain weights.

    If a fused operator fails its comparison with plain ops on any rank, every rank loads again without it, since
    layers and weights are laid out for the operators that they use.
    """
    device.agree_on_operators(group)
    while True:
        decoder = _load_once(config, family, architecture, checkpoint, device, group, waiting)
        with device.explaining_memory("loading the weights", MEMORY_REMEDY):
            device.prove_kernels(kernel_sizes(decoder))
        if not device.agree_on_operators(group):
            return decoder
        if waiting is not None:
            waiting.clear()
        del decoder
        gc.collect()  # the model and its decoder refer to each other, and two copies may not fit


def _load_once(
    config: Config,
    family: Family,
    architecture: Architecture,
    checkpoint: Checkpoint,
    device: Device,
    group: Group,
    waiting: dict[str, Waiting] | None,
) -> Decoder:
    form = weight_format(config, device.options.quantize)
    shard = shard_for(architecture, form, group.rank, group.size)
    model, transposed = patched_skeleton(config, family, architecture, device.kernels, group, device.options)
    stored = form if isinstance(form, StoredFormat) else None
    if stored is not None:
        stored.prepare(model, checkpoint)
    matches = match_weights(model, family, checkpoint, transposed, stored)
    layers, splits = matrices(model, family) if form or waiting is not None else {}, weight_splits(model, family)
    with device.explaining_memory("loading the weights", MEMORY_REMEDY), torch.no_grad():
        Filler(checkpoint, form, layers, splits, transposed, shard, device).fill(model, matches, waiting)
        for module in list(model.modules()):
            if hasattr(module, "after_load"):
                module.after_load()
        device.flush()
        if waiting is None:
            device.tune(model)
        else:
            device.prove_untuned(model)
    decoder = Decoder(model, family, architecture, shard, device, group)
    model.forward = functools.partial(direct_call, decoder)
    return decoder


def shard_for(architecture: Architecture, form: WeightFormat | None, rank: int, ranks: int) -> Shard:
    return dataclasses.replace(architecture.shard(rank, ranks), width_unit=form.width_unit if form else 1)


def patched_skeleton(
    config: Config, family: Family, architecture: Architecture, kernels: Kernels, group: Group, options: Options
) -> tuple[Module, set[str]]:
    """`build_skeleton`, with the shared experts and the family's code in place."""
    model, transposed = build_skeleton(config, family.buffers)
    ep_place = (group.rank, group.size) if options.parallel_strategy == "ep" else (0, 1)
    registry.place_experts(model, family, architecture, kernels, *ep_place)
    registry.patch(model, family, architecture, kernels, group)
    return model, transposed


def build_skeleton(config: Config, stored_buffers: Collection[str] = ()) -> tuple[Module, set[str]]:
    """transformers' module tree without weights, and the names of the weights that are stored transposed."""
    model = copy.deepcopy(meta_model(config))
    transposed = set()
    for path, module in list(model.named_modules()):
        for name, buffer in list(module.named_buffers(recurse=False)):
            # The others are masks and rotary tables, which the shared layers replace.
            setattr(module, name, nn.Parameter(buffer, requires_grad=False) if name in stored_buffers else None)
        if isinstance(module, Conv1D):
            inputs, outputs = module.weight.shape
            model.set_submodule(path, nn.Linear(inputs, outputs, device="meta"))
            transposed.add(f"{path}.weight")
        for stock in (nn.Linear, nn.Embedding):
            if isinstance(module, stock):
                module.__class__ = stock  # what subclasses add differs between versions, so families state it
    return model.eval(), transposed


def weight_splits(model: Module, family: Family) -> dict[str, Split]:
    """How each linear layer is cut across ranks, by its path. The others are whole on every rank."""
    splits = family.layer_splits(family.architecture(model.config))
    for path, module in model.named_modules():
        if module is model.get_output_embeddings():
            splits[path] = by_token()
        elif isinstance(module, DividedActivation):
            splits[path] = by_output(WIDTH)
        elif isinstance(module, MoeBlock):
            splits |= {f"{path}.{child}": split for child, split in module.splits().items()}
    return splits
