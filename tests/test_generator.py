"""The Python API: the same answer whatever else is going on, and clear errors."""

import concurrent.futures
import copy
import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from optimum_gen import InputError, SamplingParams
from optimum_gen.diagnostics.tiny import tiny_model as new_tiny_model
from optimum_gen.errors import DeviceMemoryError
from optimum_gen.layers.rotary import Rope, Rotary
from support.checker import check_generator, plain_greedy, plain_logits, random_prompts, tiny_model
from support.checkpoints import byte_tokenizer
from support.plain import Generator

GRAPHS = {"bucket_size": 8, "bucket_internal": True, "use_hpu_graphs": True}
KINDS = [
    {},
    {"do_sample": True, "seed": 1},
    {"do_sample": True, "seed": 2, "top_k": 0, "top_p": 0.8, "temperature": 1.4},
    {"repetition_penalty": 1.5, "min_new_tokens": 1},
    {"end_strings": ["e", "A"]},
]


def greedy(count):
    return SamplingParams(max_new_tokens=count, ignore_eos=True)


@functools.cache
def text_model():
    return new_tiny_model("starcoder2", vocab_size=len(byte_tokenizer())), byte_tokenizer()


@functools.cache
def alone(length, new_tokens, kind):
    params = SamplingParams(max_new_tokens=new_tokens, **KINDS[kind])
    return Generator(*text_model()).generate(random_prompts([length], seed=length), params)[0]


@settings(derandomize=True, deadline=None, max_examples=30)
@given(
    rows=st.lists(
        st.tuples(st.integers(1, 30), st.integers(1, 12), st.integers(0, len(KINDS) - 1)), min_size=1, max_size=6
    ),
    options=st.fixed_dictionaries(
        {
            "batch_size": st.integers(1, 4),
            "bucket_size": st.integers(1, 12),
            "prefill_chunk": st.integers(3, 64),
            **dict.fromkeys(["bucket_internal", "use_hpu_graphs", "use_flash_attention"], st.booleans()),
        }
    ),
)
def test_each_row_gets_what_it_would_get_alone(rows, options):
    expected = [alone(*row) for row in rows]
    each = [SamplingParams(max_new_tokens=new_tokens, **KINDS[kind]) for _, new_tokens, kind in rows]
    assert Generator(*text_model(), **options).generate([one.prompt_token_ids for one in expected], each) == expected


@pytest.mark.parametrize("new_tokens", [1, 20])
@pytest.mark.parametrize("options", [{"bucket_size": 8}, {"bucket_size": 8, "bucket_internal": True}, GRAPHS], ids=str)
def test_bucket_boundaries_change_nothing(options, new_tokens):
    model = tiny_model("llama")
    check_generator(Generator(model, **options), model, calls=[((7, 8, 9), new_tokens)])


@pytest.mark.parametrize(
    "options",
    [{}, {"use_flash_attention": True}, {"use_flash_attention": True, "flash_attention_causal_mask": True}],
    ids=str,
)
def test_padding_never_reaches_attention(options):
    model = tiny_model("llama")
    check_generator(Generator(model, batch_size=4, **options), model, calls=[((3, 11, 9, 16), 4)])


def test_a_direct_call_is_causal_without_a_mask():
    generator, [tokens] = Generator(tiny_model("llama")), random_prompts([8])
    before, after = (generator.model([[*tokens[:7], last]]).logits for last in (1, 2))
    assert torch.equal(before[:, :7], after[:, :7])
    assert not torch.allclose(before[:, 7], after[:, 7])


@pytest.mark.parametrize("options", [GRAPHS, {"use_hpu_graphs": True}, {"bucket_size": 8}], ids=str)
def test_a_call_leaves_nothing_behind_for_the_next(options):
    generator, prompts = Generator(tiny_model("llama"), **options), random_prompts([5])
    first = generator.generate(prompts, greedy(4))
    generator.generate(prompts, greedy(20))
    built = generator.engine.runner.programs.built.copy()
    assert generator.generate(prompts, greedy(4)) == first
    assert generator.engine.runner.programs.built == built


@pytest.mark.parametrize("options", [{"reuse_cache": True}, GRAPHS], ids=str)
def test_stale_nans_in_a_reused_cache_do_no_harm(options):
    model = tiny_model("llama")
    generator = Generator(model, batch_size=2, **options)
    generator.generate(random_prompts([40, 30]), greedy(3))
    for pair in generator.past_key_values:
        for tensor in pair:
            tensor.fill_(torch.nan)
    check_generator(generator, model, calls=[((4,), 9)])


def test_the_cache_modes_allocate_as_documented():
    def capacities(**options):
        generator = Generator(tiny_model("llama"), bucket_size=8, **options)
        steps = generator.steps(generator.processor.requests(random_prompts([5]), greedy(20)))
        seen = {generator.past_key_values[0][0].shape[2] for _ in steps if generator.past_key_values}
        return sorted(seen), generator.past_key_values is not None

    assert capacities() == ([8, 16, 24], False)
    assert capacities(bucket_internal=True) == ([32], False)
    assert capacities(reuse_cache=True) == ([32], True)
    assert capacities(use_hpu_graphs=True, max_length=100) == ([104], True)


def test_rotary_positions_stay_distinct_in_bfloat16():
    rotary, positions = Rotary(Rope((1.0, 0.1)), torch.device("cpu")), torch.arange(256, 261)[None]
    cos, _ = rotary(positions, torch.tensor([261]), torch.bfloat16)
    assert len(cos[0, :, 0].unique(dim=0)) == 5
    assert torch.equal(cos, rotary(positions, torch.tensor([261]), torch.float32)[0].bfloat16())


@pytest.mark.parametrize("options", [{}, {"batch_size": 3, "bucket_size": 16}, {"batch_size": 8, **GRAPHS}], ids=str)
def test_scores_equal_transformers_whatever_the_batch(options):
    model, contexts = tiny_model("llama"), random_prompts([1, 40, 9, 40, 100])
    pairs = [(context, random_prompts([length], seed=length)[0]) for length in (1, 4, 150) for context in contexts]
    pairs.append((contexts[2], plain_greedy(model, contexts[2], 3)))
    scores = Generator(model, **options).score(pairs)
    for score, (context, continuation) in zip(scores, pairs, strict=True):
        logprobs = plain_logits(model, context, continuation).log_softmax(-1)
        assert score.token_logprobs == pytest.approx(
            logprobs[range(len(continuation)), continuation].tolist(), abs=1e-4
        )
        assert score.logprob == pytest.approx(sum(score.token_logprobs))
        assert score.is_greedy == (logprobs.argmax(-1).tolist() == continuation)
    assert scores[-1].is_greedy


def test_a_context_is_read_once_and_continuations_share_steps():
    generator, widths = Generator(tiny_model("llama"), batch_size=4, prefill_chunk=64), []
    generator.engine.decoder.layers[0].register_forward_pre_hook(lambda _, inputs: widths.append(inputs[0].shape[:2]))
    generator.score([(context, [choice, 1, 2]) for context in random_prompts([60] * 4) for choice in range(3)])
    assert widths == [(1, 64)] * 4 + [(4, 8)] * 3


def test_the_given_model_and_transformers_are_left_alone():
    model, [prompt] = new_tiny_model("gpt2"), random_prompts([6])
    weights, forward = copy.deepcopy(model.state_dict()), type(model.transformer.h[0]).forward
    expected = plain_greedy(model, prompt, 5)
    assert Generator(model, use_hpu_graphs=True).generate([prompt], greedy(5))[0].token_ids == expected
    assert type(model.transformer.h[0]).forward is forward
    torch.testing.assert_close(model.state_dict(), weights, atol=0, rtol=0)


def test_streams_interleave_and_an_abandoned_one_frees_its_slot():
    generator = Generator(*text_model(), **GRAPHS)
    expected = [completion.text for completion in generator.generate(["one", "another" * 9], greedy(30))]
    abandoned = generator.stream("x", greedy(30))
    next(abandoned)
    abandoned.close()
    assert generator.engine.scheduler.idle
    first = generator.stream("one", greedy(30))
    start = next(first)
    assert "".join(generator.stream("another" * 9, greedy(30))) == expected[1]
    assert start + "".join(first) == expected[0]


def test_threads_may_share_a_generator():
    generator, prompts = Generator(tiny_model("llama"), batch_size=2, **GRAPHS), random_prompts([3, 30, 9, 17])
    expected = generator.generate(prompts, greedy(12))
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda prompt: generator.generate([prompt], greedy(12))[0], prompts)) == expected


def test_calls_inside_and_outside_inference_mode_mix():
    with torch.inference_mode():
        generator = Generator(tiny_model("llama"), **GRAPHS)
        inside = generator.generate([[1, 2]], greedy(3))
    assert generator.generate([[1, 2]], greedy(3)) == inside


@pytest.mark.parametrize(
    ("fault", "raised"), [(KeyboardInterrupt(), KeyboardInterrupt), (torch.OutOfMemoryError("full"), DeviceMemoryError)]
)
def test_a_generator_is_usable_after_a_step_fails(fault, raised):
    model = tiny_model("llama")
    generator = Generator(model, batch_size=2, **GRAPHS)

    def fail(*_):
        raise fault

    hook = generator.engine.decoder.layers[1].register_forward_hook(fail)
    with pytest.raises(raised):
        generator.generate(random_prompts([4, 5, 6]), greedy(5))
    hook.remove()
    check_generator(generator, model)


def test_the_whole_context_can_be_used_and_no_more():
    model, [prompt] = new_tiny_model("gpt2", max_position_embeddings=20), random_prompts([17])
    generator = Generator(model, batch_size=2, bucket_size=16, bucket_internal=True)
    assert generator.generate([prompt], SamplingParams(ignore_eos=True))[0].token_ids == plain_greedy(model, prompt, 3)
    with pytest.raises(InputError, match="17 tokens and asks for 4 more, but the model's context holds 20"):
        generator.generate([prompt], greedy(4))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda g: g.generate(["fine", ""]), "Prompt 2 is empty"),
        (lambda g: g.generate([[]]), "empty"),
        (lambda g: g.stream(""), "empty"),
        (lambda g: g.generate([[1, 9999]]), "9999, outside the vocabulary"),
        (lambda g: g.generate([[-1]]), "outside the vocabulary"),
        (lambda g: g.generate([1, 2, 3]), "string or a list of token ids"),
        (lambda g: g.generate([[{"role": "user", "content": "Hi"}]]), "encode_chat"),
        (lambda g: g.generate([[1.5]]), "string or a list of token ids"),
        (lambda g: g.generate([b"bytes"]), "string or a list of token ids"),
        (lambda g: g.generate(["\udc80"]), "not valid Unicode"),
        (lambda g: g.generate(None), "must be a list"),
        (lambda g: g.generate(["a", "b"], [SamplingParams()]), "2 prompts and 1 SamplingParams"),
        (lambda g: g.generate(["a"], {"max_new_tokens": 3}), "must be a list"),
        (lambda g: g.score([("a", "")]), "continuation of pair 1 is empty"),
        (lambda g: g.score(["ab"]), "pairs"),
        (lambda g: g.model([[1]], past_key_values=g.model([[1]]).past_key_values), "Pass positions"),
        (lambda g: g.model([[9999]]), "input_ids"),
        (lambda g: g.warm_up(), "needs prompts"),
    ],
)
def test_bad_requests_are_refused_before_any_work(call, message):
    generator = Generator(*text_model())
    with pytest.raises(InputError, match=message):
        call(generator)
    assert not generator.engine.runner.programs.built


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"use_hpu_graph": True}, "Did you mean 'use_hpu_graphs'"),
        ({"bucket_internal": True}, "needs a positive bucket_size"),
        ({"batch_size": 0}, "batch_size"),
        ({"dtype": "int8"}, "dtype must be one of"),
        ({"device": "tpu"}, "device must be one of"),
        ({"device": "hpu"}, "needs Intel's Gaudi software"),
        ({"max_length": 10_000}, "context holds 256"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        Generator(tiny_model("llama"), **options)


def test_no_prompts_give_no_completions_and_one_string_is_one_prompt():
    generator = Generator(*text_model())
    assert generator.generate([]) == []
    assert generator.generate("abc", greedy(2)) == generator.generate(["abc"], greedy(2))


def with_stored(**settings):
    model = copy.deepcopy(text_model()[0])
    vars(model.generation_config).update(settings)
    return Generator(model, text_model()[1])


def test_a_checkpoints_unusable_sampling_settings_matter_only_when_sampling():
    generator = with_stored(top_k=-1)
    assert generator.generate("a", greedy(3)) == with_stored().generate("a", greedy(3))
    with pytest.raises(InputError, match=r"checkpoint's generation config.*top_k"):
        generator.generate("a", SamplingParams(do_sample=True))


def test_bad_words_leave_a_checkpoints_suppressed_tokens_banned():
    [first] = with_stored().generate("a", greedy(1))[0].token_ids
    params = SamplingParams(max_new_tokens=1, bad_words=["zzz"])
    assert with_stored(suppress_tokens=[first]).generate("a", params)[0].token_ids != [first]


def test_bad_words_from_an_iterator_hold_for_every_prompt():
    generator = with_stored()
    banned = generator.generate("a", greedy(1))[0].token_ids
    first, second = generator.generate(["a", "a"], SamplingParams(max_new_tokens=1, bad_words=iter([banned])))
    assert first.token_ids == second.token_ids != banned
