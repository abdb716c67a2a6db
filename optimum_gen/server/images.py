"""The images in a request's messages, in the one form that all protocols bring them to."""

import itertools
from typing import Any

from optimum_gen.text.image_parts import is_image

Json = dict[str, Any]

# A client replays a tool's result with every later turn, so to refuse an image in it would end the conversation.
UNREADABLE_RESULT = "[The tool returned an image or a file, which you cannot read.]"
MOVED_RESULT = "[The tool returned an image, which follows.]"


def image_part(url: Any, label: str) -> Json:
    """`label` is the image's place in the client's own body."""
    return {"type": "image_url", "image_url": url, "label": label}


def without_images_in_results(turns: list[Json], reads_images: bool) -> list[Json]:
    """Few templates show an image in a tool's result, so it moves to a user's turn behind the results."""
    arranged: list[Json] = []
    for is_result, run in itertools.groupby(turns, lambda turn: turn["role"] == "tool"):
        moved: list[Json] = []
        for turn in run:
            parts = turn["content"] if is_result and isinstance(turn["content"], list) else []
            if images := list(filter(is_image, parts)):
                note = MOVED_RESULT if reads_images else UNREADABLE_RESULT
                turn = turn | {"content": "\n".join(note if is_image(part) else part["text"] for part in parts)}
                moved += images
            arranged.append(turn)
        if moved and reads_images:
            arranged.append({"role": "user", "content": moved})
    return arranged
