"""Merged adapters against peft's own `merge_and_unload`. The `case_*` function runs on two ranks."""

import copy
import dataclasses
import json
import os
import tempfile
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from standin.child import WITHOUT_STAND_IN, Launch
from transformers import AutoConfig, AutoModelForCausalLM

from optimum_gen import InputError
from optimum_gen.diagnostics.tiny import DIMENSIONS, tiny_model
from optimum_gen.loading import adapters
from optimum_gen.loading.source import Source
from support.checker import check_generator
from support.checkpoints import byte_tokenizer, save_tiny
from support.plain import Generator

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

CALLS = (((6,), 3),)
TIED = {"variant": "biased"}  # with biases, and a tied head
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
# Model type, the tiny model's keywords, and LoraConfig's.
ADAPTERS = {
    "all linear": ("llama", {}, {"target_modules": "all-linear"}),
    "patterns": (
        "llama",
        {},
        {
            "target_modules": ATTENTION,
            "rank_pattern": {"k_proj": 2},
            "alpha_pattern": {"layers.1.self_attn.q_proj": 3, "^model.*o_proj": 20},
        },
    ),
    "rslora": ("llama", {}, {"target_modules": ATTENTION, "use_rslora": True, "layers_to_transform": 0}),
    "dora": ("llama", {}, {"target_modules": [*ATTENTION, "embed_tokens"], "use_dora": True}),
    "conv1d": ("gpt2", {}, {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
    "conv1d dora": ("gpt2", {}, {"target_modules": ["c_attn", "c_proj"], "use_dora": True}),
    "embedding and head": ("llama", {}, {"target_modules": ["embed_tokens", "lm_head"]}),
    "tied embedding": ("llama", TIED, {"target_modules": ["embed_tokens"]}),
    "tied head": ("llama", TIED, {"target_modules": ["lm_head"]}),
    "tied both": ("llama", TIED, {"target_modules": ["embed_tokens", "lm_head"]}),
    "tied, kept so": ("llama", TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "tied head, dora": ("llama", TIED, {"target_modules": ["lm_head"], "use_dora": True}),
    "tied head, saved embedding": ("llama", TIED, {"target_modules": ["lm_head"], "modules_to_save": ["embed_tokens"]}),
    "saved head": ("llama", TIED, {"modules_to_save": ["lm_head", "input_layernorm"]}),
    "saved embedding": ("gpt2", {}, {"modules_to_save": ["wte"]}),
    "saved both": ("llama", TIED, {"modules_to_save": ["embed_tokens", "lm_head"]}),
    "saved, kept tied": ("llama", TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "all biases": ("starcoder2", {}, {"target_modules": ["o_proj"], "bias": "all", "modules_to_save": ["norm"]}),
    "own biases": ("llama", TIED, {"target_modules": ATTENTION, "bias": "lora_only"}),
    "lora bias": ("llama", TIED, {"target_modules": ATTENTION, "lora_bias": True}),
    "velora": ("llama", {}, {"target_modules": ATTENTION, "velora_config": {"num_groups": 4}}),
    "mica": ("llama", {}, {"target_modules": ATTENTION, "init_lora_weights": "mica"}),
    "nora": ("llama", {}, {"target_modules": ATTENTION, "init_lora_weights": "nora"}),
    "experts' model": ("mixtral", {}, {"target_modules": ATTENTION}),
}


def save_adapter(model, folder, **settings):
    """Writes an adapter whose every weight has moved, and returns what peft makes of the files."""
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, lora_alpha=6, task_type="CAUSAL_LM", **settings)
    adapted = peft.get_peft_model(copy.deepcopy(model), config)
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data.copy_(parameter.data * 0.5 + 0.1 * torch.randn_like(parameter))
    adapted.save_pretrained(folder)
    loaded = peft.PeftModel.from_pretrained(copy.deepcopy(model), folder).eval()
    # peft's merge writes a LoRA into both of two tied modules, so there the reference is the adapter as trained.
    ends = (loaded.get_input_embeddings(), loaded.get_output_embeddings())
    has_tied_lora = model.config.tie_word_embeddings and any(hasattr(module, "lora_A") for module in ends)
    return loaded if has_tied_lora else loaded.merge_and_unload()


def check_adapter(name, folder, **options):
    model_type, keywords, settings = ADAPTERS[name]
    model = tiny_model(model_type, **keywords)
    model.save_pretrained(folder / "base")
    expected = save_adapter(model, folder / "adapter", **settings)
    generator = Generator.from_pretrained(folder / "base", peft_model=str(folder / "adapter"), device="cpu", **options)
    check_generator(generator, expected, CALLS)
    return model, expected


def logits(model):
    with torch.no_grad():
        return model(torch.tensor([[5, 6, 7, 8]])).logits


@pytest.mark.parametrize("name", ADAPTERS)
def test_the_engine_and_the_plain_model_equal_peft(name, tmp_path):
    model, expected = check_adapter(name, tmp_path)
    assert (logits(model) - logits(expected)).abs().max() > 0.01, "the adapter must matter"
    source = Source.from_pretrained(str(tmp_path / "base"))
    source.add_adapter(str(tmp_path / "adapter"))
    torch.testing.assert_close(logits(source.load_plain_model()), logits(expected), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["tied embedding", "tied head", "tied both", "tied, kept so"])
def test_a_tied_weight_is_kept_twice_only_if_the_adapter_tells_the_two_apart(name, tmp_path):
    model_type, keywords, settings = ADAPTERS[name]
    model = tiny_model(model_type, **keywords)
    expected = save_adapter(model, tmp_path, **settings)
    file = tmp_path / adapters.WEIGHT_FILES[0]
    save_file({key: each.clone() for key, each in load_file(file).items() if ".lora_" in key}, file)
    generator = Generator(model, peft_model=str(tmp_path), device="cpu")
    check_generator(generator, expected, CALLS)
    assert generator.model.config.tie_word_embeddings == (name == "tied, kept so")


def test_a_saved_copy_says_that_the_adapter_untied_it(tmp_path):
    save_adapter(save_tiny(tmp_path / "base", **TIED), tmp_path, target_modules=["lm_head"])
    source = Source.from_pretrained(str(tmp_path / "base"), peft_model=str(tmp_path))
    assert source.config_fields()["tie_word_embeddings"] is False


def case_two_ranks():
    rank = int(os.environ["RANK"])
    torch.distributed.init_process_group("gloo", init_method=os.environ["INIT_METHOD"], rank=rank, world_size=2)
    for name in ("all linear", "conv1d dora", "tied both", "saved head", "lora bias"):
        with tempfile.TemporaryDirectory() as own:
            shared = [own]
            torch.distributed.broadcast_object_list(shared)
            folder, (model_type, keywords, settings) = Path(shared[0]), ADAPTERS[name]
            model = tiny_model(model_type, **keywords)
            expected = save_adapter(model, Path(own) / "adapter", **settings)
            torch.distributed.barrier()
            generator = Generator(model, peft_model=str(folder / "adapter"), device="cpu", parallel_strategy="tp")
            assert generator.group.size == 2
            check_generator(generator, expected, CALLS)
            torch.distributed.barrier()


@pytest.mark.parametrize(("launch", "case"), Launch("ranks", __file__, ranks=2, **WITHOUT_STAND_IN).cases())
def test_on_two_ranks(launch, case):
    launch.check(case)


def test_a_checkpoint_without_its_prefix_takes_the_adapter(tmp_path):
    _, expected = check_adapter("saved embedding", tmp_path)
    file = tmp_path / "base/model.safetensors"
    save_file({name.removeprefix("transformer."): each.clone() for name, each in load_file(file).items()}, file)
    generator = Generator.from_pretrained(tmp_path / "base", peft_model=str(tmp_path / "adapter"), device="cpu")
    check_generator(generator, expected, CALLS)


def test_a_loaded_model_stays_as_it_is_and_a_model_without_a_family_takes_the_adapter(tmp_path):
    plain = AutoModelForCausalLM.from_config(
        AutoConfig.for_model("olmo", **DIMENSIONS, tie_word_embeddings=True)
    ).eval()
    for model in (tiny_model("llama", **TIED), plain):
        before = logits(model)
        expected = save_adapter(model, tmp_path, target_modules=ATTENTION, modules_to_save=["lm_head"])
        generator = Generator(model, peft_model=str(tmp_path), device="cpu")
        torch.testing.assert_close(logits(generator.model), logits(expected), atol=1e-4, rtol=0)
        assert torch.equal(logits(model), before) and model.config.tie_word_embeddings


@pytest.fixture(scope="module")
def llama():
    return tiny_model("llama")


def test_each_weight_is_merged_once_and_not_for_its_shape(llama, tmp_path, monkeypatch):
    save_adapter(llama, tmp_path, target_modules=ATTENTION)
    merged, apply = [], adapters.Change.apply
    monkeypatch.setattr(adapters.Change, "apply", lambda self, stored: merged.append(id(self)) or apply(self, stored))
    Generator(llama, peft_model=str(tmp_path), device="cpu")
    assert len(merged) == len(set(merged)) == 2 * len(ATTENTION)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"peft_type": "PREFIX_TUNING"}, "of type PREFIX_TUNING"),
        ({"task_type": "SEQ_CLS"}, "SEQ_CLS"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ({"alora_invocation_tokens": [3]}, "alora_invocation_tokens"),
        ({"target_parameters": "down_proj"}, "target_parameters .* must be a list"),
        ({"use_next_years_lora": True}, "use_next_years_lora, which is unknown"),
        ({"use_dora": True}, "use_dora"),
        ({"alpha_pattern": {"(": 1}}, "alpha_pattern"),
    ],
)
def test_what_cannot_be_merged_is_refused_by_name(llama, tmp_path, settings, expected):
    save_adapter(llama, tmp_path, target_modules=ATTENTION)
    file = tmp_path / adapters.CONFIG_FILE
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))
    with pytest.raises(InputError, match=expected):
        Source.from_model(llama, None).add_adapter(str(tmp_path))


@pytest.mark.parametrize(
    ("model_type", "fields"),
    [
        ("gpt2", {}),
        ("llama", {"hidden_size": 32}),
        ("llama", {"num_hidden_layers": 1}),
        ("llama", {"num_hidden_layers": 3}),
    ],
)
def test_an_adapter_for_another_model_is_refused_without_any_weights(llama, tmp_path, model_type, fields):
    save_adapter(llama, tmp_path / "adapter", target_modules=ATTENTION)
    tiny_model(model_type, **fields).config.save_pretrained(tmp_path / "base")
    with pytest.raises(InputError, match="made for another model"):
        Source.from_pretrained(str(tmp_path / "base")).add_adapter(str(tmp_path / "adapter"))


def test_a_damaged_adapter_is_refused(llama, tmp_path):
    def refused(expected):
        with pytest.raises(InputError, match=expected):
            Source.from_model(llama, None).add_adapter(str(tmp_path))

    refused("is not a PEFT adapter")
    save_adapter(llama, tmp_path, target_modules=ATTENTION)
    file = tmp_path / adapters.WEIGHT_FILES[0]
    (name, first), *others = [(name, tensor.clone()) for name, tensor in load_file(file).items()]
    save_file(dict(others), file)
    refused("needs lora_A and lora_B")
    save_file({**dict(others), name: first * torch.nan}, file)
    refused("holds NaN")
    os.truncate(file, 100)
    refused("cut short")
    file.unlink()
    refused("lacks adapter_model.safetensors")


def test_every_setting_of_peft_is_merged_or_refused():
    classed = {*adapters.MERGED, *adapters.NO_EFFECT, *adapters.NOT_MERGED}
    assert {field.name for field in dataclasses.fields(peft.LoraConfig)} - classed == set()


def rename_tensors(folder, rename):
    file = folder / "adapter_model.safetensors"
    old = load_file(file)
    new = {rename(name): tensor.clone() for name, tensor in old.items()}
    assert new.keys() != old.keys()
    save_file(new, file)


def test_a_head_under_the_name_of_transformers_4(tmp_path):
    model = save_tiny(tmp_path / "base", "gpt_neox")
    expected = save_adapter(model, tmp_path, target_modules=["dense"], modules_to_save=["lm_head"])
    rename_tensors(tmp_path, lambda name: name.replace("lm_head", "embed_out"))
    check_generator(Generator.from_pretrained(tmp_path / "base", peft_model=str(tmp_path)), expected, CALLS)


def test_a_multimodal_model_under_its_older_names(tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model("gemma3", text_config=DIMENSIONS | {"head_dim": 8}, vision_config=vision)
    model = AutoModelForCausalLM.from_config(config).eval()
    expected = save_adapter(model, tmp_path, target_modules=["q_proj"], modules_to_save=["input_layernorm"])
    rename_tensors(
        tmp_path,
        lambda name: name.replace("model.language_model.", "language_model.model.").replace(
            "model.vision_tower.", "vision_tower.vision_model."
        ),
    )
    source = Source.from_model(model, None)
    source.add_adapter(str(tmp_path))
    torch.testing.assert_close(logits(source.load_plain_model()), logits(expected), atol=1e-4, rtol=0)


@pytest.mark.parametrize("target", ["embed_tokens", "lm_head"])
def test_a_stored_head_does_not_share_the_embeddings_update(target, tmp_path):
    model = tiny_model("llama")
    expected = save_adapter(model, tmp_path / "adapter", target_modules=[target])
    model.save_pretrained(tmp_path / "base")
    model.config.tie_word_embeddings = True
    model.config.save_pretrained(tmp_path / "base")
    adapter = str(tmp_path / "adapter")
    check_generator(Generator.from_pretrained(tmp_path / "base", peft_model=adapter), expected, CALLS)
    check_generator(Generator(model, peft_model=adapter), expected, CALLS)
    plain = Source.from_pretrained(str(tmp_path / "base"), peft_model=adapter).load_plain_model()
    torch.testing.assert_close(logits(plain), logits(expected), atol=1e-4, rtol=0)


def test_an_adapter_beside_the_model_is_applied_or_left_out_as_the_user_says(tmp_path):
    model = save_tiny(tmp_path)
    merged = save_adapter(model, tmp_path, target_modules=ATTENTION)
    with pytest.raises(InputError, match=r"holds both weights and an adapter.*--peft_model ''"):
        Generator.from_pretrained(tmp_path)
    for adapter, expected in (("", model), (str(tmp_path), merged)):
        check_generator(Generator.from_pretrained(tmp_path, peft_model=adapter), expected, CALLS)
        plain = Source.from_pretrained(str(tmp_path), peft_model=adapter).load_plain_model()
        torch.testing.assert_close(logits(plain), logits(expected), atol=1e-4, rtol=0)


def test_an_adapters_tokenizer_is_used_unless_another_is_given(tmp_path, caplog):
    base, own = str(tmp_path / "base"), byte_tokenizer(["new"])
    save_adapter(save_tiny(base, vocab_size=len(own)), tmp_path, target_modules=ATTENTION)
    own.save_pretrained(tmp_path)

    def size(**keywords):
        return len(Source.from_pretrained(base, peft_model=str(tmp_path), **keywords).tokenizer)

    assert size() == len(own) and "tokenizer" not in caplog.text
    assert size(tokenizer=base) == len(own) - 1 and "a tokenizer with other tokens" in caplog.text
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(InputError, match="Mend the adapter's tokenizer, or name another"):
        size()
    assert size(tokenizer=base) == len(own) - 1


OWN_TEMPLATE = "{{ messages[0].content }}?"


def save_template(folder, how):
    if how == "tokenizer":
        own = byte_tokenizer()
        own.chat_template = OWN_TEMPLATE
        own.save_pretrained(folder)
    else:
        text = OWN_TEMPLATE if how.endswith(".jinja") else json.dumps({"chat_template": OWN_TEMPLATE})
        (folder / how).write_text(text)


@pytest.mark.parametrize("how", ["tokenizer", "chat_template.jinja", "tokenizer_config.json"])
def test_an_adapters_chat_template_is_used_or_refused(how, tmp_path):
    base, folder, given = tmp_path / "base", str(tmp_path), byte_tokenizer()
    model = save_tiny(base)
    save_adapter(model, tmp_path, target_modules=ATTENTION)
    save_template(tmp_path, how)

    def rendered(generator):
        return generator.tokenizer.decode(generator.processor.encode_chat([{"role": "user", "content": "Hi"}]))

    assert rendered(Generator.from_pretrained(base, peft_model=folder)) == "Hi?"
    assert rendered(Generator(model, given, peft_model=folder)) == "Hi?" and given.chat_template != OWN_TEMPLATE
    with pytest.raises(InputError, match=r"has its own chat template.*--chat_template"):
        Generator.from_pretrained(base, adapters={"own": folder})
    assert rendered(Generator.from_pretrained(base, adapters={"own": folder}, chat_template=OWN_TEMPLATE)) == "Hi?"


def test_an_adapters_tokenizer_without_a_template_keeps_the_models(tmp_path):
    save_adapter(save_tiny(tmp_path / "base"), tmp_path, target_modules=ATTENTION)
    own = byte_tokenizer()
    template, own.chat_template = own.chat_template, None
    own.save_pretrained(tmp_path)
    assert Source.from_pretrained(str(tmp_path / "base"), peft_model=str(tmp_path)).tokenizer.chat_template == template
