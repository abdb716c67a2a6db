"""SmolVLM's own weights, against transformers' processor and its `generate`."""

import json
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForImageTextToText, AutoProcessor

from optimum_gen import Generator, SamplingParams
from support.images import chat_of, needs_transformers_5

NAME, SETTINGS = "HuggingFaceTB/SmolVLM-256M-Instruct", "preprocessor_config.json"


def disc(color, size):
    from PIL import Image, ImageDraw

    image = Image.new("RGB", size, "white")
    ImageDraw.Draw(image).ellipse((20, 20, 180, 180), fill=color)
    return image


@needs_transformers_5
@pytest.mark.slow
def test_one_image_and_two_get_transformers_tokens(tmp_path):
    for file in Path(snapshot_download(NAME, allow_patterns=["*.json", "*.safetensors", "*.txt"])).iterdir():
        if file.name == SETTINGS:  # three tiles an image, and not up to seventeen
            (tmp_path / SETTINGS).write_text(
                json.dumps(json.loads(file.read_text()) | {"size": {"longest_edge": 1024}})
            )
        else:
            (tmp_path / file.name).symlink_to(file)
    red, blue = disc("red", (420, 200)), disc("blue", (200, 450))
    chats = [chat_of(red, "What is the color of the circle?"), chat_of("Compare ", red, " with ", blue, ". Colors?")]
    generator = Generator.from_pretrained(tmp_path, device="cpu", dtype="float32", page_size=32)
    replies = [generator.chat(chat, SamplingParams(max_new_tokens=12)) for chat in chats]
    assert "red" in replies[0].content.lower()

    processor = AutoProcessor.from_pretrained(tmp_path)
    model = AutoModelForImageTextToText.from_pretrained(tmp_path, dtype=torch.float32)
    for chat, reply in zip(chats, replies, strict=True):
        inputs = processor.apply_chat_template(
            chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
        [expected] = model.generate(**inputs, max_new_tokens=12, do_sample=False).tolist()
        assert reply.completion.prompt_token_ids + reply.completion.token_ids == expected
