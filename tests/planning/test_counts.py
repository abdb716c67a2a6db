"""The plan's bytes and graphs against real runs on the stand-in, which counts both. The cases run in one child."""

import gc
import itertools
import tempfile
from pathlib import Path

import pytest
from standin.child import Launch

ROUTER_SCALES = ("router_scale", "per_expert_scale")  # weights, unlike FP8's scales
LAUNCH = Launch(
    "lazy",
    __file__,
    timeout=900,
    PT_HPU_LAZY_MODE=1,
    PT_HPU_ENABLE_LAZY_COLLECTIVES="true",
    HABANA_LOGS=Path(tempfile.gettempdir(), "habana_logs"),
)


@pytest.mark.parametrize(("launch", "case"), LAUNCH.cases())
def test_on_the_stand_in(launch, case):
    launch.check(case)


def sum_alone(tensor):
    """It changes no value, but a graph keeps its result as it would on several cards."""
    import habana_frameworks.torch.core as htcore
    import habana_frameworks.torch.distributed.hccl  # noqa: F401
    import torch.distributed as dist

    if not dist.is_initialized():
        dist.init_process_group("hccl", store=dist.HashStore(), rank=0, world_size=1)
    htcore.mark_step()
    dist.all_reduce(tensor)


def start(model, rank=0, ranks=1, prompt=11, params=None, **options):
    """One rank of a real run, whose sums are over itself alone, and the plan for it."""
    from optimum_gen import Generator, SamplingParams
    from optimum_gen.options import Options
    from optimum_gen.parallel.group import Group
    from optimum_gen.planning.cards import CARDS
    from optimum_gen.startup.local import open_run
    from optimum_gen.startup.plan import plan_run

    options = Options(**{"device": "hpu", "dtype": "bfloat16", "use_hpu_graphs": True, "batch_size": 2} | options)
    params = SamplingParams(**{"max_new_tokens": 3, "ignore_eos": True, "top_k": 0} | (params or {}))
    group = Group()
    group.rank, group.size, group.all_reduce = rank, ranks, sum_alone
    startup = open_run(options, model, group=group)
    parts = (startup.source.config, startup.source.family, startup.source.architecture)
    plan = plan_run(*parts, options, params, card=CARDS["gaudi2"], ranks=ranks, prompt_tokens=prompt)
    return Generator.from_startup(startup), plan, ([[5] * prompt] * options.batch_size, params)


def device_bytes(tensors):
    """Of the stand-in's allocations, so that views of one count once."""
    return sum({each.untyped_storage()._cdata: each.untyped_storage().nbytes() for each in tensors}.values())


def check_bytes(generator, plan, label):
    own, runner = plan.footprints[generator.group.rank], generator.engine.runner
    parameters = generator.model.named_parameters(remove_duplicate=False)
    matrices = [each for name, each in parameters if "scale" not in name or name.endswith(ROUTER_SCALES)]
    assert device_bytes(matrices) == own.weights, label
    cache = device_bytes(itertools.chain(*runner.buffers))
    assert cache == own.cache(plan.shapes, plan.capacity), label
    by_rung = (runner.sampler.logits, runner.sampler.banned, runner.verifier.logits)
    by_slot = (runner.sampler.seen, runner.sampler.counts, runner.sampler.biases)
    logits = device_bytes([*by_slot, *(tensor for each in by_rung for tensor in each.values())])
    assert logits == own.logits(plan.shapes), label


def check_run(model, label, **settings):
    from gaudi_standin import stats

    generator, plan, job = start(model, **settings)
    with stats.counting() as counts:
        generator.warm_up(*job)
        generator.generate(*job)
    assert counts["graphs"] == generator.graphs_built == len(plan.graphs()), label
    assert counts["graph_bytes"] <= plan.footprints[generator.group.rank].graphs(plan.programs), label
    check_bytes(generator, plan, label)
    return plan


def case_every_family_on_every_rank():
    from optimum_gen.diagnostics.tiny import tiny_model, tiny_variants

    for label in tiny_variants():
        model = tiny_model(*label)
        plan = check_run(model, label, rank=2, ranks=3)
        others = [(0, 3, "none"), (1, 3, "none")] + [(0, 3, "ep"), (2, 3, "ep")] * bool(
            plan.layout.architecture.mixture
        )
        for rank, ranks, strategy in others:
            generator, plan, _ = start(model, rank, ranks, parallel_strategy=strategy)
            generator.engine.runner.reserve(plan.capacity)
            check_bytes(generator, plan, (label, rank, strategy))


def case_each_kind_of_state_in_pages():
    from optimum_gen.diagnostics.tiny import tiny_model

    for model_type in ("deepseek_v3", "granitemoehybrid", "qwen3_5_text"):
        check_run(tiny_model(model_type), model_type, rank=1, ranks=2, page_size=8, batch_size=1)


def case_the_card_holds_little_else():
    import torch

    from optimum_gen.diagnostics.tiny import tiny_model

    model = tiny_model("llama", "biased")
    gc.collect()
    before = torch.hpu.memory_stats()["InUse"]
    generator, plan, _ = start(model, dtype="float32")
    generator.engine.runner.reserve(plan.capacity)
    gc.collect()
    own, held = plan.footprints[0], torch.hpu.memory_stats()["InUse"] - before
    small = held - own.weights - own.cache(plan.shapes, plan.capacity) - own.logits(plan.shapes)
    assert 0 <= small < 8192, "rotary frequencies, token ids and the last tokens"


def case_a_warm_servers_memory_is_within_the_plan():
    from optimum_gen.diagnostics.tiny import tiny_model
    from support.planned import check_server_memory

    check_server_memory(tiny_model("llama", num_hidden_layers=3), max_length=64, scoring=True)
    check_server_memory(tiny_model("starcoder2", vocab_size=20000), max_length=64, use_flash_attention=True)
    pages = {"page_size": 8, "max_length": 64, "prompt_lookup_num_tokens": 2}
    check_server_memory(tiny_model("mistral"), scoring=True, **pages)
    check_server_memory(tiny_model("bloom"), pages_by_default=True, max_length=256)


def case_a_server_of_16_texts_of_4096_tokens_warms_up_at_most_80_graphs():
    from optimum_gen.diagnostics.tiny import tiny_model

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_key_value_heads": 1}
    model = tiny_model("llama", num_hidden_layers=1, max_position_embeddings=4096, **sizes)
    generator, _, _ = start(model, batch_size=16, max_length=4096, pages_by_default=True)
    generator.warm_up()
    assert 48 < generator.graphs_built <= 80


def case_graphs_under_each_flag():
    from optimum_gen.diagnostics.tiny import tiny_model

    model, buckets = tiny_model("llama", num_hidden_layers=1), {"bucket_size": 4, "bucket_internal": True}
    for settings in (
        {**buckets, "params": {"max_new_tokens": 9}},
        {**buckets, "limit_hpu_graphs": True, "params": {"do_sample": True, "top_p": 0.5}},
        {"prefill_chunk": 8, "max_graphs": 2, "max_length": 100},
        {"batch_size": 3, "params": {"do_sample": True, "num_return_sequences": 2, "ignore_eos": False}},
        {"params": {"num_beams": 2}},
        {"prompt_lookup_num_tokens": 2},
        {"use_hpu_graphs": False, "reuse_cache": True},
        {"page_size": 4, "params": {"num_beams": 2}},
        {"page_size": 4, "cache_tokens": 24, "max_graphs": 2, "params": {"do_sample": True}},
    ):
        check_run(model, settings, **settings)


def case_fp8():
    import json

    from optimum_gen.diagnostics.tiny import tiny_model

    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "quant.json")
        for family, blocked in ((("llama", "biased"), []), (("llama",), ["lm_head", "k_cache"]), (("mixtral",), [])):
            settings = {"mode": "QUANTIZE", "scale_method": "unit_scale", "blocklist": {"names": blocked}}
            file.write_text(json.dumps(settings))
            assert check_run(tiny_model(*family), family, quant_config=str(file)).layout.uses_fp8
