"""Text to tokens and back, with each kind of tokenizer."""

import random
from argparse import Namespace

import pytest

from optimum_gen import SamplingParams
from optimum_gen.cli.prompt_flags import encode_prompt
from optimum_gen.engine.batch import TokenResult
from optimum_gen.text.detokenizer import decode
from optimum_gen.text.spelling import Offsets, Spelling
from support.plain import Generator
from support.scripted import scripted_model
from support.states import checked_sequence
from support.tokenizers import KINDS, SAMPLES, byte_token, make_tokenizer, random_tokens, true_text

SPARE_IDS = 5  # that the model has beyond the tokenizer's


@pytest.fixture(scope="module", params=KINDS)
def generator(request):
    return scripted(make_tokenizer(request.param), {})


def scripted(tokenizer, scripts):
    return Generator(scripted_model(scripts, len(tokenizer) + SPARE_IDS), tokenizer)


def added_text(tokenizer, prompt, tokens):
    """A character that the prompt begins and the tokens complete is theirs."""
    before, whole = true_text(tokenizer, prompt), true_text(tokenizer, prompt + tokens)
    return whole[len(before) - (not whole.startswith(before)) :]


def fed(sequence, tokens):
    streamed = ""
    while not sequence.finished:
        sequence.append(TokenResult(tokens[len(sequence.token_ids)]))
        streamed += sequence.output().text
    assert streamed == sequence.completion().text
    return streamed


def test_any_tokens_give_their_own_text_whole_or_streamed(generator):
    tokenizer, processor, rng = generator.tokenizer, generator.processor, random.Random(0)
    for _ in range(300):
        tokens, cut = random_tokens(rng, tokenizer, rng.randint(2, 60)), rng.random()
        at = rng.randrange(len(tokens))
        tokens[at:at] = [len(tokenizer) + 1] * rng.choice([0, 0, 1, 9])
        tokens = tokens[:60]
        cut = 1 + int(cut * (len(tokens) - 1))
        prompt, new = tokens[:cut], tokens[cut:]
        params, expected = SamplingParams(max_new_tokens=len(new)), added_text(tokenizer, prompt, new)
        for streams in (False, True):
            assert fed(checked_sequence(processor, prompt, params, streams=streams), new) == expected, (prompt, new)
        visible = list(filter(processor.vocabulary.has_text, tokens))
        assert decode(tokenizer, visible) == true_text(tokenizer, tokens)

        end = rng.choice(SAMPLES)
        params = SamplingParams(max_new_tokens=len(new), end_strings=[end])
        assert fed(checked_sequence(processor, prompt, params), new) == expected.partition(end)[0], (prompt, new, end)


def test_generate_and_stream_agree_at_every_cut(generator):
    tokenizer = generator.tokenizer
    prompt = tokenizer.encode("the sky")
    script = [*map(byte_token, "\né🙂".encode()), *random_tokens(random.Random(1), tokenizer, 8)]
    generator = scripted(tokenizer, {len(prompt): script})
    for budget in range(1, len(script) + 1):
        params = SamplingParams(max_new_tokens=budget)
        text = generator.generate([prompt], params)[0].text
        assert text == "".join(generator.stream(prompt, params)) == added_text(tokenizer, prompt, script[:budget])
        assert budget != 5 or text == "\né\ufffd"


def test_offsets_point_at_each_whole_tokens_text(generator):
    tokenizer, rng = generator.tokenizer, random.Random(3)
    spelling = Spelling(tokenizer, generator.processor.vocabulary.special_tokens)
    for _ in range(200):
        prompt, tokens = [1, *random_tokens(rng, tokenizer, rng.randint(0, 3))], random_tokens(rng, tokenizer, 12)
        text = added_text(tokenizer, prompt, tokens)
        for token, offset in zip(tokens, Offsets(spelling, prompt).of_generated(tokens), strict=True):
            name = spelling.name(token)
            if token not in spelling.special_ids and not name.startswith("bytes:"):
                assert text.startswith(name, offset) or (offset == 0 and text.startswith(name[1:])), (prompt, tokens)


@pytest.mark.parametrize("kind", KINDS)
def test_added_tokens_are_spelled_as_they_are_decoded(kind):
    tokenizer = make_tokenizer(kind)
    tokenizer.add_tokens(["▁▁▁", "<tool▁call>", "\n\n"])
    tokens = [byte_token(ord("a")), *range(len(tokenizer) - 3, len(tokenizer))]
    assert b"".join(map(Spelling(tokenizer, []).bytes_of, tokens)).decode() == tokenizer.decode(tokens)


@pytest.mark.parametrize("side", ["left", "right"])
def test_truncation_keeps_bos_and_a_chats_whole_characters(generator, side, monkeypatch):
    processor, text = generator.processor, "日本語" * 4
    monkeypatch.setattr(processor.tokenizer, "chat_template", "<s>[{{ messages[0].content }}]")
    for limit in range(12, 16):
        flags = {"max_input_tokens": limit, "truncation_side": side}
        tokens = encode_prompt("<s>" + text, "It", Namespace(use_chat_template=False, **flags), processor)
        assert (len(tokens), tokens[0], tokens.count(1)) == (limit, 1, 1)
        tokens = encode_prompt(text, "It", Namespace(use_chat_template=True, **flags), processor)
        kept = true_text(processor.tokenizer, tokens).strip("[]")
        assert len(tokens) <= limit and len(kept) >= 2
        assert kept == (text[: len(kept)] if side == "right" else text[-len(kept) :])


def test_a_run_of_bad_bytes_streams_as_it_comes(generator):
    sequence = checked_sequence(generator.processor, "a", SamplingParams(max_new_tokens=50), streams=True)
    for _ in range(40):
        sequence.append(TokenResult(byte_token(0xFF)))
    assert sequence.output().text == "\ufffd" * 39


def test_scored_tokens_spell_the_context_and_the_continuation(generator):
    rng = random.Random(2)
    for _ in range(100):
        text = "the" + "".join(rng.choices(SAMPLES, k=5))
        cut = rng.randrange(1, len(text))
        [(request, _)] = generator.processor.score_requests([(text[:cut], text[cut:])])
        assert true_text(generator.tokenizer, request.prompt.token_ids + request.task.continuations[0]) == text
        [(request, _)] = generator.processor.score_requests([(request.prompt.token_ids, text[cut:])])
        assert true_text(generator.tokenizer, request.prompt.token_ids + request.task.continuations[0]) == text


@pytest.mark.parametrize(
    ("word", "text"), [("blue", " blue"), ("blue", ".blue"), (" blue", " blue"), ("\n", "\n"), ("日", ".日")]
)
def test_a_bad_word_is_banned_as_it_is_spelled_inside_a_text(generator, word, text):
    *start, last = generator.tokenizer.encode("the sky" + text)
    assert last in checked_sequence(generator.processor, start, SamplingParams(bad_words=[word])).banned_tokens()


def test_shared_bad_words_are_tokenized_once_and_a_changed_list_again(generator):
    words = ["sky"]
    first, second = generator.processor.requests(["a", "b"], SamplingParams(bad_words=words))
    assert first.params.bad_words is second.params.bad_words
    words.append([9])
    assert 9 in checked_sequence(generator.processor, "a", SamplingParams(bad_words=words)).banned_tokens()


def test_a_prompt_with_its_own_bos_has_one(generator):
    tokenizer = generator.tokenizer
    for text in ["<s>the sky", "<s><s>the sky"]:
        assert generator.processor.encode(text) == tokenizer.encode(text, add_special_tokens=False)
    assert generator.processor.encode([1, 1, 9]) == [1, 1, 9]


def test_ids_beyond_the_tokenizer_can_be_banned(generator):
    size = len(generator.tokenizer)
    generator = scripted(generator.tokenizer, {1: [size, size + SPARE_IDS - 1, size - 1]})
    each = [SamplingParams(max_new_tokens=3, known_tokens_only=only) for only in (False, True)]
    free, limited = generator.generate([[9], [9]], each)
    assert (max(free.token_ids), max(limited.token_ids)) == (size + SPARE_IDS - 1, size - 1)
    assert not checked_sequence(generator.processor, [9], each[1]).needs_host


@pytest.mark.parametrize("size", [0, 1, 2, 3, 7])
def test_bans_equal_a_search_of_each_beams_whole_text(size):
    rng, processor = random.Random(size), Generator(scripted_model({}, 8)).processor
    for _ in range(20):
        words = [rng.choices(range(4), k=rng.randint(1, 5)) for _ in range(3)]
        params = SamplingParams(max_new_tokens=40, ignore_eos=True, no_repeat_ngram_size=size, bad_words=words)
        beams = [checked_sequence(processor, rng.choices(range(4), k=rng.randint(1, 20)), params)]
        for _ in range(39):
            beams.append(rng.choice(beams[-3:]).fork())
            beams[-1].append(TokenResult(rng.randrange(4)))
        for beam in beams:
            text = beam.prompt + beam.token_ids
            runs = words + [text[at : at + size] for at in range(len(text) - size + 1) if size]
            heads = [text[at:] for at in range(len(text) + 1)]
            assert beam.banned_tokens() == {run[-1] for run in runs if run[:-1] in heads}
