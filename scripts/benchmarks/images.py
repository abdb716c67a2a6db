"""Image chats of mixed sizes with SmolVLM, beside transformers: one batch in bf16, from image to last token.

An image's longer side is 1,024 pixels for both, and not the checkpoint's 2,048, which would take minutes on two cores.
Each runs once, after a short warm-up, since a second round would find its images in our caches.
"""

import json
import random
import tempfile
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from optimum_gen import Generator, SamplingParams

from ._timing import TUNED, seconds

MODEL, SETTINGS = "HuggingFaceTB/SmolVLM-256M-Instruct", "preprocessor_config.json"
LONGEST_EDGE, NEW_TOKENS = 1024, 64
SIZES = ([(640, 480)], [(900, 300)], [(300, 700), (800, 350)], [(1200, 500)])  # of each chat's images
WARM_UP_SIZES = ([(400, 100)],)

Chat = list[dict[str, Any]]


def chats_of(sizes: tuple[list[tuple[int, int]], ...]) -> list[Chat]:
    rng, chats = random.Random(0), []
    for own in sizes:
        images = [Image.frombytes("RGB", size, rng.randbytes(3 * size[0] * size[1])) for size in own]
        parts: list[dict[str, Any]] = [{"type": "image", "image": image} for image in images]
        chats.append([{"role": "user", "content": [*parts, {"type": "text", "text": "Describe what you see."}]}])
    return chats


def link_with_smaller_images(folder: Path) -> None:
    for file in Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors", "*.txt"])).iterdir():
        if file.name == SETTINGS:
            settings = json.loads(file.read_text()) | {"size": {"longest_edge": LONGEST_EDGE}}
            (folder / SETTINGS).write_text(json.dumps(settings))
        else:
            (folder / file.name).symlink_to(file)


def compare(folder: str) -> dict[str, float]:
    generator = Generator.from_pretrained(folder, batch_size=len(SIZES), page_size=32, **TUNED)
    processor = AutoProcessor.from_pretrained(folder, padding_side="left")
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.bfloat16)

    def ours(chats: list[Chat], count: int) -> None:
        prompts = [generator.processor.encode_chat(chat) for chat in chats]
        generator.generate(prompts, SamplingParams(max_new_tokens=count, ignore_eos=True))

    def theirs(chats: list[Chat], count: int) -> None:
        texts = processor.apply_chat_template(chats, add_generation_prompt=True)
        images = [[part["image"] for part in chat[0]["content"][:-1]] for chat in chats]
        inputs = processor(images=images, text=texts, padding=True, return_tensors="pt")
        model.generate(**inputs, min_new_tokens=count, max_new_tokens=count, do_sample=False)

    chats = chats_of(SIZES)
    for run in (ours, theirs):
        run(chats_of(WARM_UP_SIZES), 2)
    our_seconds, their_seconds = seconds(lambda: ours(chats, NEW_TOKENS)), seconds(lambda: theirs(chats, NEW_TOKENS))

    # With other words before them, the images are prefilled again from their kept features.
    reworded = [[{"role": "system", "content": "Be brief."}, *chat] for chat in chats]
    without_encoder = seconds(lambda: ours(reworded, NEW_TOKENS))
    return {
        "ours, seconds": our_seconds,
        "ours, seconds in the language model": without_encoder,
        "transformers, seconds": their_seconds,
        "speed over transformers": their_seconds / our_seconds,
    }


def measure(model: str) -> dict[str, float]:
    """`model` is ignored, since it reads only text."""
    with tempfile.TemporaryDirectory() as folder:
        link_with_smaller_images(Path(folder))
        return compare(folder)
