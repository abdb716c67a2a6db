"""The catalogs of a model that embeds or reranks, where it is not a family's decoder."""

import torch
from torch import Tensor

from optimum_gen.devices.base import Device
from optimum_gen.loading.leftovers import COMPUTED
from optimum_gen.loading.pooling_weights import plain_name, stored_encoder_names
from optimum_gen.loading.updating.catalog import Catalog, Target
from optimum_gen.model.encoder import Encoder
from optimum_gen.model.pooler import Pooler

UNUSED_HEADS = ("pooler.", "cls.", "lm_head.")  # of pretraining, which checkpoints of encoders often still hold


def encoder_catalog(encoder: Encoder, device: Device) -> Catalog:
    with torch.device("meta"):
        skeleton = Encoder(encoder.config, device)
    targets = {}
    for path, parameter in skeleton.named_parameters():
        names = tuple(stored_encoder_names(path))
        shape = (len(parameter) // len(names), *parameter.shape[1:])
        for position, name in enumerate(names):
            targets[name] = [Target(encoder, path, shape, device.weight_dtype, joined_from=names, position=position)]
    return Catalog(targets, is_spare=_is_spare, respell=plain_name)


def classifier_catalog(pooler: Pooler) -> Catalog:
    """The layers behind the pooling. Those of sentence-transformers lie in files of their own, and have no names."""
    targets = {}
    for layer in pooler.projections:
        for attribute, tensor in (("weight", layer.weight), ("bias", layer.bias)):
            if layer.path and tensor is not None:
                targets[f"{layer.path}.{attribute}"] = [Target(layer, attribute, tuple(tensor.shape), tensor.dtype)]
    return Catalog(targets, claims=lambda name: plain_name(name) in targets, respell=plain_name)


def _is_spare(name: str, _: Tensor) -> bool:
    return name.startswith(UNUSED_HEADS) or bool(COMPUTED.search(name))
