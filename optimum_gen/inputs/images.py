"""Reads a chat's images, and gives each its tokens in the prompt."""

from __future__ import annotations

import dataclasses
import hashlib
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from optimum_gen.errors import InputError
from optimum_gen.files.images import as_file
from optimum_gen.inputs.image_access import ImageAccess, require_few_bytes
from optimum_gen.request import PromptImage
from optimum_gen.text.image_parts import ImagePart
from optimum_gen.text.markers import ChatText

if TYPE_CHECKING:
    from optimum_gen.loading.vision import Vision


class ImagesTooLongError(InputError):
    """A chat's images alone take more tokens than the context holds."""


class ReadImage(NamedTuple):
    """An image that is known to be sound, and has yet to get its positions."""

    image: PromptImage
    num_tokens: int


class TextWithImages(ChatText):
    """A rendered chat in which each image is spelled out as its tokens."""

    images: Sequence[ReadImage]


class TokensWithImages(list[int]):
    """A prompt's token ids, which know the images among them. A slice or a copy does not."""

    images: tuple[PromptImage, ...]


def read_images(parts: list[ImagePart], vision: Vision, access: ImageAccess, max_length: int) -> list[ReadImage]:
    """Each limit is checked before the work that it bounds."""
    if len(parts) > vision.options.max_images:
        raise InputError(
            f"The chat has {len(parts)} images, and the limit is {vision.options.max_images} (max_images)."
        )
    images: list[ReadImage] = []
    for part in parts:
        try:
            images.append(_read(part.source, vision, access))
        except InputError as error:
            raise InputError(f"The image in {part.label} is refused: {error}") from error
        if (total := sum(each.num_tokens for each in images)) > max_length:
            raise ImagesTooLongError(
                f"The images as far as {part.label} take {total} tokens, but the maximum context length is "
                f"{max_length} tokens. Send fewer or smaller images."
            )
    return images


def spell_out(text: ChatText, images: list[ReadImage], vision: Vision, tokenizer: Any) -> TextWithImages:
    """The chat with each of the template's placeholders replaced by the tokens of its image."""
    config, markers, text_of = vision.config, text.markers, tokenizer.convert_ids_to_tokens
    placeholder = text_of(getattr(config, vision.family.placeholder_field))
    places = [index for index, piece in enumerate(text.pieces) if index % 2 and piece == placeholder]
    if len(places) != len(images):
        raise InputError(
            f"The chat has {len(images)} images, and the chat template shows {len(places)}. "
            "Put images in a user's message, and use a template that reads parts of type image."
        )
    pieces = list(text.pieces)
    pieces[::2] = map(markers.quote, pieces[::2])
    for index, (image, _) in zip(places, images, strict=True):
        pieces[index] = vision.family.spell(config, text_of, image.rows, image.columns)
    spelled = TextWithImages(markers.read("".join(pieces)).pieces, markers)
    spelled.images = images
    return spelled


def place_images(token_ids: list[int], images: Sequence[ReadImage], vision: Vision) -> TokensWithImages:
    """The tokens of a `TextWithImages`, with each image at its positions."""
    positions = [position for position, token in enumerate(token_ids) if token == vision.config.image_token_id]
    if len(positions) != sum(each.num_tokens for each in images):
        raise InputError("The tokenizer does not keep the model's image token apart from text. Use the model's own.")
    placed = []
    for image, count in images:
        placed.append(dataclasses.replace(image, positions=tuple(positions[:count])))
        del positions[:count]
    tokens = TokensWithImages(token_ids)
    tokens.images = tuple(placed)
    return tokens


def _read(source: Any, vision: Vision, access: ImageAccess) -> ReadImage:
    from PIL import Image

    options = vision.options
    if isinstance(source, str | os.PathLike):
        file = access.read(source, options.max_image_bytes)
    elif isinstance(source, bytes):
        require_few_bytes(len(source), options.max_image_bytes)
        file = source
    elif isinstance(source, Image.Image):
        file = as_file(source, options.max_image_pixels)
    else:
        raise InputError(f"it must be a URL, a path, a file's bytes or a Pillow image; got {source!r:.60}.")
    digest = hashlib.sha256(file).digest()
    grid = vision.grid(file, digest)
    image = PromptImage(
        file=file,
        digest=digest,
        rows=grid.rows,
        columns=grid.columns,
        piece_tokens=grid.piece_tokens,
        encoder_size=vision.encoder_size(grid.piece_tokens),
        is_two_way=vision.family.is_two_way,
    )
    return ReadImage(image, grid.pieces * grid.piece_tokens)
