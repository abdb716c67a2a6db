"""Tiny checkpoints that read images, and transformers' own answers for them."""

import base64
import functools
import io
import random
import tempfile
import types
from unittest import mock

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModelForImageTextToText

from optimum_gen import SamplingParams
from optimum_gen.diagnostics.tiny import DIMENSIONS, ascii_tokenizer, randomized, tiny_config
from optimum_gen.diagnostics.verify import record_logits
from optimum_gen.model.config_fields import IS_TRANSFORMERS_4
from support.checker import TOLERANCE
from support.plain import Generator

VISION_TYPES = ("idefics3", "gemma3", "mistral3", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
needs_transformers_5 = pytest.mark.skipif(IS_TRANSFORMERS_4, reason="transformers 4 is refused images")

IMAGE, START, END = 128, 129, 130
TILES = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
SPECIALS = ["<image>", "<start>", "<end>", "[IMG_BREAK]", "[IMG_END]", "<fake_token_around_image>", "<global-img>"]
TEXT = {"vocab_size": 144, "pad_token_id": 0}
TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}
QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 24, "depth": 3, "num_heads": 2, "out_hidden_size": 64}
TEMPLATE = (
    "{% for each in messages %}{{ each.role[0] }}:{% if each.content is string %}{{ each.content }}{% else %}"
    "{% for part in each.content %}{{ 'PLACEHOLDER' if part.type == 'image' else part.text }}{% endfor %}"
    "{% endif %};{% endfor %}{{ 'a:' if add_generation_prompt }}"
)
_FOLDER = tempfile.TemporaryDirectory()


def _parts(model_type):
    """The config's fields, the image processor, and what the template writes for an image."""
    if model_type == "idefics3":
        fields = {"text_config": tiny_config("llama", **TEXT).to_dict(), "vision_config": TOWER | {"image_size": 16}}
        sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
        return fields | {"pad_token_id": 0}, transformers.Idefics3ImageProcessorPil(**sizes), "<image>"
    if model_type == "gemma3":
        tower = TOWER | {"image_size": 24, "vision_use_head": False}
        fields = {"text_config": tiny_config("gemma3_text", **TEXT).to_dict(), "vision_config": tower}
        fields |= {"mm_tokens_per_image": 9, "boi_token_index": START, "eoi_token_index": END}
        return fields, transformers.Gemma3ImageProcessorPil(size={"height": 24, "width": 24}), "<start>"
    if model_type == "mistral3":
        fields = {
            "text_config": tiny_config("mistral", sliding_window=None, **TEXT).to_dict(),
            "vision_config": TOWER | {"image_size": 48},
        }
        return fields, transformers.PixtralImageProcessorPil(size={"longest_edge": 48}, patch_size=4), "<image>"
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    text, tower = DIMENSIONS | TEXT | {"head_dim": 8, "rope_parameters": rope}, QWEN_TOWER | {"patch_size": 4}
    if model_type == "qwen2_5_vl":
        tower |= {"window_size": 16, "fullatt_block_indexes": [1]}
    else:
        tower |= {"num_position_embeddings": 16}
    if model_type.startswith("qwen3_vl"):
        tower |= {"deepstack_visual_indexes": [0, 1]}
        text |= {"num_hidden_layers": 3}
    if model_type == "qwen3_vl_moe":
        text |= {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
    if model_type.startswith("qwen3_5"):
        text = tiny_config(f"{model_type}_text", **TEXT).to_dict()
        text |= {"head_dim": 16, "partial_rotary_factor": 0.5, "rope_parameters": rope | {"partial_rotary_factor": 0.5}}
    processor = transformers.Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 64, "longest_edge": 2048})
    return {"text_config": text, "vision_config": tower}, processor, "<start><image><end>"


@functools.cache
def checkpoint(model_type):
    """The folder of a tiny model, the model, and its image processor and tokenizer."""
    fields, processor, placeholder = _parts(model_type)
    key = "image_token_index" if model_type in ("gemma3", "mistral3") else "image_token_id"
    config = AutoConfig.for_model(model_type, **fields, **{key: IMAGE})
    torch.manual_seed(0)
    model = randomized(AutoModelForImageTextToText.from_config(config, attn_implementation="eager"))
    tokenizer = ascii_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": SPECIALS + TILES})
    tokenizer.chat_template = TEMPLATE.replace("PLACEHOLDER", placeholder)
    folder = f"{_FOLDER.name}/{model_type}"
    with mock.patch.object(torch.distributed, "is_initialized", return_value=False):  # or only rank 0 would save
        for each in (model, processor, tokenizer):
            each.save_pretrained(folder)
    return types.SimpleNamespace(folder=folder, model=model, processor=processor, tokenizer=tokenizer)


def generator_of(model_type, **options):
    own = checkpoint(model_type)
    return Generator.from_pretrained(own.folder, tokenizer=own.tokenizer, **options)


def picture(seed, width=40, height=24):
    from PIL import Image

    return Image.frombytes("RGB", (width, height), random.Random(seed).randbytes(width * height * 3))


def file_of(image, form="PNG", **keywords):
    file = io.BytesIO()
    image.save(file, form, **keywords)
    return file.getvalue()


def data_url(file):
    return "data:image/png;base64," + base64.b64encode(file).decode()


def chat_of(*pieces):
    """One turn of texts and images."""
    parts = [
        {"type": "text", "text": each} if type(each) is str else {"type": "image", "image": each} for each in pieces
    ]
    return [{"role": "user", "content": parts}]


def reference_inputs(model_type, messages):
    """The prompt and the images as transformers' processor gives them. Two of those classes need torchvision."""
    own = checkpoint(model_type)
    images = [part["image"] for each in messages for part in each["content"] if "image" in part]
    text = own.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    if not images:
        return own.tokenizer.encode(text), {}
    if model_type == "idefics3":
        inputs = own.processor([images], return_row_col_info=True, return_tensors="pt")
        names = {"fake_image_token": SPECIALS[5], "global_image_tag": SPECIALS[6], "image_token": "<image>"}
        holder = types.SimpleNamespace(**names, image_seq_len=4)
        spell = functools.partial(transformers.Idefics3Processor.replace_image_token, holder, inputs)
        spelled = list(map(spell, range(len(images))))
        del inputs["rows"], inputs["cols"]
    elif model_type == "gemma3":
        inputs = {"pixel_values": own.processor(images, return_tensors="pt")["pixel_values"]}
        spelled = [f"\n\n<start>{'<image>' * 9}<end>\n\n"] * len(images)
    elif model_type == "mistral3":
        inputs = own.processor(images, patch_size=8, return_tensors="pt")
        lines = [("<image>" * (width // 8) + "[IMG_BREAK]") * (height // 8) for height, width in inputs["image_sizes"]]
        spelled = [each.removesuffix("[IMG_BREAK]") + "[IMG_END]" for each in lines]
    else:
        inputs = own.processor(images, return_tensors="pt")
        spelled = ["<image>" * (int(grid.prod()) // 4) for grid in inputs["image_grid_thw"]]
    first, *rest = text.split("<start>" if model_type == "gemma3" else "<image>")
    return own.tokenizer.encode(first + "".join(map(str.__add__, spelled, rest))), dict(inputs)


def reference_logits(model_type, prompt, inputs, tokens):
    ids = torch.tensor([prompt + tokens[:-1]])
    is_image = torch.tensor([[int(token == IMAGE) for token in prompt] + [0] * (len(tokens) - 1)])
    if inputs and model_type == "gemma3":
        inputs = inputs | {"token_type_ids": is_image}
    elif inputs and model_type.startswith("qwen"):
        inputs = inputs | {"mm_token_type_ids": is_image}
    model = checkpoint(model_type).model
    model.model.rope_deltas = None  # which Qwen's models keep from the last call
    return model(input_ids=ids, use_cache=False, **inputs).logits[0, len(prompt) - 1 :]


def check_chats(generator, model_type, chats, new_tokens=5):
    """Runs the chats in one batch, and compares each one's prompt and logits with transformers'."""
    # transformers would take a generated image token for one more of the image's.
    params = SamplingParams(max_new_tokens=new_tokens, ignore_eos=True, logit_bias={IMAGE: -100})
    requests = [generator.processor.single_chat(chat, params, False, {})[1] for chat in chats]
    recordings = record_logits(generator, requests)
    for chat, (completion, logits) in zip(chats, recordings, strict=True):
        prompt, inputs = reference_inputs(model_type, chat)
        assert completion.prompt_token_ids == prompt
        expected = reference_logits(model_type, prompt, inputs, completion.token_ids)
        is_text = torch.arange(logits.shape[1]) != IMAGE
        torch.testing.assert_close(logits[:, is_text], expected[:, is_text], atol=TOLERANCE, rtol=0)
    return [completion for completion, _ in recordings]


def mixed_chats():
    """One image, none, two of other sizes, and another image behind the same words as the first."""
    return [
        chat_of("See ", picture(1), "what?"),
        chat_of("No image here."),
        chat_of(picture(2, 17, 45), "and", picture(3, 24, 24), "?"),
        chat_of("See ", picture(4), "what?"),
    ]
