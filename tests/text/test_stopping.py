"""EOS, budgets, end strings and streams."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from optimum_gen import SamplingParams
from optimum_gen.engine.batch import TokenResult
from optimum_gen.text.vocabulary import Vocabulary
from support.checkpoints import byte_tokenizer
from support.plain import Generator
from support.scripted import scripted_model
from support.states import bare_sequence
from support.tokenizers import make_tokenizer

WORDS = ["Do", "ne!", "ab", "ba", "abc", "cé"]
TOKENIZER = byte_tokenizer(WORDS)
EOS = TOKENIZER.eos_token_id
ID_OF = {TOKENIZER.decode([token]): token for token in range(len(TOKENIZER))}


def ids(*pieces):
    return [token for piece in pieces for token in ([ID_OF[piece]] if piece in ID_OF else TOKENIZER.encode(piece))]


def scripted(scripts, eos=EOS, **options):
    return Generator(scripted_model(scripts, len(TOKENIZER), eos, filler=ID_OF["."]), TOKENIZER, **options)


def run(pieces, prompt="Q:", **settings):
    """The completion, after checking that a stream of the same request gives the same text."""
    generator, params = scripted({len(ids(prompt)): ids(*pieces)}), SamplingParams(**{"max_new_tokens": 12} | settings)
    [completion] = generator.generate([prompt], params)
    assert "".join(generator.stream(prompt, params)) == completion.text
    return completion


def test_rows_stop_on_their_own():
    generator = scripted({1: [9, EOS], 11: [9, 9, 9, 9, EOS]}, batch_size=3)
    completions = generator.generate([[9], [9] * 11, [9] * 21], SamplingParams(max_new_tokens=8))
    assert [(len(each.token_ids), each.finish_reason) for each in completions] == [
        (2, "eos"),
        (5, "eos"),
        (8, "length"),
    ]
    assert completions[0].token_ids == [9, EOS]


def test_a_pad_id_that_equals_eos_ends_nothing():
    model = scripted_model({3: list(range(10, 20))}, len(TOKENIZER), pad_token_id=EOS)
    generator = Generator(model, TOKENIZER, bucket_size=16, batch_size=2)
    assert generator.generate([[9] * 3], SamplingParams(max_new_tokens=10))[0].token_ids == list(range(10, 20))


def test_any_listed_eos_stops_and_id_zero_is_an_ordinary_token():
    generator = Generator(scripted_model({1: [0, 2, 5], 11: [0, 9]}, 20, eos_token_id=[5, 9]), batch_size=2)
    completions = generator.generate([[3], [3] * 11], SamplingParams(max_new_tokens=8))
    assert [completion.token_ids for completion in completions] == [[0, 2, 5], [0, 9]]


def test_eos_is_passed_with_ignore_eos_and_forbidden_before_min_new_tokens():
    assert run(["a", "</s>", "b"], ignore_eos=True, max_new_tokens=3).token_ids == ids("a", "</s>", "b")
    completion = run(["a", "</s>", "</s>", "b"], min_new_tokens=2)
    assert (len(completion.token_ids), completion.finish_reason) == (3, "eos")
    assert completion.token_ids[1] != EOS


def test_an_end_string_matches_inside_a_token():
    completion = run(["x", "Do", "ne!", "x"], end_strings=["Done"])
    assert (completion.text, completion.finish_reason) == ("x", "end_string")
    assert completion.token_ids == ids("x", "Do", "ne!")
    assert run(["x", "Do", "ne!", "x"], end_strings=["Done"], include_end_string=True).text == "xDone"


def test_an_end_string_needs_all_of_its_tokens():
    completion = run("axabcy", end_strings=["abc"])
    assert (completion.text, completion.token_ids) == ("ax", ids(*"axabc"))


@pytest.mark.parametrize("prompt", ["xyz!", "!xyz", "!xy"])
def test_an_end_string_never_matches_the_prompt(prompt):
    assert run("z12", prompt, end_strings=["xyz"], max_new_tokens=3).text == "z12"


def test_there_is_no_end_string_by_default():
    assert run("<|endoftext|>\n\n", max_new_tokens=15).text == "<|endoftext|>\n\n"


def test_a_possible_start_of_an_end_string_is_released_at_the_end():
    assert run("12xy", end_strings=["xyz"], max_new_tokens=4).text == "12xy"
    assert run(["x", "y", "</s>"], end_strings=["xyz"]).text == "xy"


def test_the_endoftext_alias_means_the_tokenizers_eos():
    generator = scripted({1: ids("a", "</s>", "b")}, eos=[4])
    [plain, aliased] = generator.generate(
        [[9], [9]], [SamplingParams(max_new_tokens=3), SamplingParams(max_new_tokens=3, end_strings=["<|endoftext|>"])]
    )
    assert (plain.text, plain.finish_reason) == ("ab", "length")
    assert (aliased.text, aliased.finish_reason) == ("a", "eos")


@pytest.mark.parametrize("as_token", [True, False])
@pytest.mark.parametrize("eos_alias", [True, False])
def test_endoftext_stops_on_itself_where_it_is_not_eos(as_token, eos_alias):
    tokenizer = make_tokenizer("gemma", additional_special_tokens=["<|endoftext|>"] * as_token)
    script = tokenizer.encode("a<|endoftext|>b", add_special_tokens=False)
    generator = Generator(scripted_model({1: script}, len(tokenizer)), tokenizer)
    params = SamplingParams(max_new_tokens=20, end_strings=["<|endoftext|>"], eos_alias=eos_alias)
    [completion] = generator.generate([[9]], params)
    assert (completion.text, completion.finish_reason, completion.token_ids) == ("a", "end_string", script[:-1])


def test_without_the_alias_endoftext_does_not_stop_at_eos():
    settings = {"end_strings": ["<|endoftext|>"], "ignore_eos": True, "max_new_tokens": 3}
    assert [run(["a", "</s>", "b"], eos_alias=alias, **settings).text for alias in (True, False)] == ["a", "ab"]


def test_a_chat_ends_at_the_tokenizers_eos_that_the_generation_config_omits():
    generator = scripted({1: ids("a", "</s>", "b", "</s>", "c")}, eos=[4])
    settings = [{}, {"is_chat": True}, {"is_chat": True, "ignore_eos": True}, {"is_chat": True, "min_new_tokens": 2}]
    completions = generator.generate([[9]] * 4, [SamplingParams(max_new_tokens=5, **each) for each in settings])
    assert [len(each.token_ids) for each in completions] == [5, 2, 5, 4]
    assert completions[-1].token_ids.count(EOS) == 1


def test_min_new_tokens_holds_back_end_strings_on_request():
    assert run("1,2,3,4,", end_strings=[","], min_new_tokens=4).text == "1"
    for least, text in [(3, "1,2"), (4, "1,2,3")]:
        assert run("1,2,3,4,", end_strings=[","], min_new_tokens=least, hold_end_strings=True).text == text


def test_a_stream_holds_back_only_what_may_become_an_end_string():
    generator = scripted({1: ids(*"xxxyxz", "\n", "<user>", "q")})
    params = SamplingParams(max_new_tokens=9, end_strings=["xxz", "xy!", "\n<user>a"])
    assert list(generator.stream([9], params)) == ["x", "x", "xy", "xz", "\nq"]


def test_an_end_string_may_name_a_special_token():
    script = ["a", "\n", "<user>", "b", "c"]
    assert run(script, max_new_tokens=5).text == "a\nbc"
    assert run(script, end_strings=["<user>"]).text == "a\n"
    assert run(script, end_strings=["\n<user>b"]).text == "a"
    assert run(script, end_strings=["<user>"], include_end_string=True).text == "a\n<user>"


def test_a_stream_holds_back_half_a_character():
    generator = scripted({1: ids("日本")})
    assert list(generator.stream([9], SamplingParams(max_new_tokens=6))) == ["日", "本"]


def test_text_keeps_the_space_that_sentencepiece_drops_from_a_start():
    vocabulary = {"<unk>": 0, "▁one": 1, "▁two": 2, "<0xC3>": 3, "<0xA9>": 4}
    backend = Tokenizer(models.BPE(vocabulary, merges=[], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend)
    script = [2, *[3, 4] * 9, 1]
    generator = Generator(scripted_model({1: script}, 5, eos_token_id=0, filler=1), tokenizer)
    params = SamplingParams(max_new_tokens=len(script))
    assert generator.generate([[1]], params)[0].text == " two" + "é" * 9 + " one"
    assert "".join(generator.stream([1], params)) == " two" + "é" * 9 + " one"


@settings(max_examples=400, derandomize=True, deadline=None)
@given(
    pieces=st.lists(st.sampled_from(["a", "b", "c", "é", "日", "<user>", *WORDS]), min_size=1, max_size=14),
    ends=st.lists(st.text("abcé日", min_size=1, max_size=4), max_size=3),
    include=st.booleans(),
)
def test_end_strings_act_as_a_search_of_the_whole_text(pieces, ends, include):
    tokens = ids(*pieces)
    params = SamplingParams(max_new_tokens=len(tokens), end_strings=ends, include_end_string=include)
    vocabulary = Vocabulary(TOKENIZER, frozenset([EOS]), {ID_OF["<user>"]: "<user>"})
    sequence, streamed = bare_sequence(ids("abc"), params, vocabulary, streams=True), ""
    while not sequence.finished:
        sequence.append(TokenResult(tokens[len(sequence.token_ids)]))
        streamed += sequence.output().text

    texts = [TOKENIZER.decode(tokens[:count], skip_special_tokens=True) for count in range(1, len(tokens) + 1)]
    matches = [(texts[-1].find(end) + len(end), texts[-1].find(end)) for end in ends if end in texts[-1]]
    completion = sequence.completion()
    assert streamed == completion.text
    if matches:
        stop, start = min(matches)
        assert (completion.text, completion.finish_reason) == (texts[-1][: stop if include else start], "end_string")
        assert len(completion.token_ids) == 1 + [any(end in text for end in ends) for text in texts].index(True)
    else:
        assert (completion.text, completion.finish_reason) == (texts[-1], "length")
