"""What a file in models/_vision/ declares, and a loaded vision encoder."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from optimum_gen.devices.kernels import Kernels
from optimum_gen.layers.vision import Tables
from optimum_gen.model.config_fields import Config
from optimum_gen.model.family import Module

Process = Callable[..., Any]  # transformers' image processor on one image. It resizes, and leaves the values as bytes
TokenText = Callable[[int], str]


class Patches(NamedTuple):
    """An image, resized and cut up. A piece is what the encoder takes at once: a tile, or the whole image."""

    values: Tensor  # [pieces, patches, features], channel by channel, from 0 to 255
    rows: int  # of tiles if the family has those, and otherwise of tokens
    columns: int


@dataclass(frozen=True, kw_only=True)
class VisionFamily:
    """How one kind of multimodal model reads images. Every `Config` here is the whole model's."""

    parts: tuple[str, ...]  # its modules for images, as the base model names them
    image_processor: str  # the name of transformers' class, in the form that needs only Pillow
    cut: Callable[[Process, Config], Patches]
    spell: Callable[[Config, TokenText, int, int], str]  # the text of an image with these rows and columns
    tables: Callable[[Config, int, int], Tables]  # the encoder's inputs beside the patches, on the host
    encode: Callable[[Module, Config, Tables, Kernels], Tensor]  # gives [tokens, depths * hidden size]
    patches_per_token: Callable[[Config], int]
    # The tokens in the largest piece. It gets the image processor too.
    most_tokens: Callable[[Config, Any], int]
    has_one_size: bool = False  # every piece is that large
    placeholder_field: str = "image_token_id"  # names the token that a chat template writes for an image
    is_two_way: bool = False  # in the language model, an image's tokens all attend to each other
    # Under M-RoPE, for each of so many frequencies: whether it turns with time (0), the row (1) or the column (2).
    rotary_axes: Callable[[Config, int], list[int]] | None = None
    # Features beyond the first replace no embedding, but are added to the outputs of the first layers.
    depths: Callable[[Config], int] = field(default=lambda config: 1)
    check: Callable[[Config], None] = field(default=lambda config: None)  # refuses what is not implemented
