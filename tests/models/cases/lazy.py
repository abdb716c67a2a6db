"""Every family on the stand-in, in lazy mode under HPU graphs."""

from functools import partial
from unittest import mock

import torch
from gaudi_standin import stats

from optimum_gen import SamplingParams
from optimum_gen.devices.hpu import clearances
from optimum_gen.diagnostics.tiny import tiny_variants
from optimum_gen.model import registry
from support.assignments import CACHE_MODES, check_assignments, direct_logits, engine_logits
from support.checker import (
    check_drafts_and_beams,
    check_family,
    check_generator,
    check_pages,
    check_prompts,
    random_prompts,
    tiny_model,
)
from support.plain import Generator

GRAPHS = {"device": "hpu", "use_hpu_graphs": True}
FLASH = {"use_flash_attention": True, "flash_attention_recompute": True, "flash_attention_causal_mask": True}
CALLS = (((7, 9, 1), 4), ((21, 3), 3), ((11,), 2))


def matches_transformers(model_type, variant):
    with stats.counting() as added:
        check_family(model_type, variant, CALLS, batch_size=2, max_length=32, **GRAPHS, **FLASH)
    assert added["replays"] > 0 == added["cpu_fallbacks"] == added["graph_view_writes"], added

    model, prompts = tiny_model(model_type, variant), random_prompts((7, 21, 1))
    generator = Generator(model, batch_size=2, max_length=32, **GRAPHS)
    with stats.counting() as warming:
        generator.warm_up(prompts, SamplingParams(max_new_tokens=4, ignore_eos=True))
    with stats.counting() as added:
        check_prompts(generator, model, prompts, 4)
    assert added["replays"] > 0 == added["graphs"] == added["compilations"], added
    assert not any(each[name] for each in (warming, added) for name in ("cpu_fallbacks", "graph_view_writes"))


def pages_match_transformers(model_type):
    with stats.counting() as added:
        check_pages(model_type, **GRAPHS)
        check_drafts_and_beams(model_type, **GRAPHS)
    assert added["replays"] > 0 == added["cpu_fallbacks"] == added["graph_view_writes"], added


def honours_assignments(model_type):
    model = tiny_model(model_type)
    for mode in CACHE_MODES.values():
        check_assignments(Generator(model, **GRAPHS, **mode), model, engine_logits)
    check_assignments(Generator(model, **GRAPHS, **CACHE_MODES["bucket_internal"]), model, direct_logits)


for name, variant in tiny_variants():
    globals()[f"case_{name}-{variant}"] = partial(matches_transformers, name, variant)
for name in registry.model_types():
    globals()[f"case_assignments-{name}"] = partial(honours_assignments, name)
    globals()[f"case_pages-{name}"] = partial(pages_match_transformers, name)


def ops_per_call(model):
    generator = Generator(model, device="hpu")
    with stats.counting() as added:
        generator.model([[1, 2, 3]])
    return added["ops"]


@clearances.on_trial(clearances.CLAMPED_EXPERTS)
def case_experts_take_one_fused_op():
    for model_type, fields in (("mixtral", {}), ("mixtral", {"hidden_act": "gelu_pytorch_tanh"}), ("gpt_oss", {})):
        few, many = (tiny_model(model_type, num_local_experts=count, **fields) for count in (4, 16))
        assert ops_per_call(few) == ops_per_call(many), model_type
        check_generator(Generator(many, **GRAPHS), many, CALLS[2:])
    few, many = (tiny_model("deepseek_v3", n_routed_experts=count) for count in (8, 32))
    assert ops_per_call(few) == ops_per_call(many)


@clearances.on_trial(clearances.CLAMPED_EXPERTS)
def case_no_fused_op_takes_experts_without_a_gate():
    if "nemotron_h" in registry.model_types():
        check_family("nemotron_h", "latent_experts", CALLS[2:], **GRAPHS)


def case_gpt_oss_keeps_off_the_op_that_is_reported_broken():
    model = tiny_model("gpt_oss")
    with mock.patch.object(torch.ops.hpu.mixture_of_experts, "bias_fused_weights", side_effect=AssertionError):
        check_generator(Generator(model, **GRAPHS), model, CALLS[2:])


def case_experts_with_an_activation_that_the_fused_op_lacks():
    model = tiny_model("mixtral", hidden_act="gelu_new")
    check_generator(Generator(model, **GRAPHS), model, CALLS)


def case_load_and_losses_equal_those_on_the_cpu():
    results = []
    for options in (GRAPHS, {"device": "cpu"}):
        generator = Generator(tiny_model("mixtral"), batch_size=3, count_expert_load=True, **options)
        generator.generate([[5, 6, 7], [8]], SamplingParams(max_new_tokens=5, ignore_eos=True))
        losses = generator.model([[5, 6, 7]], attention_mask=[[1, 1, 0]], output_moe_losses=True).moe_losses
        results.append((generator.engine.decoder.expert_load(), [loss.cpu() for loss in losses]))
    torch.testing.assert_close(*results)


def case_every_family_runs_in_bfloat16():
    tokens = torch.arange(3, 15)[None]
    for name, variant in tiny_variants():
        on_card, on_cpu = (
            Generator(tiny_model(name, variant), device=device, dtype="bfloat16", **FLASH).model(tokens).logits.cpu()
            for device in ("hpu", "cpu")
        )
        exact = tiny_model(name, variant)(tokens).logits
        assert (on_card - exact).abs().median() < 2 * (on_cpu - exact).abs().median(), name
