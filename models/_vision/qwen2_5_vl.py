"""Qwen2.5-VL: an image of any size, with attention in windows in most layers, and M-RoPE in the language model."""

from typing import Any

import torch
from torch import Tensor

from optimum_gen.devices.kernels import Kernels
from optimum_gen.layers.vision import PatchAttention, Tables, patch_places, rotary_tables
from optimum_gen.model.config_fields import Config, rope_parameters
from optimum_gen.model.family import Module
from optimum_gen.model.vision import Patches, Process, VisionFamily


def cut(process: Process, config: Config) -> Patches:
    processed = process()
    _, rows, columns = (processed["image_grid_thw"][0] // config.vision_config.spatial_merge_size).tolist()
    return Patches(processed["pixel_values"][None], rows, columns)


def rotation(vision: Config, row: Tensor, column: Tensor) -> Tables:
    width = vision.hidden_size // vision.num_heads // 2
    frequencies = 1.0 / rope_parameters(vision)["rope_theta"] ** (torch.arange(0, width, 2).float() / width)
    return rotary_tables(row[:, None] * frequencies, column[:, None] * frequencies)


def window_side(vision: Config) -> int:
    """In patches."""
    return vision.window_size // vision.spatial_merge_size // vision.patch_size * vision.spatial_merge_size


def tables(config: Config, rows: int, columns: int) -> Tables:
    """The layers see the patches sorted by window. Windows count from 1, since padding has 0."""
    vision = config.vision_config
    row, column = patch_places(rows, columns, vision.spatial_merge_size)
    windows, order = (1 + row // window_side(vision) * columns + column // window_side(vision)).sort(stable=True)
    return rotation(vision, row[order], column[order]) | {"windows": windows, "order": order, "back": order.argsort()}


def block(layer: Module, hidden: Tensor, attend: PatchAttention) -> Tensor:
    hidden = hidden + layer.attn.proj(attend(*layer.attn.qkv(layer.norm1(hidden)).chunk(3, dim=-1)))
    return hidden + layer.mlp(layer.norm2(hidden))


def encode(model: Module, config: Config, inputs: Tables, kernels: Kernels) -> Tensor:
    tower, vision = model.visual, config.vision_config
    everywhere = PatchAttention(kernels, inputs, vision.num_heads)
    in_windows = PatchAttention(kernels, inputs, vision.num_heads, window_side(vision) ** 2)
    hidden = tower.patch_embed.proj(inputs["patches"]).index_select(0, inputs["order"])
    for index, layer in enumerate(tower.blocks):
        hidden = block(layer, hidden, everywhere if index in vision.fullatt_block_indexes else in_windows)
    return tower.merger(hidden.index_select(0, inputs["back"]))


def most_tokens(config: Config, processor: Any) -> int:
    vision = config.vision_config
    return processor.size["longest_edge"] // (vision.patch_size * vision.spatial_merge_size) ** 2  # it counts pixels


def rotary_axes(config: Config, frequencies: int) -> list[int]:
    sections = rope_parameters(config.text_config).get("mrope_section", [16, 24, 24])
    return [axis % 3 for axis, count in enumerate(sections) for _ in range(count)]


FAMILY = VisionFamily(
    parts=("visual",),
    image_processor="Qwen2VLImageProcessorPil",
    cut=cut,
    spell=lambda config, text_of, rows, columns: text_of(config.image_token_id) * rows * columns,
    tables=tables,
    encode=encode,
    patches_per_token=lambda config: config.vision_config.spatial_merge_size**2,
    most_tokens=most_tokens,
    rotary_axes=rotary_axes,
)
