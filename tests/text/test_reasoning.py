"""Reasoning is not the answer: end strings act behind it, its tokens are counted, and a budget closes it."""

import dataclasses
import pickle
import random

import pytest

from optimum_gen import Generator, InputError, SamplingParams
from optimum_gen.diagnostics.tiny import tiny_model
from optimum_gen.request import Generate
from optimum_gen.text.reasoning_tracker import Piece, ReasoningTracker
from support.chats import ASK, chat_tokenizer
from support.scripted import scripted_model
from support.tokenizers import KINDS, make_tokenizer

MARKERS = ["<think>", "</think>"]
THOUGHT = "<think>a\n\nb</think>"


def scripted(answer, template="may think", special=False, **options):
    tokenizer = chat_tokenizer(template, MARKERS, special)
    start = len(tokenizer.encode(tokenizer.apply_chat_template(ASK, tokenize=False, add_generation_prompt=True)))
    start -= len(tokenizer.encode(""))  # a chat gets no BOS
    script = [*tokenizer.encode(answer, add_special_tokens=False), tokenizer.eos_token_id]
    return Generator(scripted_model({start: script}, len(tokenizer)), tokenizer, device="cpu", **options)


def count(generator, text):
    return len(generator.tokenizer.encode(text, add_special_tokens=False))


@pytest.mark.parametrize(
    ("template", "special", "reasoning", "rest", "content"),
    [
        ("may think", False, THOUGHT, "\n\nc\n\nd", "c"),
        ("may think", True, "\n\n" + THOUGHT, "c\n\nd", "c"),
        ("thinks", False, "a\n\nb</think>", "\n\nc\n\nd", "c"),
        ("may think", False, "", "<th\n\nd", "<th"),
        ("may think", False, "", "\n\nd", ""),
    ],
)
def test_end_strings_act_behind_the_reasoning(template, special, reasoning, rest, content):
    generator, params = scripted(reasoning + rest, template, special), SamplingParams(end_strings=["\n\n"])
    reply = generator.chat(ASK, params)
    assert (reply.content, reply.reasoning) == (content, "a\n\nb" if reasoning else None)
    assert reply.completion.finish_reason == "end_string"
    assert reply.completion.reasoning_tokens == count(generator, reasoning)
    assert generator.chat(ASK).completion.reasoning_tokens == count(generator, reasoning)


def test_how_a_text_is_cut_into_tokens_does_not_move_the_answer():
    draw = random.Random(0)
    for _ in range(500):
        text = "".join(draw.choices(["<t>", "</t>", "<", "</", "t>", " ", "\n", "a"], k=draw.randrange(9)))
        opener = draw.choice(["<t>", None])
        expected = text
        if opener is None or text.lstrip().startswith(opener):
            expected = text.partition("</t>")[2].lstrip()
        cuts = sorted(draw.choices(range(len(text) + 1), k=4))
        tracker, pieces = ReasoningTracker(opener, "</t>"), []
        for number, (start, stop) in enumerate(zip([0, *cuts], [*cuts, len(text)], strict=True), 1):
            pieces += tracker.sort(Piece(text[start:stop]), number)
        pieces += tracker.release()
        assert "".join(piece.text for piece in pieces) == text
        assert "".join(piece.text for piece in pieces if piece.is_answer) == expected


@pytest.mark.parametrize(("budget", "reasoning"), [(0, None), (2, "xy"), (9, "xyzw")])
def test_a_budget_closes_the_reasoning(budget, reasoning):
    reply = scripted("<think>xyzw</think>c").chat(ASK, SamplingParams(thinking_token_budget=budget))
    assert reply.reasoning == reasoning
    assert reply.completion.reasoning_tokens == len(reasoning or "") + 2


def test_a_budget_needs_markers_unless_a_chat_does_not_reason():
    generator, params = scripted("c"), SamplingParams(thinking_token_budget=0, max_new_tokens=2)
    assert generator.chat(ASK, params).content == "c"
    assert generator.chat(ASK, params, reasoning_effort="none").reasoning is None
    with pytest.raises(InputError, match="thinking_token_budget needs"):
        generator.generate("a", params)
    with pytest.raises(InputError, match="Beam search does not take thinking_token_budget"):
        params.updated(num_beams=2)


def test_a_marker_of_several_tokens_is_forced_under_drafts_constraints_bans_and_resuming():
    tokenizer = make_tokenizer("byte_level")
    model = tiny_model("llama", vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id)
    closer = tokenizer.encode("</t>", add_special_tokens=False)
    base = SamplingParams(reasoning_end="</t>", thinking_token_budget=3, max_new_tokens=12, min_new_tokens=4)
    all_params = [
        base,
        base.updated(do_sample=True, seed=1, no_repeat_ngram_size=1, bad_words=[closer[:1]]),
        base.updated(allowed_token_ids=tokenizer.convert_tokens_to_ids(list("xy"))),
        base.updated(choices=["7"], logit_bias={tokenizer.convert_tokens_to_ids("x"): 100}),
    ]
    prompts = ["x y x y x y x"] * len(all_params)
    generator = Generator(model, tokenizer, device="cpu", batch_size=4)
    done = generator.generate(prompts, all_params)
    for completion in done:
        assert completion.token_ids[3 : completion.reasoning_tokens] == closer
    assert set(done[2].text.replace("</t>", "")) <= set("xy")
    assert done[3].text.replace("\n", "") == "xxx</t>7"

    request = generator.processor.request(prompts[0], base)
    resumed = dataclasses.replace(request, task=Generate(request.params, tuple(done[0].token_ids[:4])))
    outputs = []
    generator.session.submit(pickle.loads(pickle.dumps(resumed)), outputs.append)
    while not (outputs and outputs[-1].is_last):
        generator.session.step()
    assert outputs[-1].result == done[:1] and outputs[-1].reasoning_tokens == done[0].reasoning_tokens

    drafting = Generator(model, tokenizer, device="cpu", batch_size=4, prompt_lookup_num_tokens=3)
    assert drafting.generate(prompts, all_params) == done


@pytest.mark.parametrize("kind", KINDS)
def test_hidden_markers_that_mix_special_tokens_and_text(kind):
    tokenizer = chat_tokenizer("plain", ["<|end|>", "<|start|>"], kind=kind)
    generator = Generator(scripted_model({}, len(tokenizer)), tokenizer, device="cpu")
    closer = "<|end|><|start|>the"
    [done] = generator.generate("a", SamplingParams(reasoning_end=closer, thinking_token_budget=2, max_new_tokens=12))
    assert tokenizer.decode(done.token_ids[2 : done.reasoning_tokens]).replace(" ", "") == closer
    assert done.reasoning_tokens < len(done.token_ids)
