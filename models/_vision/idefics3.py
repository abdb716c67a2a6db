"""Idefics3 and SmolVLM: SigLIP on each tile of an image, and then on a small copy of the whole."""

import torch
from torch import Tensor

from optimum_gen.devices.kernels import Kernels
from optimum_gen.layers.vision import Tables, patches_of
from optimum_gen.model.config_fields import Config
from optimum_gen.model.family import Module
from optimum_gen.model.vision import Patches, Process, TokenText, VisionFamily

from .gemma3 import side, siglip

BORDER = "<fake_token_around_image>"


def tile_tokens(config: Config) -> int:
    return side(config) ** 2 // config.scale_factor**2


def cut(process: Process, config: Config) -> Patches:
    tiles = process(do_pad=False, return_row_col_info=True)  # they all have one size
    patches = patches_of(tiles["pixel_values"][0], config.vision_config.patch_size)
    return Patches(patches, int(tiles["rows"][0][0]), int(tiles["cols"][0][0]))


def spell(config: Config, text_of: TokenText, rows: int, columns: int) -> str:
    tokens = text_of(config.image_token_id) * tile_tokens(config)
    lines = [
        "".join(f"{BORDER}<row_{row + 1}_col_{column + 1}>{tokens}" for column in range(columns)) for row in range(rows)
    ]
    whole = f"{BORDER}<global-img>{tokens}{BORDER}"
    return "\n".join([*lines, "", whole]) if lines else whole


def tables(config: Config, rows: int, columns: int) -> Tables:
    """The model finds a patch's place from a fraction of the side, whose rounding can pick the one before."""
    count = side(config)
    fractions = torch.arange(count, dtype=torch.float32) * (1.0 / torch.tensor(count))
    places = torch.bucketize(fractions, torch.arange(1 / count, 1.0, 1 / count), right=True)
    return {"places": (places[:, None] * count + places).flatten()}


def encode(model: Module, config: Config, inputs: Tables, kernels: Kernels) -> Tensor:
    return model.connector(siglip(model.vision_model, config, inputs, kernels)[None])[0]


FAMILY = VisionFamily(
    parts=("vision_model", "connector"),
    image_processor="Idefics3ImageProcessorPil",
    cut=cut,
    spell=spell,
    tables=tables,
    encode=encode,
    patches_per_token=lambda config: config.scale_factor**2,
    most_tokens=lambda config, processor: tile_tokens(config),
    has_one_size=True,
)
