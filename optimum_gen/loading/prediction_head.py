"""A checkpoint's multi-token-prediction head, as a model of one layer of the same family.

The checkpoint keeps it as one more layer. It joins a token's embedding to the model's state at the token before, and
gives the token after. The embedding and the output head are the model's own.
"""

import copy
import dataclasses
import functools

import torch
from torch import Tensor, nn

from optimum_gen.devices.base import Device
from optimum_gen.errors import InputError
from optimum_gen.layers.step import Step
from optimum_gen.loading.build import load_decoder
from optimum_gen.loading.checkpoint import Checkpoint
from optimum_gen.model.config_fields import Config
from optimum_gen.model.decoder import Decoder
from optimum_gen.model.family import Family, Module

COPIES = (".embed_tokens.", ".shared_head.head.")


def describe(config: Config, family: Family) -> tuple[Config, Family]:
    """Those of the head, from the model's."""
    if not (count := getattr(config, "num_nextn_predict_layers", 0)) or family.layers != "model.layers":
        raise InputError(
            f"use_mtp needs a multi-token-prediction head, and this {config.model_type} model has none that can be "
            f"read (num_nextn_predict_layers={count}). Use assistant_model or prompt_lookup_num_tokens."
        )
    own = copy.deepcopy(config)
    own.num_hidden_layers, own.first_k_dense_replace, own.tie_word_embeddings = 1, 0, False
    for name in ("layer_types", "mlp_layer_types"):
        if kinds := vars(own).get(name):
            setattr(own, name, kinds[-1:])
    names = functools.partial(_stored_names, family, config.num_hidden_layers)
    return own, dataclasses.replace(family, embed=_join, stored_names=names, refit=_refit)


def load(config: Config, family: Family, stored: Checkpoint, device: Device, model: Decoder) -> Decoder:
    checkpoint = find(stored, family, len(model.layers))
    if all(
        checkpoint.stored(name).dtype in (torch.float32, torch.bfloat16, torch.float16) for name in checkpoint.names()
    ):
        config = copy.deepcopy(config)  # quantizers often pass over a layer that transformers does not load
        config.__dict__.pop("quantization_config", None)
    head = load_decoder(config, family, family.architecture(config), checkpoint, device, model.group)
    head.model.set_input_embeddings(model.model.get_input_embeddings())
    head.model.set_output_embeddings(model.model.get_output_embeddings())
    return head


def find(checkpoint: Checkpoint, family: Family, layers: int) -> Checkpoint:
    """The head's tensors, in the checkpoint of a model with so many layers."""
    prefix = f"{family.layers}.{layers}."
    names = [name for name in checkpoint.names() if name.startswith(prefix) and not any(map(name.count, COPIES))]
    if not names:
        raise InputError(
            f"use_mtp needs a multi-token-prediction head, and {checkpoint.origin} holds none (no {prefix}*). "
            "transformers drops it when it loads or saves a model, so name the original checkpoint."
        )
    tensors = {name: functools.partial(checkpoint.stored, name) for name in names}
    return Checkpoint(tensors, checkpoint.origin, checkpoint.files)


def _stored_names(family: Family, layer: int, name: str) -> list[str]:
    name = name.replace(f"{family.final_norm}.", f"{family.layers}.0.shared_head.norm.")
    return family.stored_names(name.replace(f"{family.layers}.0.", f"{family.layers}.{layer}."))


def _refit(model: Module) -> None:
    layer, width = model.model.layers[0], model.config.hidden_size
    layer.enorm, layer.hnorm = copy.deepcopy(model.model.norm), copy.deepcopy(model.model.norm)
    layer.eh_proj = nn.Linear(2 * width, width, bias=False, device="meta")
    layer.eh_proj.stays_unquantized = True
    model.set_input_embeddings(nn.Identity())
    model.set_output_embeddings(nn.Identity())


def _join(model: Module, step: Step) -> Tensor:
    """Whoever runs it sets `states_before`, [R, T, width]."""
    layer = model.model.layers[0]
    embedded = layer.enorm(model.get_input_embeddings()(step.tokens))
    return layer.eh_proj(torch.cat((embedded, layer.hnorm(model.states_before)), dim=-1))
