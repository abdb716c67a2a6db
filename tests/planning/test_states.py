"""What the plan says of each kind of state, on the real models' configs."""

import pytest
from transformers import AutoConfig

from optimum_gen import SamplingParams
from optimum_gen.loading.files import find_architecture
from optimum_gen.options import Options
from optimum_gen.planning.cards import CARDS
from optimum_gen.planning.report import describe
from optimum_gen.startup.plan import plan_run
from support.plain import PLAIN


def plan_for(config, ranks=1, prompt=1000, **options):
    options, params = Options(dtype="bfloat16", batch_size=4, **PLAIN | options), SamplingParams(max_new_tokens=24)
    parts = (config, *find_architecture(config), options, params)
    return plan_run(*parts, card=CARDS["gaudi3"], ranks=ranks, prompt_tokens=prompt)


def cache_bytes(plan):
    return [own.cache(plan.shapes, plan.capacity) for own in plan.footprints]


@pytest.mark.parametrize("ranks", [1, 8])
def test_deepseek_v3_keeps_576_values_a_token_and_layer_on_every_rank(ranks):
    plan = plan_for(AutoConfig.for_model("deepseek_v3", n_routed_experts=16), ranks)  # fewer experts list faster
    assert "On each card, one token's KV cache is 61 x 576 values (layers x width)." in describe(plan)
    assert cache_bytes(plan) == [4 * 1024 * 61 * 576 * 2] * ranks


def test_a_hybrids_cache_grows_only_in_its_attention_layers():
    config = AutoConfig.for_model("qwen3_next", num_experts=10)
    token, state = 12 * 2 * 2 * 256 * 2, 36 * (32 * 128 * 128 + 3 * 8192) * 4
    for prompt in (1000, 9192):
        assert cache_bytes(plan_for(config, prompt=prompt)) == [4 * (prompt + 24) * token + (4 + 2) * state]
    paged = plan_for(config, ranks=2, cache_tokens=4096)
    assert cache_bytes(paged) == [((4096 + 128) * token + (4 + 8 + 2) * state) // 2] * 2
    assert "Recurrent layers keep a state of 37.69 MiB for each sequence, and the cache holds 14 of them." in describe(
        paged
    )


@pytest.mark.parametrize(
    ("model_type", "fields", "is_fused"),
    [("llama", {}, True), ("gpt_oss", {"num_local_experts": 4}, False), ("deepseek_v3", {}, False)],
)
def test_under_fp8_a_pool_leaves_room_for_the_scores_of_sinks_and_latents(model_type, fields, is_fused):
    config = AutoConfig.for_model(model_type, num_hidden_layers=2, max_position_embeddings=131072, **fields)
    options = {"page_size": 128, "max_length": 65536, "use_flash_attention": True}
    plain, fp8 = plan_for(config, **options), plan_for(config, quant_config="unit_scale_quant", **options)
    assert plain.pool.activations == plain.card.memory // 10
    assert fp8.pool.activations == fp8.card.memory // (10 if is_fused else 4)
