"""What the images in a prompt mean for its chunks and its rotary positions. Plain host code."""

import bisect
from collections.abc import Sequence

from optimum_gen.engine.shapes import Span
from optimum_gen.errors import InputError
from optimum_gen.request import PromptImage

Images = Sequence[PromptImage]


def tokens_within(image: PromptImage, start: int, stop: int) -> range:
    """Which of an image's tokens lie at these positions."""
    return range(bisect.bisect_left(image.positions, start), bisect.bisect_left(image.positions, stop))


def overlaps(images: Images, start: int, stop: int) -> bool:
    return any(tokens_within(image, start, stop) for image in images)


def require_whole_chunk(image: PromptImage, prefill_chunk: int) -> None:
    if image.is_two_way and len(image.positions) > prefill_chunk:
        raise InputError(
            f"This model reads an image's {len(image.positions)} tokens in one step, and prefill_chunk is "
            f"{prefill_chunk}. Raise it."
        )


def with_whole_images(chunk: Span, images: Images) -> Span:
    """The chunk, ended before or behind an image whose tokens attend to later ones.

    It may begin inside one, behind a cached prefix: those keys were computed with all of the image.
    """
    for image in images:
        first, last = image.positions[0], image.positions[-1]
        if image.is_two_way and first < chunk.stop <= last:
            return chunk._replace(stop=first if first > chunk.start else last + 1)
    return chunk


def last_keys(images: Images, start: int, stop: int) -> list[int]:
    """The last position that each of these attends to, where attention inside an image is two-way."""
    keys = list(range(start, stop))
    for image in images:
        for index in tokens_within(image, start, stop):
            keys[image.positions[index] - start] = image.positions[-1]
    return keys


def rotary_position(images: Images, position: int) -> tuple[int, int, int]:
    """M-RoPE's time, row and column. Text has one number for all three, and an image takes up its longer side."""
    saved = 0
    for image in images:
        index = position - image.positions[0]
        if index < 0:
            break
        if index < len(image.positions):
            corner = image.positions[0] - saved
            return corner, corner + index // image.columns, corner + index % image.columns
        saved += len(image.positions) - max(image.rows, image.columns)
    return position - saved, position - saved, position - saved
