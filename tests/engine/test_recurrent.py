"""Hybrids in the engine: whatever happens to a text's recurrent state, its answer is transformers'."""

import pytest
import torch

from optimum_gen import GenerationError, InputError, SamplingParams
from optimum_gen.devices.cpu.device import CpuDevice
from optimum_gen.diagnostics import tiny
from support.checker import TOLERANCE, check_generator, check_prompts, plain_logits, random_prompts
from support.hybrids import HYBRIDS, long_memory
from support.plain import Generator
from support.traffic import mixed_traffic

each_hybrid = pytest.mark.parametrize("model_type", HYBRIDS)
PAGES = {"page_size": 4, "cache_tokens": 72, "prefill_chunk": 16}


def generate(generator, prompts, **settings):
    return generator.generate(prompts, SamplingParams(**{"max_new_tokens": 3, "ignore_eos": True} | settings))


@each_hybrid
def test_prompts_of_several_blocks_and_chunks(model_type):
    model = long_memory(model_type)
    check_generator(Generator(model, batch_size=2, prefill_chunk=160), model, [((200, 130, 64, 65), 2)])


def test_mamba_with_several_groups_and_a_limit_on_its_steps():
    model = long_memory("granitemoehybrid", mamba_n_groups=2, time_step_limit=(0.9, 1.1), mamba_conv_bias=False)
    check_generator(Generator(model), model, [((9,), 4)])


@each_hybrid
def test_every_kind_of_request_in_slots_and_in_a_pool_that_is_too_small(model_type, monkeypatch):
    model = long_memory(model_type, vocab_size=6)
    expected = mixed_traffic(Generator(model, batch_size=3, bucket_size=8))
    for is_card in (False, True):
        monkeypatch.setattr(CpuDevice, "builds_per_shape", is_card)
        monkeypatch.setattr(CpuDevice, "read_interval", 8 if is_card else 1)
        generator = Generator(model, batch_size=4, use_hpu_graphs=not is_card, **PAGES)
        tokens, numbers = mixed_traffic(generator)
        assert (tokens, numbers) == (expected[0], pytest.approx(expected[1], abs=TOLERANCE))
        assert generator.session.stats().preempted > 0 == generator.engine.scheduler.pages.states.held


@each_hybrid
@pytest.mark.parametrize("options", [{"prefill_chunk": 16}, PAGES], ids=["slots", "pages"])
def test_beams_and_scores_equal_transformers(model_type, options):
    model, (context, *choices) = long_memory(model_type), random_prompts([11, 3, 20, 2, 18])
    generator = Generator(model, batch_size=2, **options)
    for choice, score in zip(choices, generator.score([(context, each) for each in choices]), strict=True):
        expected = plain_logits(model, context, choice).log_softmax(-1)[range(len(choice)), choice]
        assert score.token_logprobs == pytest.approx(expected.tolist(), abs=TOLERANCE)
    for beam in generate(generator, [context], max_new_tokens=6, num_beams=3, num_return_sequences=3, logprobs=True):
        expected = plain_logits(model, context, beam.token_ids).log_softmax(-1)[range(6), beam.token_ids]
        assert beam.logprobs == pytest.approx(expected.tolist(), abs=TOLERANCE)


@each_hybrid
@pytest.mark.parametrize("options", [{"bucket_size": 8}, {**PAGES, "prefix_caching": False}], ids=["slots", "pages"])
def test_states_that_are_advanced_where_they_lie_give_the_same_answers(model_type, options, monkeypatch):
    model = long_memory(model_type, vocab_size=6)
    monkeypatch.setattr("optimum_gen.engine.runner.is_worth_advancing_all", lambda *_: False)
    expected = mixed_traffic(Generator(model, batch_size=4, **options))
    monkeypatch.setattr("optimum_gen.engine.runner.is_worth_advancing_all", lambda *_: True)
    tokens, numbers = mixed_traffic(Generator(model, batch_size=4, **options))
    assert (tokens, numbers) == (expected[0], pytest.approx(expected[1], abs=TOLERANCE))


@each_hybrid
def test_a_prefix_is_reused_from_the_end_of_a_page(model_type):
    model, (system, *questions) = long_memory(model_type), random_prompts([13, 9, 8, 7, 6])
    generator = Generator(model, batch_size=4, page_size=4)

    def cached(*prompts):
        return [each.cached_tokens for each in check_prompts(generator, model, prompts, 2)]

    assert cached(*(system + each for each in questions)) == [0, 0, 12, 12], "the second finds where they part"
    assert cached(system + questions[0], system + questions[0] + [5] * 9) == [20, 20], "a repeat, and the next turn"
    samples = generate(generator, [questions[0]], do_sample=True, num_return_sequences=3)
    assert [each.cached_tokens for each in samples] == [0, 8, 8]
    assert generate(generator, [questions[0]], cache_salt="mine")[0].cached_tokens == 0


@each_hybrid
@pytest.mark.parametrize(
    "options", [{"reuse_cache": True}, PAGES, {"batch_size": 6}], ids=["slots", "pages", "in place"]
)
def test_a_nan_reaches_neither_its_neighbours_nor_those_who_get_its_state(model_type, options):
    model, sound = long_memory(model_type, tie_word_embeddings=False), [5, 6, 7, 8, 9, 10]
    model.model.embed_tokens.weight[77] = torch.nan
    generator, [expected] = Generator(model, **{"batch_size": 2} | options), generate(Generator(model), [sound])
    with pytest.raises(GenerationError) as raised:
        generate(generator, [[*sound, 77, 5, 6], sound, [77] * 5, sound, sound])
    assert raised.value.completions == [None, expected, None, expected, expected]


@each_hybrid
def test_only_attention_layers_grow_and_padding_never_enters_a_state(model_type):
    generator, [prompt] = Generator(long_memory(model_type)), random_prompts([100])
    short, long = (generator.model([prompt[:length]]).past_key_values for length in (5, 100))
    assert [[a.shape == b.shape for a, b in zip(*both, strict=True)] for both in zip(short, long, strict=True)] == [
        [True, True],
        [False, False],
    ]
    padded = generator.model([prompt], attention_mask=[[1] * 5 + [0] * 95], past_key_values=long, positions=range(100))
    torch.testing.assert_close(padded.past_key_values[0], short[0], atol=1e-5, rtol=0)
    short[0][1] = short[0][1][:, :1]
    with pytest.raises(InputError, match=r"past_key_values\[0\]\[1\] must have shape"):
        generator.model([[5]], [5], short)


def test_a_model_without_attention_runs_in_slots_and_pages():
    model = long_memory("granitemoehybrid", layer_types=["mamba"] * 2)
    hybrid = long_memory("granitemoehybrid", layer_types=["attention"] * 2)
    for options in ({"bucket_size": 8}, {"page_size": 4}):
        for each in (model, hybrid):
            check_generator(Generator(each, **options), each, [((7,), 4)])


def test_drafts_are_refused_by_name():
    with pytest.raises(InputError, match=r"prompt_lookup_num_tokens.*recurrent"):
        Generator(tiny.tiny_model("granitemoehybrid"), prompt_lookup_num_tokens=2)
