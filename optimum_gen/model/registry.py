"""Finds the family of a `model_type`, and binds its forwards to one model."""

import functools
import importlib
import pkgutil
import sys
from collections.abc import Callable
from importlib.metadata import entry_points
from typing import Any

import transformers
from torch import Tensor, nn

from optimum_gen.cache.specs import Latent, PerToken, RecurrentShard, Stateless
from optimum_gen.devices.kernels import Kernels
from optimum_gen.errors import InputError
from optimum_gen.layers import attention, latent, recurrent, sparse
from optimum_gen.layers.moe import MoeBlock
from optimum_gen.layers.norm import OffsetRMSNorm, OwnHeads, RMSNorm, WeightlessRMSNorm
from optimum_gen.layers.row_parallel import SumRanks
from optimum_gen.model.family import Architecture, Family, Module, find_module
from optimum_gen.parallel.group import Group

PACKAGE = "optimum_gen.models"  # also the entry-point group through which other packages add families


def built_in_types() -> list[str]:
    """The families in models/, whether or not the installed transformers has them."""
    files = pkgutil.iter_modules(importlib.import_module(PACKAGE).__path__)
    return [file.name for file in files if not file.name.startswith("_")]


def _modules() -> dict[str, str]:
    """The module of each `model_type`. An installed package may add a family, or replace one of ours."""
    built_in = {name: f"{PACKAGE}.{name}" for name in built_in_types() if _can_build(name)}
    return built_in | _installed(tuple(sys.path))


def _can_build(model_type: str) -> bool:
    """A family may need a later release than the first that has its model."""
    releases = (transformers.__version__, _needed_release(model_type))
    installed, needed = ([int(part) for part in each.split(".")[:2]] for each in releases)
    return model_type in transformers.CONFIG_MAPPING and installed >= needed


def _needed_release(model_type: str) -> str:
    return getattr(importlib.import_module(f"{PACKAGE}.{model_type}"), "NEEDS_TRANSFORMERS", "4.55")


@functools.lru_cache(maxsize=1)
def _installed(_search_path: tuple[str, ...]) -> dict[str, str]:
    """Kept while the search path stays, since finding them reads the metadata of every package."""
    return {entry.name: entry.module for entry in entry_points(group=PACKAGE)}


def model_types() -> list[str]:
    """The families that run with the installed transformers."""
    return sorted(_modules())


def family_type(model_type: Any) -> Any:
    """The type under which a config's `model_type` runs: itself, unless it is another name for a family's."""
    aliases = importlib.import_module(f"{PACKAGE}._aliases").FAMILY_OF
    return model_type if model_type in _modules() else aliases.get(model_type, model_type)


def require_recent_transformers(model_type: object) -> None:
    """Refuse a family of ours whose module tree the installed transformers cannot build."""
    if model_type in built_in_types() and model_type not in model_types():
        raise InputError(
            f"Model type {model_type!r} needs transformers {_needed_release(str(model_type))} or later, "
            f"and {transformers.__version__} is installed."
        )


def find_family(model_type: str) -> Family:
    modules = _modules()
    if model_type not in modules:
        require_recent_transformers(model_type)
        raise InputError(f"Model type {model_type!r} is not supported. These are: {', '.join(sorted(modules))}.")
    return importlib.import_module(modules[model_type]).FAMILY


def mend_reference(model: Module) -> Module:
    """Change transformers' own `model` where its family knows it to be wrong."""
    if (model_type := model.config.get_text_config().model_type) in model_types():
        find_family(model_type).mend_reference(model)
    return model


def patch(model: Module, family: Family, architecture: Architecture, kernels: Kernels, group: Group) -> None:
    """Make this instance run the family's forwards. transformers' own classes stay as they are."""
    family.refit(model)
    shard = architecture.shard(group.rank, group.size)
    norm = OffsetRMSNorm if family.offsets_rms_norm else RMSNorm
    for path, module in list(model.named_modules()):
        if type(module).__name__.endswith("RMSNorm"):
            eps = module.variance_epsilon if hasattr(module, "variance_epsilon") else module.eps
            weight = getattr(module, "weight", None)
            model.set_submodule(path, WeightlessRMSNorm(eps, kernels) if weight is None else norm(weight, eps, kernels))
    shared = {owner for index, owner in enumerate(architecture.cache_owners) if owner != index}
    for index, (layer, kind) in enumerate(zip(model.get_submodule(family.layers), architecture.layers, strict=True)):
        layer.sum_ranks, own = SumRanks(group), kind.state.shard(shard)
        if isinstance(own, RecurrentShard):
            recurrent.equip(layer.get_submodule(family.recurrent), kernels, own, group)
        elif not isinstance(kind.state, Stateless):
            layer.get_submodule(family.attention).own_heads = OwnHeads(own, group)
            attention.equip(
                layer.get_submodule(family.attention),
                kernels,
                shard=own,
                scale=own.head_dim**-0.5 if kind.scale is None else kind.scale,
                softcap=kind.softcap,
                interleaved=kind.rope is not None and kind.rope.interleaved,
                caches=[buffer.module for buffer in kind.state.buffers(shard) if isinstance(buffer, PerToken)],
                is_shared=index in shared,
                has_large_scores=kind.has_large_scores,
            )
            if isinstance(kind.state, Latent):
                latent.equip(layer.get_submodule(family.attention))
                if kind.state.index_width:
                    sparse.equip(layer.get_submodule(family.attention))
        for path, forward in family.forwards.items():
            module = find_module(layer, path)
            if module is not None and not isinstance(module, MoeBlock):
                module.__class__ = _with_forward(module.__class__, forward)


def place_experts(
    model: Module, family: Family, architecture: Architecture, kernels: Kernels, ep_rank: int = 0, ep_size: int = 1
) -> None:
    """Replace transformers' MoE blocks, whose layout and even name differ between its versions, by the shared one."""
    mixture, layers = architecture.mixture, model.get_submodule(family.layers)
    if mixture is None:
        return
    for layer in (layers[index] for index in mixture.layers):
        for name, child in list(layer.named_children()):
            if hasattr(child, "experts") or name in ("experts", "router"):
                delattr(layer, name)
        layer.add_module(family.moe, MoeBlock(mixture, kernels, ep_rank, ep_size))


@functools.cache
def _with_forward(base: type[nn.Module], forward: Callable[..., Tensor]) -> type[nn.Module]:
    """One subclass for all layers, so that a compiler sees them as alike. It keeps the name, which FP8 selects by."""
    return type(base.__name__, (base,), {"forward": forward, "__call__": nn.Module.__call__})
