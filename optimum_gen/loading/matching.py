"""Where a checkpoint keeps each weight of a model. All are found and checked before any is read."""

import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

from torch import nn

from optimum_gen.errors import InputError
from optimum_gen.layers.moe import MoeBlock
from optimum_gen.loading.checkpoint import Checkpoint, some
from optimum_gen.loading.formats.base import Layer, LayerTensors, Role, Scheme, StoredFormat, WeightFormat
from optimum_gen.loading.leftovers import check_leftovers
from optimum_gen.model.family import Family, Module
from optimum_gen.parallel.plan import Stored


class Match(NamedTuple):
    place: Stored
    quantized: LayerTensors | None = None


def places_of(model: Module, family: Family) -> dict[str, list[Stored]]:
    """Where a checkpoint may keep each weight of the whole model, in order of preference."""
    places = {name: [Stored(name)] for name, _ in model.named_parameters(remove_duplicate=False)}
    for path, module in model.named_modules():
        if isinstance(module, MoeBlock):
            places |= module.stored_experts(path)

    def spellings(name: str) -> list[str]:
        names = family.stored_names(name)
        # A checkpoint of the model without its head has no prefix.
        return [*names, *(name.removeprefix(f"{model.base_model_prefix}.") for name in names)]

    return {
        name: [place._replace(name=spelling) for place in usual for spelling in spellings(place.name)]
        for name, usual in places.items()
    }


def matrices(model: Module, family: Family) -> dict[str, Layer]:
    """The linear layers and embeddings, by path."""
    places, head, layers = places_of(model, family), model.get_output_embeddings(), {}
    in_blocks = {child for block in model.modules() if isinstance(block, MoeBlock) for child in block.children()}
    for path, module in model.named_modules():
        if not isinstance(module, nn.Linear | nn.Embedding):
            continue
        if isinstance(module, nn.Embedding):
            role = Role.EMBEDDING if module is model.get_input_embeddings() else Role.PLAIN
        elif module in in_blocks or getattr(module, "stays_unquantized", False):
            role = Role.PLAIN
        else:
            role = Role.HEAD if module is head else Role.EXPERT if ".experts." in path else Role.PROJECTION
        names = dict.fromkeys(place.name.removesuffix(".weight") for place in places[f"{path}.weight"])
        layers[path] = Layer(tuple(names), (module.weight.shape[0], module.weight.shape[1]), role)
    return layers


def planned_schemes(model: Module, family: Family, form: WeightFormat | None) -> dict[str, Scheme]:
    """By path, the layers that will be held quantized, from the config alone."""
    if form is None:
        return {}
    layers = matrices(model, family)
    schemes = {path: form.scheme(layer) for path, layer in layers.items() if layer.role is not Role.PLAIN}
    if tie := tied_paths(model):
        schemes[tie[1]] = schemes[tie[1]] or schemes[tie[0]]
    return {path: scheme for path, scheme in schemes.items() if scheme}


def tied_paths(model: Module) -> list[str]:
    """Those of the embedding and the head, if they are one weight."""
    if not getattr(model.config, "tie_word_embeddings", False):
        return []
    paths = {module: path for path, module in model.named_modules()}
    return [paths[model.get_input_embeddings()], paths[model.get_output_embeddings()]]


def match_weights(
    model: Module, family: Family, checkpoint: Checkpoint, transposed: Collection[str], form: StoredFormat | None
) -> dict[str, Match]:
    places, layers, tie = places_of(model, family), matrices(model, family) if form else {}, tied_paths(model)

    def find_quantized(path: str) -> Match | None:
        for place in places[f"{path}.weight"] if path in layers else ():
            tensors = LayerTensors(checkpoint, place, layers[path])
            if form and form.holds(tensors):
                if place.transposed and not form.reads_transposed_stacks:
                    raise tensors.fault("weight", f"is a transposed stack in {form.name}, which is not supported")
                form.open(tensors)
                checkpoint.let_go()
                return Match(place, tensors)
        return None

    def find_plain(name: str) -> Match | None:
        return next((Match(place) for place in places[name] if place.name in checkpoint), None)

    found, missing = {}, []
    for name, parameter in model.named_parameters(remove_duplicate=False):
        path = name.removesuffix(".weight")
        match = find_quantized(path)
        for holder in tie if path in tie else ():
            match = match or find_quantized(holder) or find_plain(f"{holder}.weight")
        match = match or find_plain(name)
        if match is None:
            missing.append(name)
            continue
        if match.quantized is None:
            shape = parameter.shape[::-1] if name in transposed else parameter.shape
            check_plain(checkpoint, match.place.name, match.place.shape or shape)
        found[name] = match
    if missing:
        raise InputError(f"{checkpoint.origin} lacks weights that its config calls for: {some(missing)}.")
    unused = set(checkpoint.names()) - {place.name for candidates in places.values() for place in candidates}
    if family.spare_tensors:
        unused = {name for name in unused if not re.search(family.spare_tensors, name)}
    if form is not None:
        if form.schemes and not any(match.quantized for match in found.values()):
            raise InputError(f"The config of {checkpoint.origin} says {form.name}, but no layer is stored that way.")
        elsewhere = [place.name for name in places.keys() - found.keys() for place in places[name]]
        unused = _unread_by_format(unused, found.values(), elsewhere)
    check_leftovers(unused, checkpoint, model, (match.place.name for match in found.values()))
    return found


def require_unquantized(checkpoint: Checkpoint, name: str) -> None:
    """Without their scales, codes would be taken for the weights themselves."""
    stored = checkpoint.stored(name)
    if not stored.is_floating_point() or stored.element_size() < 2:
        raise InputError(
            f"{name} in {checkpoint.origin} is quantized ({stored.dtype}), and its config does not say how. "
            "Add the quantization_config to config.json, or use the original checkpoint."
        )


def check_plain(checkpoint: Checkpoint, name: str, shape: tuple[int, ...]) -> None:
    require_unquantized(checkpoint, name)
    stored = checkpoint.stored(name)
    if stored.shape != shape:
        raise InputError(
            f"{name} in {checkpoint.origin} has shape {list(stored.shape)}, but its config calls for {list(shape)}."
        )
    if stored.is_meta:
        raise InputError(f"{name} in {checkpoint.origin} holds no data: it is on the meta device.")


def _unread_by_format(names: set[str], found: Collection[Match], elsewhere: Iterable[str]) -> set[str]:
    """`names` without the codes and scales that this rank reads, or that belong to the experts of other ranks."""
    taken = {name for match in found if match.quantized for name in match.quantized.taken}
    stems = {match.place.name.removesuffix(".weight") for match in found}
    own = stems | {owner for stem in stems for owner in _owners(stem)}
    others = {name.removesuffix(".weight") for name in elsewhere} - own
    return {name for name in names - taken if others.isdisjoint(_owners(name))}


def _owners(name: str) -> list[str]:
    """The paths above a name, the nearest first."""
    parts = name.split(".")
    return [".".join(parts[:count]) for count in range(len(parts) - 1, 0, -1)] or [""]
