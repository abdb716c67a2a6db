"""Configs beyond a family's variants, which need no run in every cache mode."""

import pytest
from transformers.models.stablelm.modeling_stablelm import StableLmPreTrainedModel

from optimum_gen import Generator, SamplingParams
from optimum_gen.diagnostics.tiny import tiny_model
from support.checker import check_generator, check_prompts, random_prompts


@pytest.mark.parametrize("is_tuned", [False, True], ids=["listed", "walked"])
def test_pages_behind_a_chunk_are_given_back(is_tuned):
    model = tiny_model("llama4_text", no_rope_layer_interval=3)  # so both layers have chunks, of 6 tokens
    generator = Generator(model, device="cpu", use_hpu_graphs=is_tuned, page_size=4, prefill_chunk=5)
    check_prompts(generator, model, random_prompts([19]), 14)
    sequences = generator.reader.sequences([[5]], SamplingParams(max_new_tokens=32, ignore_eos=True))
    assert 0 < max(generator.session.stats().pages_held for _ in generator.run(sequences)) <= 3


def test_a_norm_for_each_head_loads_under_either_transformers(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(StableLmPreTrainedModel, "_init_weights", lambda *_: None)  # 4.55's fails on these norms
        model = tiny_model("stablelm", qk_layernorm=True)
    model.save_pretrained(tmp_path)
    check_generator(Generator.from_pretrained(tmp_path, device="cpu"), model, (((9,), 3),))
