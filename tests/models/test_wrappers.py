"""The text model of a multimodal checkpoint, against transformers' own wrapper class."""

import functools
import json
import logging
import re

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForImageTextToText

from optimum_gen import InputError
from optimum_gen.cli.main import main
from optimum_gen.diagnostics.few_layers import few_layer_model
from optimum_gen.diagnostics.tiny import randomized, tiny_config
from optimum_gen.loading.files import ModelFiles
from optimum_gen.loading.source import Source
from optimum_gen.loading.wrappers import KNOWN
from optimum_gen.model import registry
from support.adapters import check_mixed, write_adapter
from support.checker import check_generator
from support.images import VISION_TYPES
from support.plain import Generator

CALLS = (((9,), 3),)
TOKENS = torch.arange(3, 20)[None]
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
IMAGES = {"image_size": 28, "patch_size": 14}
QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 64}
PROJECTOR = {"projector_input_dim": 16, "projector_output_dim": 16, "vision_output_dim": 16}
# By text model: its wrapper, whether the head is tied, and the wrapper's other parts.
WRAPPERS = {
    "gemma3_text": ("gemma3", True, {"vision_config": TOWER | IMAGES, "mm_tokens_per_image": 4}),
    "mistral": ("mistral3", False, {"vision_config": TOWER | IMAGES, "image_token_index": 500}),
    "ministral3": ("mistral3", True, {"vision_config": TOWER | IMAGES, "image_token_index": 500}),
    "llama4_text": ("llama4", False, {"vision_config": TOWER | IMAGES | PROJECTOR}),
    "gemma4_text": (
        "gemma4",
        True,
        {
            "vision_config": TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 8},
            "audio_config": {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2},
        },
    ),
    "qwen3_5_text": ("qwen3_5", True, {"vision_config": QWEN_TOWER}),
    "qwen3_5_moe_text": ("qwen3_5_moe", False, {"vision_config": QWEN_TOWER}),
    "deepseek_v3": ("kimi_k25", False, {"vision_config": TOWER, "projection_hidden_size": 16}),
}
INSTALLED = [name for name in WRAPPERS if name in registry.model_types() and WRAPPERS[name][0] in CONFIG_MAPPING]
each_wrapper = pytest.mark.parametrize("text_type", INSTALLED)


@functools.cache
def wrapper_of(text_type):
    model_type, is_tied, parts = WRAPPERS[text_type]
    text = tiny_config(text_type, tie_word_embeddings=is_tied, pad_token_id=0)
    fields = json.loads(json.dumps(parts))
    config = AutoConfig.for_model(model_type, text_config=text.to_dict(), tie_word_embeddings=is_tied, **fields)
    return randomized(AutoModelForImageTextToText.from_config(config, attn_implementation="eager"))


def configure(folder, change):
    fields = json.loads((folder / "config.json").read_text())
    change(fields)
    (folder / "config.json").write_text(json.dumps(fields))


def respell(folder, layers, head):
    def name(old):
        return re.sub(
            r"^(language_model\.)?lm_head", head, re.sub(r"^(model\.language_model|language_model\.model)", layers, old)
        )

    tensors = load_file(folder / "model.safetensors")
    save_file({name(old): each.clone() for old, each in tensors.items()}, folder / "model.safetensors")


def test_every_wrapper_is_tested():
    assert {model_type for model_type, *_ in WRAPPERS.values()} | set(VISION_TYPES) == set(KNOWN.MODEL_TYPES)


@each_wrapper
def test_the_text_model_loads_under_either_prefix_without_a_warning(text_type, tmp_path, caplog):
    model = wrapper_of(text_type)
    model.save_pretrained(tmp_path)
    for spelling in (("language_model.model", "language_model.lm_head"), ("model.language_model", "lm_head")):
        respell(tmp_path, *spelling)
        with caplog.at_level(logging.WARNING):
            caplog.clear()
            generator = Generator.from_pretrained(tmp_path, device="cpu")
        assert not [record.message for record in caplog.records if record.name.startswith("optimum_gen")]
        assert generator.engine.decoder.family is registry.find_family(text_type)
        assert generator.model.config.tie_word_embeddings == WRAPPERS[text_type][1]
        check_generator(generator, model, CALLS)
    reference = registry.mend_reference(Source.from_pretrained(str(tmp_path)).load_plain_model())
    torch.testing.assert_close(reference(TOKENS, use_cache=False).logits, model(TOKENS, use_cache=False).logits)


@each_wrapper
def test_a_loaded_wrapper_takes_adapters_that_also_adapt_its_vision(text_type, tmp_path):
    model = wrapper_of(text_type)
    adapted = write_adapter(
        model, tmp_path / "lora", 2, lambda path: re.search(r"\.(o_proj|out_proj|qkv|attn\.proj)\b", path)
    )
    assert any("vis" in name for name in load_file(tmp_path / "lora/adapter_model.safetensors"))
    check_generator(Generator(model, device="cpu", peft_model=str(tmp_path / "lora")), adapted, CALLS)
    generator = Generator(model, device="cpu", adapters={"lora": tmp_path / "lora"}, batch_size=2)
    check_mixed(generator, {None: model, "lora": adapted})


@each_wrapper
def test_plan_and_check_see_the_text_model(text_type, tmp_path, capsys):
    config = wrapper_of(text_type).config
    plans = []
    for saved in (config.text_config, config):
        saved.save_pretrained(tmp_path)
        assert main(["plan", str(tmp_path), "--card", "gaudi2", "--max_input_tokens", "16"]) == 0
        plans.append(capsys.readouterr().out)
    assert plans[0] == plans[1]
    assert few_layer_model(ModelFiles(str(tmp_path))).config.model_type == text_type


def test_the_outer_config_gives_the_dtype_the_end_tokens_and_the_quantization(tmp_path):
    wrapper_of("gemma3_text").config.save_pretrained(tmp_path)

    def as_released(fields):
        fields.pop("dtype", None)
        fields.update(torch_dtype="bfloat16", eos_token_id=[1, 106], repetition_penalty=1.5)

    configure(tmp_path, as_released)
    source = Source.from_pretrained(str(tmp_path))
    settings = source.generation_config
    assert (source.stored_dtype(), settings.eos_token_id, settings.repetition_penalty) == ("bfloat16", [1, 106], 1.5)
    configure(tmp_path, lambda fields: fields.update(quantization_config={"quant_method": "eetq"}))
    with pytest.raises(InputError, match="quant_method='eetq'"):
        Source.from_pretrained(str(tmp_path))


def test_a_stray_text_tensor_is_still_refused(tmp_path):
    wrapper_of("mistral").save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors") | {"language_model.model.layers.0.stray": torch.ones(2)}
    save_file({name: each.clone() for name, each in tensors.items()}, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match=r"holds model\.layers\.0\.stray, for which"):
        Generator.from_pretrained(tmp_path, device="cpu")


@pytest.mark.parametrize(("name", "value"), [("num_hidden_layers", 0), ("final_logit_softcapping", 30.0)])
def test_the_text_config_is_checked(name, value, tmp_path):
    wrapper_of("gemma3_text").config.save_pretrained(tmp_path)
    configure(tmp_path, lambda fields: fields["text_config"].update({name: value}))
    with pytest.raises(InputError, match=name):
        Source.from_pretrained(str(tmp_path))


def test_a_wrapper_names_the_transformers_that_its_text_model_needs(tmp_path, monkeypatch):
    monkeypatch.delitem(CONFIG_MAPPING._mapping, "ministral3", raising=False)
    fields = {"model_type": "mistral3", "text_config": {"model_type": "ministral3"}}
    (tmp_path / "config.json").write_text(json.dumps(fields))
    with pytest.raises(InputError, match=r"needs transformers 5\.0"):
        Source.from_pretrained(str(tmp_path))
