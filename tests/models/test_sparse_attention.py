"""The indexer's choice of tokens, on texts many times as long as what it keeps."""

import pytest
import torch

from optimum_gen import InputError, SamplingParams
from optimum_gen.diagnostics.tiny import tiny_config
from optimum_gen.model import registry
from support.checker import TOLERANCE, check_prompts, random_prompts, tiny_model
from support.plain import Generator

SPARSE = [name for name in ("deepseek_v32", "glm_moe_dsa") if name in registry.model_types()]
KEPT = 8


@pytest.mark.parametrize("model_type", SPARSE)
def test_tokens_are_dropped_from_where_the_text_outgrows_index_topk(model_type):
    tokens = torch.tensor(random_prompts([20]))
    logits = Generator(tiny_model(model_type), device="cpu").model(tokens).logits
    gaps = (logits - tiny_model(model_type, index_topk=64)(tokens, use_cache=False).logits)[0].abs().amax(-1)
    assert (gaps > TOLERANCE).tolist() == [position >= KEPT for position in range(20)]


@pytest.mark.parametrize("cache", [{}, {"page_size": 16}], ids=["slots", "pages"])
@pytest.mark.parametrize("is_tuned", [False, True])
@pytest.mark.parametrize("model_type", SPARSE)
def test_long_texts_in_chunks(model_type, is_tuned, cache):
    model = tiny_model(model_type)
    generator = Generator(model, device="cpu", use_hpu_graphs=is_tuned, batch_size=2, prefill_chunk=128, **cache)
    check_prompts(generator, model, random_prompts([150, 37]), 4)


@pytest.mark.parametrize("model_type", SPARSE)
def test_tokens_that_tie_are_chosen_alike_in_slots_and_in_pages(model_type):
    model = tiny_model(model_type, index_n_heads=1)  # whose score is zero for half the tokens
    params = SamplingParams(max_new_tokens=8, ignore_eos=True)
    prompts, answers = random_prompts([30, 11]), []
    for cache in ({}, {"page_size": 4}):
        completions = Generator(model, device="cpu", batch_size=2, **cache).generate(prompts, params)
        answers.append([each.token_ids for each in completions])
    assert answers[0] == answers[1]


REFUSED = [
    ("deepseek_v32", "index_topk", 0),
    ("deepseek_v32", "index_head_dim", 2),
    ("deepseek_v32", "rope_interleave", False),
    ("deepseek_v32", "indexer_rope_interleave", True),
    ("glm_moe_dsa", "indexer_rope_interleave", False),
    ("glm_moe_dsa", "indexer_types", ["full", "shared"]),
]


@pytest.mark.parametrize(("model_type", "name", "value"), [row for row in REFUSED if row[0] in SPARSE])
def test_an_unimplemented_option_is_refused_by_name(model_type, name, value):
    with pytest.raises(InputError, match=name):
        registry.find_family(model_type).architecture(tiny_config(model_type, **{name: value}))
