"""What a request leaves unset comes from the generation config. transformers' `generate` is the reference."""

import copy
import functools
import logging
import random

import pytest
import torch

from optimum_gen import Generator, InputError, SamplingParams
from optimum_gen.diagnostics.tiny import tiny_model
from optimum_gen.engine.shapes import slots
from optimum_gen.loading.generation_config import FOR_BEAMS, FOR_SAMPLING, SETTINGS, UNSUPPORTED
from support.checkpoints import byte_tokenizer

PROMPT, BUDGET = [40, 41, 42], 10
CHAT = [{"role": "user", "content": "Hi"}]
TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"


@functools.cache
def plain_parts():
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = TEMPLATE
    return tiny_model("llama", vocab_size=len(tokenizer), num_hidden_layers=1), tokenizer


def with_settings(context=None, **settings):
    model = copy.deepcopy(plain_parts()[0])
    model.config.max_position_embeddings = context or model.config.max_position_embeddings
    vars(model.generation_config).update(settings, _from_model_config=False)
    return model


def generator_of(model, **options):
    return Generator(model, plain_parts()[1], **{"device": "cpu", "use_hpu_graphs": False} | options)


def reference(model, prompt=PROMPT, **keywords):
    ids = torch.tensor([prompt])
    made = model.generate(ids, attention_mask=torch.ones_like(ids), tokenizer=plain_parts()[1], **keywords)
    return made[0, len(prompt) :].tolist()


def tokens(model, prompt=PROMPT, options=None, **params):
    return generator_of(model, **options or {}).generate([prompt], SamplingParams(**params))[0].token_ids


@functools.cache
def usual(prompt=tuple(PROMPT)):
    return reference(with_settings(), list(prompt), max_new_tokens=BUDGET)


def a_letter_of_the_usual_text():
    texts = map(plain_parts()[1].decode, usual()[1:-1])
    return next(text for text in texts if len(text) == 1 and text.isascii() and text.isprintable() and text.strip())


CHANGES = {
    "stop_strings": lambda: {"stop_strings": [a_letter_of_the_usual_text()]},
    "min_length": lambda: {"min_length": len(PROMPT) + 6, "eos_token_id": usual()[2]},
    "begin_suppress_tokens": lambda: {"begin_suppress_tokens": usual()[:1]},
    "sequence_bias": lambda: {"sequence_bias": [[usual()[1:2], -50.0], [[77], 1.5]]},
    "num_beams": lambda: {"num_beams": 4},
    "forced_eos_token_id": lambda: {"forced_eos_token_id": 2},
    "repetition_penalty": lambda: {"repetition_penalty": 0.3},
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_setting_is_applied_as_by_transformers_and_can_be_ignored(name):
    settings = CHANGES[name]()
    model, without = with_settings(**settings), with_settings(**settings | {name: SETTINGS[name]})
    expected, otherwise = (reference(each, max_new_tokens=BUDGET) for each in (model, without))
    assert tokens(model, max_new_tokens=BUDGET) == expected != otherwise
    assert tokens(model, options={"ignore_generation_config": f"top_k,{name}"}, max_new_tokens=BUDGET) == otherwise


@pytest.mark.parametrize("seed", range(12))
def test_settings_combine_as_in_transformers_whatever_the_speed_options(seed):
    rng = random.Random(seed)
    prompt = rng.choice([PROMPT, [40]])
    plain = usual(tuple(prompt))
    possible = {
        "min_length": rng.randint(1, 14),
        "min_new_tokens": rng.randint(1, 4),
        "eos_token_id": rng.choice(plain),
        "begin_suppress_tokens": plain[:2],
        "forced_bos_token_id": 50,
        "forced_eos_token_id": 2,
        "sequence_bias": [[[rng.choice(plain)], rng.uniform(-3, 3)]],
        "repetition_penalty": 1.3,
        "suppress_tokens": plain[3:4],
    }
    model = with_settings(max_length=len(prompt) + 8, **dict(rng.sample(sorted(possible.items()), 5)))
    options = rng.choice([{}, {"page_size": 4}, {"prompt_lookup_num_tokens": 3}])
    assert tokens(model, prompt, options) == reference(model, prompt)


def test_a_text_that_a_forced_eos_cuts_says_so():
    generator = generator_of(with_settings(forced_eos_token_id=2, eos_token_id=2))
    [cut] = generator.generate([PROMPT], SamplingParams(max_new_tokens=3))
    assert (cut.token_ids, cut.finish_reason) == ([*usual()[:2], 2], "length")


def test_a_request_wins_over_the_checkpoint():
    model = with_settings(num_beams=4, max_length=5, min_length=9, repetition_penalty=0.3)
    assert tokens(model, max_new_tokens=BUDGET, num_beams=1, min_new_tokens=0, repetition_penalty=1.0) == usual()


def test_a_max_length_that_the_prompt_fills_does_not_count():
    processor = generator_of(with_settings(max_length=3)).processor
    assert processor.request(PROMPT, None).params.max_new_tokens == 100


@pytest.mark.parametrize("name", UNSUPPORTED)
def test_an_unsupported_setting_refuses_only_the_requests_that_it_would_change(name):
    model = with_settings(**{name: 3})
    processor = generator_of(model).processor
    greedy, sampled, beams = SamplingParams(), SamplingParams(do_sample=True), SamplingParams(num_beams=2)
    is_idle_when_greedy = name in (*FOR_SAMPLING, *FOR_BEAMS, "num_return_sequences")
    changed = beams if name in FOR_BEAMS else sampled if is_idle_when_greedy else greedy
    with pytest.raises(InputError, match=f"sets {name}, .* --ignore_generation_config {name} "):
        processor.request(PROMPT, changed)
    if is_idle_when_greedy:
        assert processor.request(PROMPT, greedy).prompt.token_ids == PROMPT
    assert (
        generator_of(model, ignore_generation_config=name).processor.request(PROMPT, changed).prompt.token_ids == PROMPT
    )


@pytest.mark.parametrize(
    ("settings", "params"),
    [
        ({"sequence_bias": [[[5, 6], 1.0]]}, {}),
        ({"sequence_bias": [[[5], 1.0]]}, {"num_beams": 2}),
        ({"forced_eos_token_id": 2}, {"num_beams": 2}),
        ({"num_beams": 2}, {"do_sample": True}),
    ],
)
def test_a_setting_that_cannot_be_applied_exactly_is_refused_with_its_cure(settings, params):
    [name] = settings
    with pytest.raises(InputError, match=f"--ignore_generation_config {name} "):
        tokens(with_settings(**settings), **params)
    assert tokens(with_settings(**settings), options={"ignore_generation_config": "all"}, max_new_tokens=2, **params)


def test_a_misspelt_name_cannot_be_ignored():
    with pytest.raises(InputError, match="cannot name 'topk'"):
        generator_of(with_settings(), ignore_generation_config="topk")


@pytest.mark.parametrize(
    "settings",
    [
        {"do_sample": True, "temperature": 0.6, "top_p": 0.9, "max_length": 4096, "eos_token_id": [1, 9]},
        {"do_sample": True, "temperature": 0.7, "top_p": 0.8, "top_k": 20, "repetition_penalty": 1.05},
        {"do_sample": False, "max_new_tokens": 2048, "cache_implementation": "hybrid"},
        SETTINGS,
    ],
    ids=["llama 3", "qwen instruct", "qwen base, gemma", "defaults written out"],
)
def test_ordinary_checkpoints_run_without_a_warning(settings, caplog):
    caplog.set_level(logging.WARNING)
    for do_sample in (False, True):
        assert tokens(with_settings(**settings), max_new_tokens=2, do_sample=do_sample)
    assert not caplog.text


def test_a_chat_has_the_room_that_is_left_unless_something_says_otherwise():
    def budget(model, **params):
        return generator_of(model).processor.request(PROMPT, SamplingParams(**params)).params.max_new_tokens

    model = with_settings(context=500)
    assert budget(model, is_chat=True) == 500 - len(PROMPT)
    assert budget(model) == budget(model, is_chat=True, ignore_eos=True) == 100
    assert budget(with_settings(context=500, max_new_tokens=7), is_chat=True) == 7


def test_a_short_chat_takes_a_small_slot_of_a_long_context():
    generator = generator_of(with_settings(context=131072), reuse_cache=True, batch_size=2)
    reply = generator.chat(CHAT, SamplingParams(logit_bias={plain_parts()[1].eos_token_id: 100}))
    assert reply.completion.finish_reason == "eos"
    assert generator.past_key_values[0][0].shape[2] == slots.SHORTEST_OPEN_SLOT


@pytest.mark.parametrize(
    "options",
    [{}, {"use_hpu_graphs": True}, {"prompt_lookup_num_tokens": 3}, {"assistant_model": "itself"}, {"page_size": 16}],
    ids=str,
)
def test_a_long_chat_outgrows_its_slot_and_keeps_its_tokens(options, monkeypatch):
    monkeypatch.setattr(slots, "SHORTEST_OPEN_SLOT", 64)
    monkeypatch.setattr(slots, "OPEN_SLOT_MARGIN", 8)
    model = with_settings(context=140, suppress_tokens=[plain_parts()[1].eos_token_id])
    options = {"assistant_model": model} if "assistant_model" in options else options
    completion = generator_of(model, **options).chat(CHAT).completion
    assert completion.token_ids == reference(model, completion.prompt_token_ids, max_length=140)
    assert completion.finish_reason == "length"


@pytest.mark.parametrize("options", [{}, {"max_length": 140}], ids=str)
def test_warm_up_covers_a_chat_to_its_end(options, monkeypatch):
    monkeypatch.setattr(slots, "SHORTEST_OPEN_SLOT", 64)
    monkeypatch.setattr(slots, "OPEN_SLOT_MARGIN", 8)
    model = with_settings(context=140, suppress_tokens=[plain_parts()[1].eos_token_id])
    generator, params = generator_of(model, reuse_cache=True, **options), SamplingParams(is_chat=True)
    generator.warm_up([PROMPT], params)
    warmed = generator.engine.runner.capacity
    [completion] = generator.generate([PROMPT], params)
    assert len(completion.token_ids) == 140 - len(PROMPT)
    assert generator.engine.runner.capacity == warmed
