"""The catalogs of a family's decoder, and of what is loaded beside one. They follow the loader's own rules."""

import dataclasses
import re
from collections import defaultdict
from functools import partial

import torch
from torch import Tensor, nn

from optimum_gen.layers.moe import MoeBlock
from optimum_gen.loading import prediction_head, wrappers
from optimum_gen.loading.build import patched_skeleton, weight_splits
from optimum_gen.loading.checkpoint import Checkpoint
from optimum_gen.loading.filling import loaded_dtype, own_pieces, split_of
from optimum_gen.loading.leftovers import COMPUTED, changes_nothing
from optimum_gen.loading.matching import places_of, tied_paths
from optimum_gen.loading.updating.catalog import Catalog, Pieces, Target, whole
from optimum_gen.loading.vision import OPTIONAL_LEVELS, VisionEncoder
from optimum_gen.model.decoder import Decoder
from optimum_gen.model.family import Module
from optimum_gen.parallel.group import Group
from optimum_gen.parallel.plan import OUTPUT_AXIS, Shard, Split, Stored


def decoder_catalog(decoder: Decoder) -> Catalog:
    """It lists the whole model on every rank, so that all ranks judge an update alike."""
    model, family, device = decoder.model, decoder.family, decoder.device
    skeleton, transposed = patched_skeleton(
        model.config, family, decoder.architecture, device.kernels, Group(), device.options
    )
    places, splits = places_of(skeleton, family), weight_splits(model, family)
    absent = _absent_modules(model)
    # A model that embeds is loaded as tied only so that its head need not be read.
    tied = [f"{path}.weight" for path in tied_paths(skeleton)] if absent.isdisjoint(tied_paths(skeleton)) else []
    shares_memory = _head_is_in_embedding(model)

    targets: dict[str, list[Target]] = defaultdict(list)
    for name, parameter in skeleton.named_parameters(remove_duplicate=False):
        if name in tied[1:] and shares_memory:
            continue
        shape = parameter.shape[::-1] if name in transposed else parameter.shape
        dtype, split = loaded_dtype(skeleton, name, device), split_of(name, splits)
        is_absent = not absent.isdisjoint(name.rsplit(".", levels)[0] for levels in (1, 2))
        candidates = [place for each in (tied if name in tied else [name]) for place in places[each]]
        for place in {place.name: place for place in reversed(candidates)}.values():
            pieces = _nothing if is_absent else partial(_own_pieces, place, name in transposed, split, decoder.shard)
            targets[place.name].append(Target(model, name, tuple(place.shape or shape), dtype, pieces, name in tied))

    def is_spare(name: str, tensor: Tensor) -> bool:
        if family.spare_tensors and re.search(family.spare_tensors, name):
            return True
        # A bias of zeros is passed over only beside a weight of the model's, or any misspelt name could be.
        has_layer = f"{name.rpartition('.')[0]}.weight" in targets
        return changes_nothing(name, Checkpoint({name: tensor} if has_layer else {}, "the update"), skeleton)

    return Catalog(dict(targets), lambda name: not wrappers.OTHER_PART.match(name), is_spare)


def prediction_head_catalog(head: Decoder, model: Decoder) -> Catalog:
    """Its embedding and its output head are the model's own, so the copies that checkpoints keep are passed over."""
    prefix = f"{model.family.layers}.{len(model.layers)}."
    return dataclasses.replace(
        decoder_catalog(head),
        claims=lambda name: name.startswith(prefix),
        is_spare=lambda name, _: any(part in name for part in prediction_head.COPIES),
    )


def vision_catalog(encoder: VisionEncoder) -> Catalog:
    """Every rank holds the whole encoder."""
    vision = encoder.vision
    dtype = getattr(torch, vision.options.precision)
    buffers = {name for name, _ in vision.skeleton.named_buffers()}
    targets = {}
    for name, parameter in vision.skeleton.named_parameters():
        module = vision.skeleton.get_submodule(name.rpartition(".")[0])
        is_kernel = isinstance(module, nn.Conv2d | nn.Conv3d) and parameter is module.weight
        targets[name] = [Target(encoder.model, name, tuple(parameter.shape), dtype, _as_matrix if is_kernel else whole)]

    respell = partial(OPTIONAL_LEVELS.sub, "")
    return Catalog(
        targets,
        claims=lambda name: respell(name).partition(".")[0] in vision.family.parts,
        is_spare=lambda name, _: name in buffers or bool(COMPUTED.search(name)),
        respell=respell,
    )


def _absent_modules(model: Module) -> set[str]:
    """The paths of other ranks' experts, and of an output head that was dropped."""
    absent = set()
    for path, module in model.named_modules():
        if isinstance(module, MoeBlock):
            others = set(range(module.num_experts)).difference(module.experts_range)
            absent |= {f"{path}.experts.{index}" for index in others}
        elif isinstance(module, nn.Identity):
            absent.add(path)
    return absent


def _head_is_in_embedding(model: Module) -> bool:
    """Whether a tied head reads the embedding's own memory, so that writing the embedding writes both."""
    modules = model.get_input_embeddings(), model.get_output_embeddings()
    embedding, head = (getattr(module, "weight", None) for module in modules)
    if embedding is None or head is None:
        return False
    return embedding.untyped_storage().data_ptr() == head.untyped_storage().data_ptr()


def _own_pieces(place: Stored, is_transposed: bool, split: Split | None, shard: Shard, tensor: Tensor) -> Pieces:
    part = tensor[place.part]
    return own_pieces(part.T if place.transposed or is_transposed else part, split, shard)


def _nothing(_: Tensor) -> Pieces:
    return [], OUTPUT_AXIS


def _as_matrix(kernel: Tensor) -> Pieces:
    """A convolution whose stride is its size is loaded as a linear layer."""
    return whole(kernel.flatten(1))
