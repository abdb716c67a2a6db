"""Qwen3-VL: Qwen2.5-VL without windows, with learned positions, and with features from several depths."""

import importlib
from dataclasses import replace

import torch
from torch import Tensor

from optimum_gen.devices.kernels import Kernels
from optimum_gen.layers.vision import PatchAttention, Tables, patch_places
from optimum_gen.model.config_fields import Config, rope_parameters
from optimum_gen.model.family import Module

from . import qwen2_5_vl


def tables(config: Config, rows: int, columns: int) -> Tables:
    """A patch's learned position is a blend of the four nearest in a square table."""
    vision, merge = config.vision_config, config.vision_config.spatial_merge_size
    helpers = importlib.import_module("transformers.vision_utils")  # which transformers 4 lacks
    places, shares = helpers.get_vision_interpolation_indices_and_weights(
        torch.tensor([[1, rows * merge, columns * merge]]),
        num_grid_per_side=int(vision.num_position_embeddings**0.5),
        mode="bilinear",
        align_corners=True,
        spatial_merge_size=merge,
    )
    return qwen2_5_vl.rotation(vision, *patch_places(rows, columns, merge)) | {"places": places, "shares": shares}


def encode(model: Module, config: Config, inputs: Tables, kernels: Kernels) -> Tensor:
    tower = model.visual
    attend = PatchAttention(kernels, inputs, config.vision_config.num_heads)
    hidden = tower.patch_embed.proj(inputs["patches"])
    hidden = hidden + (tower.pos_embed(inputs["places"]) * inputs["shares"][:, :, None]).sum(1).to(hidden.dtype)
    tapped, earlier = list(getattr(tower, "deepstack_visual_indexes", ())), []
    for index, layer in enumerate(tower.blocks):
        hidden = qwen2_5_vl.block(layer, hidden, attend)
        if index in tapped:
            earlier.append(tower.deepstack_merger_list[tapped.index(index)](hidden))
    return torch.cat((tower.merger(hidden), *earlier), dim=-1)


def rotary_axes(config: Config, frequencies: int, default: tuple[int, ...] = (24, 20, 20)) -> list[int]:
    """The axes take turns, until those of the rows and the columns have had their share."""
    sections = rope_parameters(config.text_config).get("mrope_section", default)
    return [index % 3 if index < 3 * sections[index % 3] else 0 for index in range(frequencies)]


def depths(config: Config) -> int:
    return 1 + len(set(config.vision_config.deepstack_visual_indexes) & set(range(config.vision_config.depth)))


FAMILY = replace(qwen2_5_vl.FAMILY, tables=tables, encode=encode, rotary_axes=rotary_axes, depths=depths)
