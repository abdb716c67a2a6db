"""Checkpoint in, patched module tree out, holding only this rank's slices."""

import copy
import functools

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from optimum_gen.devices.base import Device
from optimum_gen.errors import InputError
from optimum_gen.layers.moe import MoeBlock
from optimum_gen.loading.checkpoint import Checkpoint, some, warn_of_unused
from optimum_gen.loading.skeleton import meta_model
from optimum_gen.model import registry
from optimum_gen.model.config_fields import Config
from optimum_gen.model.decoder import Decoder
from optimum_gen.model.direct_call import direct_call
from optimum_gen.model.family import Architecture, Family, Module
from optimum_gen.parallel.group import Group
from optimum_gen.parallel.plan import INPUT_AXIS, OUTPUT_AXIS, WIDTH, Shard, Split, Stored, by_output


def load_decoder(
    config: Config, family: Family, architecture: Architecture, checkpoint: Checkpoint, device: Device, group: Group
) -> Decoder:
    shard = architecture.shard(group.rank, group.size)
    model, transposed = build_skeleton(config)
    ep_place = (group.rank, group.size) if device.options.parallel_strategy == "ep" else (0, 1)
    registry.place_experts(model, family, architecture, device.kernels, *ep_place)
    registry.patch(model, family, architecture, device.kernels, group)
    remedy = "Use --bf16, or more cards with gaudi_spawn.py."
    with device.explaining_memory("loading the weights", remedy), torch.no_grad():
        _fill(model, family, checkpoint, transposed, shard, device)
        device.tune(model)
    decoder = Decoder(model, family, architecture, shard, device, group)
    model.forward = functools.partial(direct_call, decoder)
    return decoder


def build_skeleton(config: Config) -> tuple[Module, set[str]]:
    """transformers' module tree without weights, and the names of the weights that are stored transposed."""
    model = copy.deepcopy(meta_model(config))
    transposed = set()
    for path, module in list(model.named_modules()):
        for name, _ in list(module.named_buffers(recurse=False)):
            setattr(module, name, None)  # masks and rotary tables, which the shared layers replace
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
            splits[path] = by_output(WIDTH)
        elif isinstance(module, MoeBlock):
            splits |= {f"{path}.{child}": split for child, split in module.splits().items()}
    return splits


def _places(model: Module, family: Family) -> dict[str, list[Stored]]:
    """Where a checkpoint may keep each weight of the whole model, in order of preference."""
    places = {name: [Stored(name)] for name, _ in model.named_parameters(remove_duplicate=False)}
    paths = {module: path for path, module in model.named_modules()}
    for module, path in paths.items():
        if isinstance(module, MoeBlock):
            places |= module.stored_experts(path)
    if getattr(model.config, "tie_word_embeddings", False):
        tied = [f"{paths[module]}.weight" for module in (model.get_input_embeddings(), model.get_output_embeddings())]
        places |= {name: [Stored(either) for either in tied] for name in tied}

    def spellings(name: str) -> list[str]:
        names = family.stored_names(name)
        # A checkpoint of the model without its head has no prefix.
        return [*names, *(name.removeprefix(f"{model.base_model_prefix}.") for name in names)]

    return {
        name: [place._replace(name=spelling) for place in usual for spelling in spellings(place.name)]
        for name, usual in places.items()
    }


def _match_weights(model: Module, family: Family, checkpoint: Checkpoint, transposed: set[str]) -> dict[str, Stored]:
    """Find every parameter in the checkpoint and check its shape, before any is read."""
    places, found, missing = _places(model, family), {}, []
    for name, parameter in model.named_parameters(remove_duplicate=False):
        stored = next((place for place in places[name] if place.name in checkpoint), None)
        if stored is None:
            missing.append(name)
            continue
        shape = parameter.shape[::-1] if name in transposed else parameter.shape
        _check_stored(checkpoint, stored.name, stored.shape or shape)
        found[name] = stored
    if missing:
        raise InputError(f"{checkpoint.origin} lacks weights that its config calls for: {some(missing)}.")
    known = {place.name for candidates in places.values() for place in candidates}
    warn_of_unused(set(checkpoint.names()) - known, checkpoint.origin)
    return found


def _check_stored(checkpoint: Checkpoint, name: str, shape: tuple[int, ...]) -> None:
    stored = checkpoint.stored(name)
    if stored.shape != shape:
        raise InputError(
            f"{name} in {checkpoint.origin} has shape {list(stored.shape)}, but its config calls for {list(shape)}."
        )
    if stored.is_meta:
        raise InputError(f"{name} in {checkpoint.origin} holds no data: it is on the meta device.")
    if not stored.is_floating_point() or stored.element_size() < 2:
        raise InputError(f"{name} in {checkpoint.origin} is quantized ({stored.dtype}). Use the original checkpoint.")


def _fill(
    model: Module, family: Family, checkpoint: Checkpoint, transposed: set[str], shard: Shard, device: Device
) -> None:
    splits = weight_splits(model, family)
    whole: dict[str, Tensor] = {}  # a tied head shares the embedding's memory
    for parameter, (name, stack_shape, part) in _match_weights(model, family, checkpoint, transposed).items():
        path, _, attribute = parameter.rpartition(".")
        module, split = model.get_submodule(path), splits.get(path)
        stored = whole[name] if name in whole else checkpoint.tensor(name)[part]
        pieces, axis = own_pieces(stored.T if parameter in transposed else stored, split, shard)
        if not pieces:
            setattr(module, attribute, None)
            continue
        tensor = _joined(pieces, axis, device.weight_dtype).to(device.torch_device)
        if split is None and parameter not in transposed and stack_shape is None:
            whole[name] = tensor
        setattr(module, attribute, nn.Parameter(tensor, requires_grad=False))
        if isinstance(module, nn.Linear) and attribute == "weight":
            module.out_features, module.in_features = tensor.shape
    device.flush()


def _joined(pieces: list[Tensor], axis: int, dtype: torch.dtype) -> Tensor:
    """One contiguous tensor, with one copy at most. A piece that is ready as it is goes on sharing its memory."""
    if len(pieces) == 1 and pieces[0].dtype == dtype and pieces[0].is_contiguous():
        return pieces[0]
    sizes, shape = [piece.shape[axis] for piece in pieces], list(pieces[0].shape)
    shape[axis] = sum(sizes)
    joined = torch.empty(shape, dtype=dtype, device=pieces[0].device)
    for target, piece in zip(joined.split(sizes, axis), pieces, strict=True):
        target.copy_(piece)
    return joined


def own_pieces(tensor: Tensor, split: Split | None, shard: Shard) -> tuple[list[Tensor], int]:
    """Views of this rank's parts of a weight or bias, and the axis to join them on."""
    if split is None:
        return [tensor], OUTPUT_AXIS
    if split.axis == INPUT_AXIS and tensor.dim() == 1:
        return [tensor] if shard.rank == 0 else [], OUTPUT_AXIS  # the ranks' results are summed
    runs = split.runs(shard, tensor.shape[split.axis])
    return [tensor.narrow(split.axis, run.start, len(run)) for run in runs], split.axis
