"""Mistral 3: Pixtral on an image of any size, with a token behind each of its rows."""

from typing import Any

import torch
from torch import Tensor

from optimum_gen.devices.kernels import Kernels
from optimum_gen.layers.vision import PatchAttention, Tables, patch_places, patches_of, rotary_tables
from optimum_gen.model.config_fields import Config, head_dim, rope_parameters
from optimum_gen.model.family import Module, require
from optimum_gen.model.vision import Patches, Process, TokenText, VisionFamily


def token_side(config: Config) -> int:
    """In pixels."""
    return config.vision_config.patch_size * config.spatial_merge_size


def cut(process: Process, config: Config) -> Patches:
    pixels = process(patch_size=token_side(config))["pixel_values"]
    rows, columns = (length // token_side(config) for length in pixels.shape[2:])
    return Patches(patches_of(pixels, config.vision_config.patch_size, config.spatial_merge_size), rows, columns)


def spell(config: Config, text_of: TokenText, rows: int, columns: int) -> str:
    return "[IMG_BREAK]".join([text_of(config.image_token_id) * columns] * rows) + "[IMG_END]"


def tables(config: Config, rows: int, columns: int) -> Tables:
    width, base = head_dim(config.vision_config), rope_parameters(config.vision_config)["rope_theta"]
    frequencies = 1.0 / base ** (torch.arange(0, width, 2).float() / width)
    row, column = patch_places(rows, columns, config.spatial_merge_size)
    return rotary_tables(row[:, None] * frequencies[::2], column[:, None] * frequencies[1::2])


def encode(model: Module, config: Config, inputs: Tables, kernels: Kernels) -> Tensor:
    tower, projector = model.vision_tower, model.multi_modal_projector
    attend = PatchAttention(kernels, inputs, config.vision_config.num_attention_heads)
    hidden = tower.ln_pre(tower.patch_conv(inputs["patches"]))
    for layer in tower.transformer.layers:
        attention, normed = layer.attention, layer.attention_norm(hidden)
        mixed = attend(attention.q_proj(normed), attention.k_proj(normed), attention.v_proj(normed))
        hidden = hidden + attention.o_proj(mixed)
        hidden = hidden + layer.feed_forward(layer.ffn_norm(hidden))
    by_token = projector.norm(hidden).reshape(-1, config.spatial_merge_size**2, hidden.shape[-1])
    merged = projector.patch_merger.merging_layer(by_token.transpose(1, 2).flatten(1))
    return projector.linear_2(projector.act(projector.linear_1(merged)))


def most_tokens(config: Config, processor: Any) -> int:
    return (-(-processor.size["longest_edge"] // token_side(config))) ** 2


FAMILY = VisionFamily(
    parts=("vision_tower", "multi_modal_projector"),
    image_processor="PixtralImageProcessorPil",
    cut=cut,
    spell=spell,
    tables=tables,
    encode=encode,
    patches_per_token=lambda config: config.spatial_merge_size**2,
    most_tokens=most_tokens,
    check=lambda config: require(config, vision_feature_layer=-1),
)
