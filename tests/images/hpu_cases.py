"""Images under HPU graphs. Runs on the stand-in, in a child process."""

from gaudi_standin import stats

from support.images import check_chats, generator_of, mixed_chats

BUILT = ("graphs", "compilations", "cpu_fallbacks", "view_writes")
PAGES = {"page_size": 16, "cache_tokens": 128, "prefill_chunk": 16}


def check_after_warm_up(family, **options):
    generator = generator_of(family, use_hpu_graphs=True, batch_size=2, max_length=112, **options)
    generator.warm_up()
    with stats.counting() as added:
        check_chats(generator, family, mixed_chats(), new_tokens=3)
    assert [added[name] for name in BUILT] == [0] * len(BUILT), added


def case_tiles_build_nothing_after_warm_up():
    check_after_warm_up("idefics3", **PAGES)


def case_two_way_attention_builds_nothing_after_warm_up():
    check_after_warm_up("gemma3", **PAGES)
    check_after_warm_up("gemma3", prefill_chunk=16, reuse_cache=True)


def case_images_of_any_size_build_nothing_after_warm_up():
    for family in ("mistral3", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5"):
        check_after_warm_up(family, **PAGES)


def case_text_costs_what_it_does_without_the_encoder():
    def counts(family, skips):
        generator = generator_of(family, use_hpu_graphs=True, skip_vision=skips, **PAGES)
        with stats.counting() as added:
            check_chats(generator, family, mixed_chats()[1:2], new_tokens=3)
        return {name: added[name] for name in ("graphs", "ops", "mark_steps", "uploads", "syncs", "flops")}

    for family in ("gemma3", "qwen3_5"):
        counts(family, True)  # the first run also proves the fused operators
        ours, plain = counts(family, False), counts(family, True)
        assert ours == plain, (family, ours, plain)
