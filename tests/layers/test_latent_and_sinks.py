"""What the tests of every family do not reach: the choice between the latent's two forms, and extreme sinks."""

import copy

import pytest
import torch

from optimum_gen import SamplingParams
from optimum_gen.diagnostics import tiny
from optimum_gen.diagnostics.verify import record_logits
from optimum_gen.layers import latent
from support.checker import check_generator, plain_logits, random_prompts, tiny_model
from support.plain import Generator

CALLS = (((21, 3), 3),)
PATHS = {
    "products": {},
    "fused": {"use_flash_attention": True, "flash_attention_causal_mask": True},
    "listed_pages": {"page_size": 4},
    "tuned": {"use_hpu_graphs": True},
    "walked_pages": {"use_hpu_graphs": True, "page_size": 4},
}


@pytest.mark.parametrize("path", PATHS)
def test_sinks_may_take_all_of_the_attention_or_none(path):
    model = tiny.tiny_model("gpt_oss")
    for layer in model.model.layers:
        layer.self_attn.sinks.copy_(torch.tensor([200, -200, 4, -4, 2, 1, 0, 3]))
    check_generator(Generator(model, device="cpu", batch_size=3, **PATHS[path]), model, CALLS)


@pytest.mark.parametrize("value_size", [6, 14, 18])
def test_long_chunks_expand_the_latent_and_thin_steps_absorb_it(value_size, monkeypatch):
    model, widths = tiny_model("deepseek_v3", kv_lora_rank=40, v_head_dim=value_size), {}
    for name in ("_expanded", "_absorbed"):

        def spy(attention, plain, *rest, name=name, form=getattr(latent, name)):  # noqa: B008
            widths[plain.shape[1]] = name
            return form(attention, plain, *rest)

        monkeypatch.setattr(latent, name, spy)
    generator = Generator(model, device="cpu", use_flash_attention=True, bucket_size=8, prefill_chunk=32)
    check_generator(generator, model, (((64,), 2), ((5,), 2)))
    assert widths == {32: "_expanded", 8: "_absorbed", 1: "_absorbed"}


def test_only_the_latent_is_cached():
    model = tiny_model("deepseek_v3")
    pairs = Generator(model, device="cpu").model(random_prompts([5])).past_key_values
    width = model.config.kv_lora_rank + model.config.qk_rope_head_dim
    assert [[(each.shape[1], each.shape[3]) for each in pair] for pair in pairs] == [[(1, width)]] * 2


@pytest.mark.parametrize("pages", [{}, {"page_size": 4}], ids=["slots", "pages"])
def test_both_forms_read_the_bfloat16_cache_of_the_tuned_path(pages):
    model, [prompt] = tiny_model("deepseek_v3"), random_prompts([70])
    generator = Generator(model, device="cpu", dtype="bfloat16", use_hpu_graphs=True, **pages)
    requests = generator.processor.requests([prompt], SamplingParams(max_new_tokens=6, ignore_eos=True))
    [(completion, logits)] = record_logits(generator, requests)
    exact, rounded = (
        plain_logits(each, prompt, completion.token_ids) for each in (model, copy.deepcopy(model).bfloat16())
    )
    assert (logits - exact).abs().median() < 2 * (rounded - exact).abs().median()
