"""Gemma 3: SigLIP on one square, pooled to a fixed count of tokens that all attend to each other."""

from typing import Any

import torch
from torch import Tensor

from optimum_gen.devices.kernels import Kernels
from optimum_gen.layers.vision import PatchAttention, Tables, patches_of
from optimum_gen.model.config_fields import Config
from optimum_gen.model.family import Module
from optimum_gen.model.vision import Patches, Process, TokenText, VisionFamily


def side(config: Config) -> int:
    """In patches."""
    return config.vision_config.image_size // config.vision_config.patch_size


def cut(process: Process, config: Config) -> Patches:
    pixels = process(do_pan_and_scan=False)["pixel_values"]
    return Patches(patches_of(pixels, config.vision_config.patch_size), 1, 1)


def spell(config: Config, text_of: TokenText, rows: int, columns: int) -> str:
    tokens = text_of(config.image_token_id) * config.mm_tokens_per_image
    return f"\n\n{text_of(config.boi_token_id)}{tokens}{text_of(config.eoi_token_id)}\n\n"


def siglip(tower: Module, config: Config, inputs: Tables, kernels: Kernels) -> Tensor:
    attend = PatchAttention(kernels, inputs, config.vision_config.num_attention_heads)
    embeddings = tower.embeddings
    hidden = embeddings.patch_embedding(inputs["patches"]) + embeddings.position_embedding(inputs["places"])
    for layer in tower.encoder.layers:
        attention, normed = layer.self_attn, layer.layer_norm1(hidden)
        mixed = attend(attention.q_proj(normed), attention.k_proj(normed), attention.v_proj(normed))
        hidden = hidden + attention.out_proj(mixed)
        hidden = hidden + layer.mlp(layer.layer_norm2(hidden))
    return tower.post_layernorm(hidden)


def encode(model: Module, config: Config, inputs: Tables, kernels: Kernels) -> Tensor:
    projector, hidden = model.multi_modal_projector, siglip(model.vision_tower, config, inputs, kernels)
    tokens, pooled = projector.tokens_per_side, projector.kernel_size
    means = hidden.reshape(tokens, pooled, tokens, pooled, -1).mean((1, 3)).flatten(0, 1)
    return projector.mm_soft_emb_norm(means) @ projector.mm_input_projection_weight


def most_tokens(config: Config, processor: Any) -> int:
    return config.mm_tokens_per_image


FAMILY = VisionFamily(
    parts=("vision_tower", "multi_modal_projector"),
    image_processor="Gemma3ImageProcessorPil",
    cut=cut,
    spell=spell,
    tables=lambda config, rows, columns: {"places": torch.arange(side(config) ** 2)},
    encode=encode,
    patches_per_token=lambda config: side(config) ** 2 // config.mm_tokens_per_image,
    most_tokens=most_tokens,
    has_one_size=True,
    placeholder_field="boi_token_id",
    is_two_way=True,
)
