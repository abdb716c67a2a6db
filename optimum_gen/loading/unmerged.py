"""LoRA adapters that stay apart from the weights, so that each row can have its own, or the weights stay quantized."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

import torch
from torch import Tensor, nn

from optimum_gen.devices.kernels import Kernels
from optimum_gen.errors import InputError
from optimum_gen.layers.latent import EXPANSION
from optimum_gen.layers.lora import AdaptedEmbedding, AdaptedLinear, Choice
from optimum_gen.layers.quantized import QuantizedEmbedding
from optimum_gen.loading.adapters import Adapter
from optimum_gen.loading.build import build_skeleton, weight_splits
from optimum_gen.loading.checkpoint import Checkpoint
from optimum_gen.loading.filling import own_pieces
from optimum_gen.model import registry
from optimum_gen.model.config_fields import Config
from optimum_gen.model.decoder import Decoder
from optimum_gen.model.family import Architecture, Family, Module
from optimum_gen.options import MAX_ADAPTER_RANK, Options
from optimum_gen.parallel.plan import INPUT_AXIS, OUTPUT_AXIS, Split

TABLES = (nn.Embedding, QuantizedEmbedding)
MERGE_INSTEAD = "Give it to --peft_model instead, which merges one adapter into the weights."
USE_PLAIN = "Give it to --peft_model with the original checkpoint, and add --quantize."
COPY = ".base_layer.weight"  # peft saves an embedding or a head beside its LoRA, whether or not that has changed


def check_servable(
    adapters: Collection[Adapter], config: Config, family: Family, architecture: Architecture, options: Options
) -> None:
    """Refuse what is more than a low-rank sum onto layers that every token passes through."""
    layers = _layer_paths(config, family, architecture)
    for adapter in adapters:
        obstacles = [name for name in ("lora_bias", "modules_to_save") if adapter.settings.get(name)]
        obstacles += [f"its own {name}" for name in adapter.whole if not name.endswith(COPY)]
        obstacles = _inseparable(adapter, layers) + obstacles
        obstacles += [f"a bias for {path}" for path in adapter.loras if f"{path}.bias" in adapter.changes]
        if obstacles:
            raise InputError(f"{adapter.name} has {obstacles[0]}, so it cannot share a batch. {MERGE_INSTEAD}")
        _check_range(adapter, getattr(torch, options.precision))


def check_over_quantized(adapter: Adapter, config: Config, family: Family, architecture: Architecture) -> None:
    """A merge would round quantized weights again, so every LoRA must be able to run beside its layer."""
    if obstacles := _inseparable(adapter, _layer_paths(config, family, architecture)):
        raise InputError(f"{adapter.name} has {obstacles[0]}, which needs plain weights. {USE_PLAIN}")


def change_plain_tensors(adapter: Adapter, base: Checkpoint, stored_names: Callable[[str], list[str]]) -> None:
    """Merges all of the adapter but its LoRAs: its biases, and the modules that it stores whole."""
    for parameter, change in adapter.changes.items():
        if parameter.removesuffix(".weight") in adapter.loras:
            change = replace(change, updates=[])
        if change.replacement is None and not change.updates and not (change.tied_to and adapter.unties):
            continue
        if change.replacement is not None and _is_quantized(parameter, base, stored_names):
            raise InputError(f"{adapter.name} changes {parameter} itself, which is stored quantized. {USE_PLAIN}")
        own, stored = adapter.find_stored(parameter, base, stored_names)
        if base.stored(stored).element_size() == 1:
            raise InputError(f"{adapter.name} unties {parameter} from a quantized embedding. {USE_PLAIN}")
        base.change(own, stored, change.apply)


def _is_quantized(parameter: str, base: Checkpoint, stored_names: Callable[[str], list[str]]) -> bool:
    """A quantized layer has tensors that a plain one lacks, such as its scales."""
    layers = tuple(name.removesuffix("weight") for name in stored_names(parameter) if name.endswith(".weight"))
    return any(name.startswith(layers) and not name.endswith((".weight", ".bias")) for name in base.names())


def _layer_paths(config: Config, family: Family, architecture: Architecture) -> set[str]:
    model, _ = build_skeleton(config)
    registry.place_experts(model, family, architecture, Kernels(Options(use_hpu_graphs=False)))
    return {path for path, module in model.named_modules() if isinstance(module, nn.Linear | nn.Embedding)}


def _inseparable(adapter: Adapter, layers: Collection[str]) -> list[str]:
    """The parts of an adapter that work only when they are merged into the weights."""
    parts = ["use_dora"] if adapter.settings.get("use_dora") else []
    parts += [f"a LoRA on the parameter {name}" for name, change in adapter.changes.items() if change.factors]
    for path, lora in adapter.loras.items():
        if path not in layers or ".experts." in path:
            parts.append(f"a LoRA on the experts or their router ({path})")
        elif path.endswith(f".{EXPANSION}"):
            parts.append(f"a LoRA on {path}, which latent attention folds into its queries")
        elif len(lora.down) > MAX_ADAPTER_RANK:
            parts.append(f"rank {len(lora.down)}, above the limit of {MAX_ADAPTER_RANK}")
    return parts


def check_copies(adapter: Adapter, base: Checkpoint, stored_names: Callable[[str], list[str]]) -> None:
    for name, copy in adapter.whole.items():
        parameter = name.removesuffix(COPY) + ".weight"
        stored = base.tensor(adapter.find_stored(parameter, base, stored_names)[1])
        if not torch.equal(stored.to(copy), copy):
            raise InputError(f"{adapter.name} has its own {parameter}, so it cannot share a batch. {MERGE_INSTEAD}")


def stacked_ranks(adapters: Collection[Adapter], model: Module, family: Family) -> dict[str, list[int]]:
    """By path, the rank that each adapter takes. All decoder layers get the same, so one compiled layer serves all."""
    layer = re.compile(rf"^{re.escape(family.layers)}\.\d+\.")
    largest: dict[str, list[int]] = defaultdict(lambda: [0] * len(adapters))
    for index, adapter in enumerate(adapters):
        for path, lora in adapter.loras.items():
            ranks = largest[layer.sub("*", path)]
            ranks[index] = max(ranks[index], len(lora.down))
    return {path: largest[kind] for path, _ in model.named_modules() if (kind := layer.sub("*", path)) in largest}


def factor_splits(split: Split | None) -> tuple[Split | None, Split | None]:
    """Of A and of B. Only the side that the layer cuts is cut, so the layer's own sum over the ranks serves."""
    axis = None if split is None else split.axis
    return split if axis == INPUT_AXIS else None, split if axis == OUTPUT_AXIS else None


def attach(adapters: Mapping[str, Adapter], decoder: Decoder) -> None:
    """Wraps the loaded layers, which may be packed or in FP8 by now. Each request chooses its adapter by name."""
    decoder.adapter_choice.numbers |= {name: number for number, name in enumerate(adapters, 1)}
    _wrap_layers(adapters.values(), decoder, decoder.adapter_choice)


def attach_for_all(adapter: Adapter, decoder: Decoder) -> None:
    """Every token gets this adapter, as if it were merged."""
    _check_range(adapter, decoder.device.dtype)
    always = Choice()
    always.rows = torch.ones(1, dtype=torch.long).to(decoder.device.torch_device)  # the whole batch is one row
    _wrap_layers([adapter], decoder, always)


def _wrap_layers(adapters: Collection[Adapter], decoder: Decoder, choice: Choice) -> None:
    model, device = decoder.model, decoder.device
    splits = weight_splits(model, decoder.family)
    with device.explaining_memory("loading the adapters", "Load fewer, or use more cards."):
        for path, ranks in stacked_ranks(adapters, model, decoder.family).items():
            base = model.get_submodule(path)
            down, up = _stacked(adapters, path, ranks, splits.get(path), decoder)
            owners = torch.tensor([number for number, rank in enumerate(ranks, 1) for _ in range(rank)])
            kind = AdaptedEmbedding if isinstance(_beneath(base), TABLES) else AdaptedLinear
            tensors = (down.T.contiguous() if kind is AdaptedEmbedding else down, up, owners)
            down, up, owners = (each.to(device.torch_device) for each in tensors)
            model.set_submodule(path, kind(base, down, up, owners, choice, device.kernels))
        device.flush()


def _stacked(
    adapters: Collection[Adapter], path: str, ranks: list[int], split: Split | None, decoder: Decoder
) -> tuple[Tensor, Tensor]:
    """This rank's slices of every A and B, as [ranks, features], with zeros where an adapter has less."""
    base, device = _beneath(decoder.model.get_submodule(path)), decoder.device
    dtype = torch.bfloat16 if device.weight_dtype == torch.bfloat16 else device.dtype  # no CPU kernel reads float16
    if isinstance(base, TABLES):
        sizes = base.num_embeddings, base.embedding_dim
    else:
        sizes = getattr(base, "plain_shape", (base.out_features, base.in_features))[::-1]
    down, up = (torch.zeros(sum(ranks), size, dtype=dtype) for size in sizes)
    for adapter, own_down, own_up in zip(adapters, down.split(ranks), up.split(ranks), strict=True):
        if lora := adapter.loras.get(path):
            factors = zip((lora.down, lora.up.float() * lora.scale), factor_splits(split), strict=True)
            first, second = (torch.cat(*own_pieces(factor, cut, decoder.shard)) for factor, cut in factors)
            own_down[: len(first)], own_up[: len(first)] = first, second.T
    return down, up


def _beneath(layer: Module) -> Module:
    return layer.base if isinstance(layer, AdaptedLinear) else layer


def _check_range(adapter: Adapter, dtype: torch.dtype) -> None:
    """Other rows multiply an adapter's weights by zero, which would not cancel an infinity."""
    for path, (down, up, scale) in adapter.loras.items():
        largest = torch.stack([down.abs().max().float(), up.abs().max().float() * scale])
        if not largest.to(dtype).isfinite().all():
            raise InputError(f"The weights or the scale of {path} in {adapter.name} are out of the range of {dtype}.")
