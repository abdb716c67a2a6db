"""A draft model and a checkpoint's own head under HPU graphs. Runs on the stand-in, alone or on several ranks."""

import os
import tempfile
from pathlib import Path

from gaudi_standin import stats

from optimum_gen import SamplingParams
from optimum_gen.diagnostics.tiny import tiny_model
from optimum_gen.options import Options
from optimum_gen.parallel.group import Group
from optimum_gen.startup.local import open_run
from support.checker import random_prompts
from support.drafts import CONSTANT, pair, save_with_head
from support.plain import Generator
from support.planned import check_server_memory

FAST = {"use_hpu_graphs": True, "parallel_strategy": "tp", "dtype": "float32", "batch_size": 2}
KINDS = [{}, {"do_sample": True, "top_k": 4, "repetition_penalty": 1.2}, {"presence_penalty": 1.0}]


def check_drafting(model, **options):
    """After warm-up nothing is built, and texts are those of one plain CPU. Every rank counts the same drafts."""
    [shared] = random_prompts([9], 6)
    prompts = [shared + tail for tail in random_prompts([1, 2, 3], 6)]
    each = [SamplingParams(max_new_tokens=10, seed=0, ignore_eos=True, **kind) for kind in KINDS]
    expected = Generator.from_startup(
        open_run(Options(device="cpu", use_hpu_graphs=False), model, group=Group())
    ).generate(prompts, each)
    generator = Generator.from_startup(open_run(Options(**FAST | options), model))
    generator.warm_up(prompts, each)
    with stats.counting() as added:
        assert generator.generate(prompts, each) == expected
    assert [added[name] for name in ("graphs", "compilations", "cpu_fallbacks")] == [0] * 3, added
    assert not added["view_writes"]
    counts = generator.session.stats()
    assert 0 < counts.accepted < counts.drafted and set(generator.group.gather(counts)) == {counts}


def case_a_draft_model_builds_nothing_after_warm_up():
    model, draft = pair(layers=3)
    check_drafting(model, assistant_model=draft, num_assistant_tokens=2, page_size=8, prefill_chunk=8)


def case_a_head_builds_nothing_after_warm_up():
    with tempfile.TemporaryDirectory() as folder:
        save_with_head(Path(folder), "deepseek_v3")
        check_drafting(folder, use_mtp=True, parallel_strategy="ep", page_size=8, prefill_chunk=8, **CONSTANT)


def case_the_host_waits_twice_for_a_step_with_drafts_and_seldom_once_they_stop():
    model, draft = pair(layers=3, sway=0.02, vocab_size=131)
    params = SamplingParams(max_new_tokens=64, do_sample=True, temperature=0.3, seed=0, ignore_eos=True)
    for assistant, is_good in ((draft, True), (tiny_model("llama", num_hidden_layers=1, seed=1), False)):
        generator = Generator(model, assistant_model=assistant, num_assistant_tokens=3, **FAST | {"batch_size": 1})
        with stats.counting() as added:
            generator.generate([[5, 6, 7]], params)
        steps = generator.session.stats().decode_steps
        assert (steps < 40, added["syncs"] <= (2 * steps + 8 if is_good else 36)) == (is_good, True), (steps, added)


def case_a_warm_servers_memory_is_within_the_plan():
    model, draft = pair(vocab_size=131)
    run = {"ranks": int(os.environ.get("WORLD_SIZE", 1)), "parallel_strategy": "tp", "max_length": 16, "batch_size": 1}
    check_server_memory(model, assistant_model=draft, num_assistant_tokens=1, page_size=8, **run)
    with tempfile.TemporaryDirectory() as folder:
        save_with_head(Path(folder), "glm4_moe")
        check_server_memory(folder, use_mtp=True, num_assistant_tokens=1, **run)
