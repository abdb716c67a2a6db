"""The paged cache under HPU graphs. Runs on the stand-in, in a child process."""

import pytest
from gaudi_standin import stats

from optimum_gen import GenerationError, SamplingParams
from optimum_gen.diagnostics import tiny
from support.adapters import check_mixed, mixed_job, with_adapters
from support.checker import check_prompts, random_prompts, tiny_model
from support.constrained import PROMPT, SCHEMAS, model_and_tokenizer, valid_texts
from support.hybrids import HYBRIDS, long_memory
from support.plain import Generator
from support.traffic import interrupted, mixed_traffic

PAGES = {"use_hpu_graphs": True, "page_size": 4}


def case_a_mixed_load_on_a_small_pool_builds_nothing_and_changes_no_answer():
    model = tiny.tiny_model("llama", vocab_size=6)
    expected_tokens, expected_numbers = mixed_traffic(Generator(model, device="cpu"))
    for drafts in (0, 3):
        options = {"batch_size": 4, "max_length": 48, "cache_tokens": 72, "prefill_chunk": 32}
        generator = Generator(model, prompt_lookup_num_tokens=drafts, **PAGES, **options)
        generator.warm_up([[1] * 28] * 4, SamplingParams(max_new_tokens=20, num_beams=2))
        generator.warm_up(scoring=True)
        with stats.counting() as added:
            tokens, numbers = mixed_traffic(generator)
        assert [added[name] for name in ("graphs", "compilations", "cpu_fallbacks", "view_writes")] == [0] * 4, added
        assert (tokens, numbers) == (expected_tokens, pytest.approx(expected_numbers, abs=1e-4))
        after = generator.session.stats()
        assert (after.preempted > 0, after.accepted > 0, after.pages_held) == (True, drafts > 0, 0)


def case_preempting_for_urgent_work_builds_nothing_and_changes_no_answer():
    model, prompts = tiny_model("llama"), random_prompts([9, 3, 14, 6])
    params = SamplingParams(max_new_tokens=14, ignore_eos=True, do_sample=True, seed=1)
    generator = Generator(model, batch_size=2, max_length=32, **PAGES)
    generator.warm_up()
    requests = generator.processor.requests(prompts, params)
    with stats.counting() as added:
        tokens = interrupted(
            generator.session, requests, generator.processor.request([5], SamplingParams(max_new_tokens=2))
        )
    assert [added[name] for name in ("graphs", "compilations", "cpu_fallbacks", "view_writes")] == [0] * 4, added
    assert tokens == [each.token_ids for each in Generator(model, device="cpu").generate(prompts, params)]
    assert generator.session.stats().preempted > 3


def case_hybrids_build_nothing_after_warm_up_with_slots_or_pages():
    for model_type, pool in zip(HYBRIDS, ({}, {"page_size": 4, "cache_tokens": 72}), strict=True):
        model = long_memory(model_type, vocab_size=6)
        generator = Generator(model, use_hpu_graphs=True, batch_size=3, max_length=48, prefill_chunk=16, **pool)
        generator.warm_up(scoring=True)
        with stats.counting() as added:
            prompts = [
                each.prompt_token_ids for each in check_prompts(generator, model, random_prompts([21, 3, 9, 21], 6), 9)
            ]
            pairs = [(prompts[0], prompt) for prompt in prompts]
            scores = [each.logprob for each in generator.score(pairs)]
        assert [added[name] for name in ("graphs", "compilations", "cpu_fallbacks", "view_writes")] == [0] * 4, added
        assert scores == pytest.approx([each.logprob for each in Generator(model, device="cpu").score(pairs)], abs=1e-4)


def case_constraints_and_penalties_build_nothing_and_change_no_answer():
    def job(generator):
        greedy = [SamplingParams(regex="(ab[cd]){4}"), SamplingParams(max_new_tokens=9, presence_penalty=2)]
        greedy += [
            SamplingParams(max_new_tokens=9, reasoning_end="</t>", thinking_token_budget=2),
            SamplingParams(max_new_tokens=5, allowed_token_ids=[20, 21]),
        ]
        return valid_texts(generator, SCHEMAS[1:4]), generator.generate([PROMPT] * 4, greedy)

    options = {"batch_size": 2, "max_length": 136, "page_size": 136, "prompt_lookup_num_tokens": 1}
    generator = Generator(*model_and_tokenizer(), use_hpu_graphs=True, **options)
    generator.warm_up()
    with stats.counting() as added:
        answers = job(generator)
    assert [added[name] for name in ("graphs", "compilations", "cpu_fallbacks", "view_writes")] == [0] * 4, added
    assert answers == job(Generator(*model_and_tokenizer(), device="cpu", batch_size=8))
    assert generator.session.stats().accepted


def case_a_stream_leaves_the_card_idle_only_for_its_first_and_last_token():
    params = SamplingParams(max_new_tokens=24, ignore_eos=True, do_sample=True, seed=1, logprobs=True)
    generator = Generator(*model_and_tokenizer(), max_length=32, **PAGES)
    generator.warm_up([[3, 4, 5]], params)
    request = generator.processor.single([3, 4, 5], params, streams=True)
    with stats.counting() as added:
        steps = [
            [token for _, output in outputs for token in output.token_ids] for outputs in generator.steps([request])
        ]
    assert [len(tokens) for tokens in steps if tokens] == [1] * 22 + [2]
    assert (added["graphs"], added["compilations"]) == (0, 0)
    assert added["idle_syncs"] == 4  # for the tokens and for their log-probabilities
    [expected] = Generator(*model_and_tokenizer(), device="cpu").generate([[3, 4, 5]], params)
    assert [token for tokens in steps for token in tokens] == expected.token_ids


def case_the_counted_job_waits_for_the_card_at_most_24_times():
    generator = Generator(tiny_model("llama", eos_token_id=131), **PAGES)
    for settings in ({}, {"do_sample": True, "seed": 0, "repetition_penalty": 1.1}):
        with stats.counting() as added:
            [completion] = generator.generate(random_prompts([20]), SamplingParams(max_new_tokens=128, **settings))
        assert len(completion.token_ids) == 128
        assert added["syncs"] <= 24


def case_nan_reaches_neither_its_neighbours_nor_those_who_get_its_pages():
    model, params, sound = tiny.tiny_model("llama"), SamplingParams(max_new_tokens=7, ignore_eos=True), [5, 6, 7, 8, 9]
    model.model.embed_tokens.weight[77] = float("nan")
    [expected] = Generator(model, device="cpu").generate([sound], params)
    generator = Generator(model, batch_size=2, cache_tokens=40, **PAGES)
    for prompts in ([[*sound, 77], sound], [[77] * 33, sound]):
        with pytest.raises(GenerationError) as raised:
            generator.generate(prompts, params)
        assert raised.value.completions == [None, expected]


def case_expert_load_counts_no_padding():
    loads = []
    for options in (PAGES, {"device": "cpu"}):
        generator = Generator(tiny_model("mixtral"), batch_size=3, count_expert_load=True, **options)
        generator.generate([[5, 6, 7, 8, 9], [5, 6, 7, 8, 3]], SamplingParams(max_new_tokens=5, ignore_eos=True))
        loads.append(generator.engine.decoder.expert_load())
    assert loads[0] == loads[1]


def case_adapters_add_no_graph_with_slots_or_pages():
    for options in ({"use_hpu_graphs": True}, PAGES):
        plain = Generator(tiny_model("llama"), batch_size=3, **options)
        generator, references = with_adapters(tiny_model("llama"), **options)
        prompts, each = mixed_job(references)
        for warmed in (plain, generator):
            warmed.warm_up(prompts, each[0])  # which names no adapter
        with stats.counting() as added:
            check_mixed(generator, references)
        assert [added[name] for name in ("graphs", "compilations", "cpu_fallbacks", "view_writes")] == [0] * 4, added
        assert generator.graphs_built == plain.graphs_built > 0
