"""Configs beyond a family's variants, which need no run in every cache mode."""

import pytest
import transformers
from transformers.models.stablelm.modeling_stablelm import StableLmPreTrainedModel

from optimum_gen import InputError, SamplingParams
from optimum_gen.diagnostics.tiny import tiny_config, tiny_model
from optimum_gen.loading.files import find_architecture
from optimum_gen.model import registry
from support.checker import check_generator, check_prompts, random_prompts
from support.plain import Generator


@pytest.mark.parametrize("is_tuned", [False, True], ids=["listed", "walked"])
def test_pages_behind_a_chunk_are_given_back(is_tuned):
    model = tiny_model("llama4_text", no_rope_layer_interval=3)  # so both layers have chunks, of 6 tokens
    generator = Generator(model, device="cpu", use_hpu_graphs=is_tuned, page_size=4, prefill_chunk=5)
    check_prompts(generator, model, random_prompts([19]), 14)
    sequences = generator.processor.requests([[5]], SamplingParams(max_new_tokens=32, ignore_eos=True))
    assert 0 < max(generator.session.stats().pages_held for _ in generator.steps(sequences)) <= 3


def test_a_norm_for_each_head_loads_under_either_transformers(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(StableLmPreTrainedModel, "_init_weights", lambda *_: None)  # 4.55's fails on these norms
        model = tiny_model("stablelm", qk_layernorm=True)
    model.save_pretrained(tmp_path)
    check_generator(Generator.from_pretrained(tmp_path, device="cpu"), model, (((9,), 3),))


@pytest.mark.parametrize(
    ("model_type", "fields", "named"),
    [
        ("gpt_oss", {"sliding_window": 0}, "window"),
        ("gpt_neo", {"window_size": -1}, "window"),
        ("llama4_text", {"attention_chunk_size": 0}, "chunk size"),
        ("llama4_text", {"floor_scale": 0}, "floor_scale"),
        ("mixtral", {"num_experts_per_tok": 0}, "0 experts"),
    ],
)
def test_a_size_that_is_in_use_cannot_be_empty(model_type, fields, named):
    with pytest.raises(InputError, match=named):
        find_architecture(tiny_config(model_type, **fields))


@pytest.mark.parametrize(("release", "is_family"), [("5.9.0", False), ("5.14.1", False), ("5.15.0.dev0", True)])
def test_a_model_that_transformers_has_in_an_older_form_is_no_family(release, is_family, monkeypatch):
    monkeypatch.setitem(transformers.CONFIG_MAPPING._mapping, "gemma4_text", "Gemma4TextConfig")
    monkeypatch.setattr(registry.transformers, "__version__", release)
    assert ("gemma4_text" in registry.model_types()) == is_family
