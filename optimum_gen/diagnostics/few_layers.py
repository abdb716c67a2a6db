"""A random model with a real model's widths, and just enough layers to have each of its kinds. For `check MODEL`."""

import copy
import dataclasses
from typing import Any

import psutil

from optimum_gen.cache.specs import KeyValue
from optimum_gen.diagnostics.tiny import random_model
from optimum_gen.errors import InputError
from optimum_gen.loading.files import ModelFiles, find_architecture
from optimum_gen.model.config_fields import Config
from optimum_gen.model.family import AttentionKind, Family

WINDOW = 8  # a real window is longer than the check's texts, and would never act
WINDOW_FIELDS = ("sliding_window", "window_size", "attention_chunk_size")
BY_LAYER = (
    "layer_types",
    "mlp_layer_types",
    "no_rope_layers",
    "attention_layers",
    "indexer_types",
    "layers_block_type",
)
HOST_BYTES_PER_WEIGHT = 8  # the float32 reference, and a generator's copy


def few_layer_model(files: ModelFiles, ranks: int = 1) -> Any:
    """Only config.json is read. Each of `ranks` processes on this host builds the same model."""
    config = files.read_config()
    family, _ = find_architecture(config)
    if family is None:
        raise InputError(
            f"Model type {config.model_type!r} has no family here, so it runs on transformers' own code, which has "
            "no paths to check. Run `optimum-gen check` without a model, and `generate --verify` on this one."
        )
    config = with_few_layers(config, family)
    config.__dict__.pop("quantization_config", None)  # the random weights are plain
    needed = files.skeleton(config).num_parameters() * HOST_BYTES_PER_WEIGHT * ranks
    if needed > (available := psutil.virtual_memory().available):
        raise InputError(
            f"Checking {config.num_hidden_layers} layers of {files.name} takes about {needed / 2**30:.0f} GiB of host "
            f"memory, and {available / 2**30:.0f} GiB is free. `--families {config.model_type}` checks tiny ones."
        )
    return random_model(config)


def with_few_layers(config: Config, family: Family) -> Config:
    """The first layer of each kind, and at least two. Where the config cannot say that, all layers up to the last."""
    config = copy.deepcopy(config)
    for name in (*WINDOW_FIELDS, "index_topk"):
        if getattr(config, name, None):
            setattr(config, name, min(getattr(config, name), WINDOW))
    kinds = layer_kinds(config, family)
    chosen = sorted({kinds.index(kind) for kind in kinds})
    chosen = chosen if len(chosen) > 1 else list(range(len(kinds)))[:2]
    few = _keeping(config, chosen)
    if hasattr(few, "mlp_only_layers"):  # Qwen's way to say which layers have experts
        few.decoder_sparse_step = 1
        few.mlp_only_layers = [place for place, index in enumerate(chosen) if not kinds[index][1]]
    if hasattr(few, "first_k_dense_replace"):  # and DeepSeek's
        few.first_k_dense_replace = sum(not kinds[index][1] for index in chosen)
    if hasattr(few, "moe_layers"):  # and Llama 4's
        few.moe_layers = [place for place, index in enumerate(chosen) if kinds[index][1]]
    return few if set(layer_kinds(few, family)) == set(kinds) else _keeping(config, list(range(chosen[-1] + 1)))


def layer_kinds(config: Config, family: Family) -> list[tuple[object, bool]]:
    """Each layer's attention, and whether it has experts. A scale is only a number, and may differ in every layer."""
    architecture = family.architecture(config)
    sparse = architecture.mixture.layers if architecture.mixture else ()
    return [(_unplaced(kind), index in sparse) for index, kind in enumerate(architecture.layers)]


def _unplaced(kind: AttentionKind) -> AttentionKind:
    """That a layer reads another's cache makes a kind, but not which one it reads."""
    if isinstance(kind.state, KeyValue) and kind.state.source is not None:
        kind = dataclasses.replace(kind, state=dataclasses.replace(kind.state, source=0))
    return dataclasses.replace(kind, scale=None)


def _keeping(config: Config, layers: list[int]) -> Config:
    few = copy.deepcopy(config)
    for name, value in vars(config).items():
        if name in BY_LAYER and value:
            setattr(few, name, [value[index] for index in layers])
    few.num_hidden_layers = len(layers)
    if sharing := getattr(config, "num_kv_shared_layers", 0):
        few.num_kv_shared_layers = sum(index >= config.num_hidden_layers - sharing for index in layers)
    if names := getattr(config, "per_layer_attributes", None):
        each = (config.per_layer_config[index] for index in layers)
        few.per_layer_config = {place: {name: getattr(own, name) for name in names} for place, own in enumerate(each)}
    return few
