"""Takes a chat's images out of its messages, and shows the template where they were.

In between, an image is a word that no client can guess. So it stays in its place however the turns are rearranged.
"""

import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from optimum_gen.errors import InputError
from optimum_gen.text.chat import Message

IMAGE_WORD = f"image{secrets.token_hex(16)}"
SOURCE_KEYS = ("image_url", "image", "url", "path")  # OpenAI's, and transformers'


class ImagePart(NamedTuple):
    source: Any
    label: str  # for errors. A part may bring its own, if it was translated from another form


def take_images(messages: Any) -> tuple[Any, list[ImagePart]]:
    """The messages with a word for each image, and the images in order. What is malformed is left for later checks."""
    if not isinstance(messages, Sequence) or not any(map(_has_images, messages)):
        return messages, []
    turns, images = list(messages), []
    for number, message in enumerate(messages):
        if not _has_images(message):
            continue
        parts = list(message["content"])
        for index, part in enumerate(parts):
            if not is_image(part):
                continue
            place = str(part.get("label") or f"messages[{number}].content[{index}]")[:100]
            if message.get("role") not in ("user", "tool"):
                raise InputError(f"{place} is an image, which only a user's message or a tool's result may hold.")
            source = next((part[key] for key in SOURCE_KEYS if part.get(key) is not None), None)
            images.append(ImagePart(source.get("url") if isinstance(source, Mapping) else source, place))
            parts[index] = {"type": "text", "text": IMAGE_WORD}
        turns[number] = {**message, "content": parts}
    return turns, images


def is_image(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in ("image_url", "image")


def with_image_parts(message: Message) -> Message:
    """The message as a multimodal template reads it, with a part in the place of each image's word."""
    content = message.get("content") or ""
    texts = [content] if isinstance(content, str) else [part.get("text", "") for part in content]
    if not any(IMAGE_WORD in text for text in texts):
        return message
    pieces = [piece for text in texts for piece in re.split(f"({IMAGE_WORD})", text) if piece]
    parts = [{"type": "image"} if piece == IMAGE_WORD else {"type": "text", "text": piece} for piece in pieces]
    return {**message, "content": parts}


def _has_images(message: Any) -> bool:
    content = message.get("content") if isinstance(message, Mapping) else None
    return isinstance(content, list | tuple) and any(map(is_image, content))
