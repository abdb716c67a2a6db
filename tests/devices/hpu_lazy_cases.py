"""HPU graphs. Runs on the stand-in, in a child process, after hpu_cases.py."""

import torch
from gaudi_standin import stats

from optimum_gen import SamplingParams
from support.checker import check_family, plain_greedy, plain_logits, random_prompts, tiny_model
from support.plain import Generator


def case_one_batch_needs_six_graphs_and_few_syncs():
    [prompt] = random_prompts([20])
    expected = plain_greedy(tiny_model("llama"), prompt, 128)
    model = tiny_model("llama", eos_token_id=min(set(range(131)) - set(expected)))  # honoured, but it never comes
    generator = Generator(model, use_hpu_graphs=True, bucket_size=32, bucket_internal=True)
    with stats.counting() as added:
        [completion] = generator.generate([prompt], SamplingParams(max_new_tokens=128))
    assert completion.token_ids == expected
    assert added["graphs"] == 6
    assert added["syncs"] <= 24
    assert added["replay_bytes_copied"] == added["graph_view_writes"] == 0


def case_graph_limits_change_the_count_and_not_the_answer():
    def graphs(**limits):
        with stats.counting() as added:
            check_family("llama", calls=[((7,), 12)], use_hpu_graphs=True, bucket_size=8, **limits)
        return added["graphs"]

    assert (graphs(), graphs(limit_hpu_graphs=True), graphs(max_graphs=2)) == (4, 3, 2)


def case_a_growing_cache_compiles_nothing_after_warm_up():
    generator = Generator(tiny_model("llama"), bucket_size=8)
    prompts, params = random_prompts([5]), SamplingParams(max_new_tokens=14, ignore_eos=True)
    generator.warm_up(prompts, params)
    with stats.counting() as added:
        generator.generate(prompts, params)
    assert added["compilations"] == 0


def case_bfloat16_stays_near_float32_with_every_approximation_on():
    model, [prompt] = tiny_model("starcoder2"), random_prompts([12])
    flash = {"use_flash_attention": True, "flash_attention_fast_softmax": True, "flash_attention_recompute": True}
    for options in ({"attn_softmax_bf16": True}, flash):
        generator = Generator(model, dtype="bfloat16", **options)
        output = generator.model([prompt])
        assert output.past_key_values[0][0].dtype == torch.bfloat16
        torch.testing.assert_close(output.logits[0, -1].cpu(), plain_logits(model, prompt, [0])[0], atol=0.2, rtol=0)
