"""The Gaudi back end in either mode. Runs on the stand-in, in a child process."""

import copy
import os
import random
import re
import tempfile
from pathlib import Path

import pytest

from optimum_gen import InputError, SamplingParams
from optimum_gen.devices import open_device
from optimum_gen.options import Options
from support.plain import Generator

DEVICE = open_device(Options(use_hpu_graphs=True))  # before torch is imported, as a command does it

from gaudi_standin import stats  # noqa: E402

from optimum_gen.cli.main import main  # noqa: E402
from optimum_gen.diagnostics.verify import record_logits  # noqa: E402
from support.checker import check_family, plain_logits, random_prompts, tiny_model  # noqa: E402
from support.checkpoints import save_tiny  # noqa: E402
from support.scripted import scripted_model  # noqa: E402

FAST = {"use_hpu_graphs": True, "bucket_size": 32, "bucket_internal": True}


def case_the_environment_is_set_and_the_users_values_win():
    assert DEVICE.name == "hpu"
    assert DEVICE.describe()["mode"] == os.environ["EXPECTED_MODE"]
    assert (os.environ["PT_HPU_WEIGHT_SHARING"], os.environ["EXPERIMENTAL_WEIGHT_SHARING"]) == ("0", "mine")


def case_torch_compile_needs_eager_mode():
    if DEVICE.is_lazy:
        with pytest.raises(InputError, match="needs eager mode"):
            open_device(Options(torch_compile=True))
    else:
        assert open_device(Options(torch_compile=True)).compiles


def case_mixed_traffic_after_warm_up_builds_nothing():
    model, rng = tiny_model("llama"), random.Random(0)
    kinds = [
        {},
        {"do_sample": True, "temperature": 0.7, "top_k": 20},
        {"do_sample": True, "top_k": 0, "top_p": 0.9, "min_p": 0.01},
        {"repetition_penalty": 1.3, "min_new_tokens": 1, "logprobs": True},
        {"no_repeat_ngram_size": 1},
    ]
    prompts = random_prompts([rng.randint(1, 40) for _ in range(200)])
    each = [SamplingParams(max_new_tokens=rng.randint(1, 6), seed=row, **rng.choice(kinds)) for row in range(200)]
    generator = Generator(model, batch_size=4, max_length=64, prefill_chunk=16, use_flash_attention=True, **FAST)
    generator.warm_up()
    with stats.counting() as added:
        completions = generator.generate(prompts, each)
    assert (added["graphs"], added["compilations"], added["cpu_fallbacks"], added["view_writes"]) == (0, 0, 0, 0)
    on_cpu = Generator(model, device="cpu", batch_size=8).generate(prompts, each)
    assert [completion.token_ids for completion in completions] == [completion.token_ids for completion in on_cpu]


def case_beams_and_drafts_equal_the_cpus_and_need_no_graph_beyond_warm_up():
    model, prompts = tiny_model("llama"), [[5, 6, 7] * 2, [9, 9, 9, 9, 9]]
    for options, settings in (({}, {"num_beams": 2}), ({"prompt_lookup_num_tokens": 1}, {})):
        params = SamplingParams(max_new_tokens=24, **settings)
        generator = Generator(model, **FAST, **options)
        generator.warm_up(prompts, params)
        with stats.counting() as added:
            completions = generator.generate(prompts, params)
        assert (added["graphs"], added["compilations"], added["cpu_fallbacks"]) == (0, 0, 0)
        assert completions == Generator(model, device="cpu").generate(prompts, params)


def case_tokens_past_a_stop_are_discarded_and_leave_the_host_alone():
    generator = Generator(
        scripted_model({1: [9, 9, 2], 21: [9] * 11 + [2]}, 20), batch_size=2, use_hpu_graphs=DEVICE.is_lazy
    )
    with stats.counting() as added:
        completions = generator.generate([[5], [5] * 21], SamplingParams(max_new_tokens=30))
    assert [completion.token_ids for completion in completions] == [[9, 9, 2], [9] * 11 + [2]]
    assert generator.engine.decode_steps == 16
    assert added["syncs"] <= 5


def case_the_counted_job_waits_for_the_card_at_most_24_times():
    model, prompts = tiny_model("llama", eos_token_id=131), random_prompts([20])  # honoured, but it never comes
    generator = Generator(model, **FAST | {"use_hpu_graphs": DEVICE.is_lazy})
    for settings in ({}, {"do_sample": True, "seed": 0, "repetition_penalty": 1.1}):
        with stats.counting() as added:
            [completion] = generator.generate(prompts, SamplingParams(max_new_tokens=128, **settings))
        assert len(completion.token_ids) == 128
        assert added["syncs"] <= 24


def case_noise_is_the_cpus_at_a_real_vocabularys_size():
    import torch

    from optimum_gen.sampling import noise

    # Each of these seeds has a token whose uniform number is so small that one plus it rounds to one.
    keys = torch.tensor([noise.round_keys(seed, 0) for seed in (308, 616)], dtype=torch.int32)
    halves = noise.token_halves(128_256)
    expected = noise.gumbel(halves, keys)
    assert (expected.amax(-1) > 17.4).all()
    torch.testing.assert_close(noise.gumbel(halves.to("hpu"), keys.to("hpu")).cpu(), expected, atol=1e-5, rtol=0)


def case_recurrent_states_are_advanced_where_they_lie_also_for_beams():
    from transformers import CONFIG_MAPPING

    from support.hybrids import HYBRIDS, long_memory

    model, prompts = long_memory(HYBRIDS[-1] if HYBRIDS[-1] in CONFIG_MAPPING else HYBRIDS[0]), random_prompts([5, 7])
    generator = Generator(model, batch_size=3, use_hpu_graphs=True)
    params = SamplingParams(max_new_tokens=5, ignore_eos=True, num_beams=2)
    generator.warm_up(prompts, params)
    with stats.counting() as added:
        completions = generator.generate(prompts, params)
    assert "state moves for 6" in generator.engine.runner.programs
    assert [added[name] for name in ("graphs", "compilations", "cpu_fallbacks", "view_writes")] == [0] * 4, added
    assert completions == Generator(model, device="cpu").generate(prompts, params)


def case_nan_stays_in_its_row():
    from optimum_gen import GenerationError
    from optimum_gen.diagnostics import tiny

    model, params = tiny.tiny_model("llama"), SamplingParams(max_new_tokens=12, ignore_eos=True)
    model.model.embed_tokens.weight[77] = float("nan")
    generator = Generator(model, batch_size=2, use_hpu_graphs=DEVICE.is_lazy)
    with stats.counting() as added, pytest.raises(GenerationError, match="NaN") as raised:
        generator.generate([[5, 77], [5, 6]], params)
    assert added["syncs"] == 3  # the prompt's token, then every eighth and the last
    assert raised.value.completions == [None, *Generator(model, device="cpu").generate([[5, 6]], params)]


def case_the_causal_kernel_sees_no_padding():
    check_family("mistral", batch_size=2, use_flash_attention=True, flash_attention_causal_mask=True)
    check_family("llama", batch_size=2, use_flash_attention=True, flash_attention_causal_mask=True, prefill_chunk=8)


def case_verbose_verify_and_profiling_work_on_the_card():
    from contextlib import redirect_stderr, redirect_stdout
    from io import StringIO

    import transformers

    # A command does this by a variable, which transformers has already read here.
    transformers.logging.disable_progress_bar()
    out, err, folder = StringIO(), StringIO(), tempfile.mkdtemp()
    save_tiny(folder)
    os.chdir(folder)
    flags = "--use_hpu_graphs --prompt hello --max_new_tokens 4 --warmup 1 --n_iterations 1 --show_graphs_count"
    with redirect_stdout(out), redirect_stderr(err):
        assert main(["generate", folder, *flags.split(), "--verbose", "--verify", "--profiling_steps", "2"]) == 0
    assert re.findall(r"(Captured|Compiled) (.*) in [\d.]+ s: (.*)", err.getvalue()) == [
        ("Captured" if DEVICE.is_lazy else "Compiled", shape, "warm-up")
        for shape in ("prefill 1 x 8, attending 8 of 64", "decode 1 x 1, attending 64 of 64")
    ]
    assert ("Compiling with hpu_backend instead" in err.getvalue()) != DEVICE.is_lazy
    assert "\r" not in err.getvalue()  # a log gets no bar
    assert re.search(r"Number of HPU graphs += 2\n.*\n.*\nTotal memory available += 0.25 GB", out.getvalue())
    assert "no token differs, of 4" in out.getvalue()
    assert len(list(Path("hpu_profile/generate").iterdir())) == 1


def case_running_out_of_memory_names_the_settings():
    from optimum_gen.errors import DeviceMemoryError

    generator = Generator(tiny_model("llama"), batch_size=8000, max_length=256)
    with pytest.raises(DeviceMemoryError, match=r"Out of hpu memory while generating\. Lower --batch_size"):
        generator.generate([[1]])


def case_qwen2s_large_scores_are_not_rounded():
    """RoPE hardly turns a head's last feature, so a bias there adds the same to all of a query's scores."""
    model = copy.deepcopy(tiny_model("qwen2", rope_theta=1e12)).bfloat16().float()
    for layer in model.model.layers:
        head_dim = layer.self_attn.head_dim
        for projection in (layer.self_attn.q_proj, layer.self_attn.k_proj):
            projection.weight.data[head_dim - 1 :: head_dim] = 0
            projection.bias.data[head_dim - 1 :: head_dim] = 64
    [prompt] = random_prompts([20])
    for options in ({}, {"page_size": 8}, {"use_flash_attention": True}):
        generator = Generator(model, dtype="bfloat16", use_hpu_graphs=True, **options)
        requests = generator.processor.requests([prompt], SamplingParams(max_new_tokens=4, ignore_eos=True))
        [(completion, logits)] = record_logits(generator, requests)
        assert not generator.device.failed_operators()
        assert (logits - plain_logits(model, prompt, completion.token_ids)).abs().max() < 0.35, options
