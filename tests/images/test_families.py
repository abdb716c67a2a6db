"""Each family that reads images, against transformers' own model."""

import json
import re
import sys
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from optimum_gen import InputError, SamplingParams
from optimum_gen.cli.main import main
from optimum_gen.diagnostics.verify import record_logits
from optimum_gen.engine.image_runner import ImageRunner
from optimum_gen.layers import vision as vision_layers
from optimum_gen.loading import vision
from support.checker import check_generator
from support.images import (
    IMAGE,
    VISION_TYPES,
    chat_of,
    check_chats,
    checkpoint,
    generator_of,
    mixed_chats,
    needs_transformers_5,
    picture,
    reference_inputs,
)
from support.plain import Generator

pytestmark = needs_transformers_5
each_family = pytest.mark.parametrize("family", VISION_TYPES)
PAGES = {"device": "cpu", "batch_size": 4, "page_size": 4, "prefill_chunk": 10}
FEW = SamplingParams(max_new_tokens=4, ignore_eos=True)


def copied(family, folder, change):
    """The family's checkpoint in another folder, with `change` applied to its tensors by name."""
    own = checkpoint(family)
    for each in (own.model, own.processor):
        each.save_pretrained(folder)
    tensors = change(load_file(folder / "model.safetensors"))
    save_file({name: each.contiguous().clone() for name, each in tensors.items()}, folder / "model.safetensors")
    return Generator.from_pretrained(folder, tokenizer=own.tokenizer, device="cpu")


@each_family
def test_a_mixed_batch_in_slots(family, monkeypatch):
    monkeypatch.setattr(vision_layers, "QUERY_BLOCK", 20)  # so that blocks cut images and their windows
    check_chats(generator_of(family, device="cpu", batch_size=3), family, mixed_chats())


@each_family
def test_images_cut_by_chunks_and_pages_and_preempted_on_the_tuned_path(family):
    chats = mixed_chats()
    check_chats(generator_of(family, use_hpu_graphs=True, **PAGES), family, chats)
    both_prompts = 2 * len(reference_inputs(family, chats[0])[0])
    generator = generator_of(family, use_hpu_graphs=True, cache_tokens=both_prompts + 12, **PAGES)
    check_chats(generator, family, chats[::3], new_tokens=20)
    assert generator.session.stats().preempted


@each_family
def test_text_alone_is_as_without_the_encoder(family):
    model = checkpoint(family).model
    for generator in (generator_of(family, device="cpu"), Generator(model, device="cpu")):
        check_generator(generator, model, (((9,), 3),))


@pytest.mark.parametrize("family", ["idefics3", "gemma3", "qwen3_vl"])
def test_a_later_turn_neither_decodes_nor_encodes_and_another_image_shares_no_page(family):
    generator, first = generator_of(family, **PAGES), chat_of("See ", picture(1), "what?")
    [before] = check_chats(generator, family, [first])
    later = [*first, {"role": "assistant", "content": [{"type": "text", "text": "Noise."}]}, *chat_of("Sure?")]
    with mock.patch.object(vision, "decode") as decode, mock.patch.object(ImageRunner, "_features_of") as encode:
        [after] = check_chats(generator, family, [later])
    assert (decode.called, encode.called) == (False, False)
    assert after.cached_tokens >= len(before.prompt_token_ids) - 1
    [other] = check_chats(generator, family, [chat_of("See ", picture(2), "what?")])
    assert other.prompt_token_ids == before.prompt_token_ids
    assert other.cached_tokens == other.prompt_token_ids.index(IMAGE)


@pytest.mark.parametrize("drafts", ["prompt_lookup_num_tokens", "assistant_model"])
def test_drafts_change_no_answer(drafts):
    chats = mixed_chats()[:3]
    value = 3 if drafts == "prompt_lookup_num_tokens" else checkpoint("qwen2_5_vl").folder
    generator = generator_of("qwen2_5_vl", **PAGES, **{drafts: value})
    check_chats(generator, "qwen2_5_vl", chats, new_tokens=12)


def test_a_cpu_warms_up_no_encoder():
    generator = generator_of("qwen3_vl", device="cpu", max_length=16)
    with mock.patch.object(ImageRunner, "_run_encoder") as encode:
        generator.warm_up()
    assert not encode.called


def test_beams_read_the_image():
    generator, own = generator_of("qwen2_5_vl", **PAGES), checkpoint("qwen2_5_vl")

    from support.images import IMAGE

    chat = mixed_chats()[0]
    prompt, inputs = reference_inputs("qwen2_5_vl", chat)
    ids = torch.tensor([prompt])
    expected = own.model.generate(ids, mm_token_type_ids=(ids == IMAGE).int(), num_beams=3, max_new_tokens=4, **inputs)
    reply = generator.chat(chat, SamplingParams(max_new_tokens=4, num_beams=3))
    assert reply.completion.token_ids == expected[0, len(prompt) :].tolist()


def test_the_released_layouts_load(tmp_path):
    def nested(tensors):
        level = re.compile(r"vision_tower\.(?!vision_model)")
        return {level.sub("vision_tower.vision_model.", name): each for name, each in tensors.items()}

    def transposed(tensors):
        own = checkpoint("qwen3_vl_moe").model.state_dict()
        return {name: each.transpose(1, 2) if ".experts." in name else each for name, each in own.items()}

    for family, change in (("gemma3", nested), ("qwen3_vl_moe", transposed)):
        check_chats(copied(family, tmp_path / family, change), family, mixed_chats()[:1])


def test_the_released_settings_of_qwen2_5_vl_load(tmp_path):
    copied("qwen2_5_vl", tmp_path, dict)
    fields = json.loads((tmp_path / "config.json").read_text())
    text = fields.pop("text_config")
    rope = text.pop("rope_parameters")
    older = {
        "rope_theta": rope["rope_theta"],
        "rope_scaling": {"type": "mrope", "mrope_section": rope["mrope_section"]},
    }
    (tmp_path / "config.json").write_text(json.dumps(text | fields | older))
    (tmp_path / "preprocessor_config.json").write_text('{"min_pixels": 64, "max_pixels": 2048, "patch_size": 4}')
    generator = Generator.from_pretrained(tmp_path, tokenizer=checkpoint("qwen2_5_vl").tokenizer, device="cpu")
    assert generator.processor.vision.most_tokens == 32
    check_chats(generator, "qwen2_5_vl", [chat_of(picture(1, 90, 70))])


def test_text_needs_neither_pillow_nor_a_recent_transformers():
    checkpoint("gemma3")
    for lack, reason in (
        (mock.patch.dict(sys.modules, PIL=None), "Pillow is missing. Run `pip install"),
        (mock.patch.object(vision, "NEEDS_TRANSFORMERS", (99, 0)), "needs transformers 99.0"),
    ):
        with lack:
            generator = generator_of("gemma3", device="cpu")
            check_chats(generator, "gemma3", [chat_of("Words.")])
            with pytest.raises(InputError, match=reason):
                generator.chat(chat_of(b"never read"), FEW)


def test_what_cannot_read_images_says_why_and_still_reads_text(tmp_path):
    def without_tower(tensors):
        return {name: each for name, each in tensors.items() if "post_layernorm" not in name}

    own = checkpoint("gemma3")
    for generator, reason in (
        (generator_of("gemma3", device="cpu", skip_vision=True), "skip_vision"),
        (generator_of("gemma3", device="cpu", prefill_chunk=8), "prefill_chunk is 8"),
        (copied("gemma3", tmp_path, without_tower), "lacks vision_tower.post_layernorm"),
        (Generator(own.model, own.tokenizer, device="cpu"), "from_pretrained"),
    ):
        with pytest.raises(InputError, match=reason):
            generator.chat(chat_of(picture(1)), FEW)
        check_chats(generator, "gemma3", [chat_of("Words.")])


@each_family
def test_bfloat16_and_quantized_weights_stay_near_float32(family):
    def logits(**options):
        generator = generator_of(family, **PAGES, **options)
        _, request = generator.processor.single_chat(chat_of(picture(1)), SamplingParams(max_new_tokens=1), False, {})
        return record_logits(generator, [request])[0][1]

    exact = logits()
    for options in ({}, {"use_hpu_graphs": True, "quantize": "int8"}):
        assert torch.cosine_similarity(logits(dtype="bfloat16", **options), exact).item() > 0.98


def test_a_servers_plan_counts_the_encoder(capsys):
    plans = []
    for flags in ([], ["--skip_vision"]):
        line = ["plan", checkpoint("qwen3_vl").folder, "--card", "gaudi2", "--server", "--max_input_tokens", "16"]
        assert main([*line, "--verbose", *flags]) == 0
        plans.append(capsys.readouterr().out)
    assert ["vision encoder" in plan for plan in plans] == [True, False]
