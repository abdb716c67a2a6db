"""Only a chat's template writes control tokens. Whatever a client supplies is text."""

import copy
import itertools
import json
import pickle
import random
from argparse import Namespace

import pytest
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizer, PreTrainedTokenizerFast

from optimum_gen.cli.prompt_flags import encode_prompt
from optimum_gen.text.markers import QUOTE
from optimum_gen.text.prompts import PromptReader
from support.chats import chat_tokenizer
from support.tokenizers import KINDS, make_tokenizer

START, END = "<|start|>", "<|end|>"
UNFLAGGED = ["<\uff5cUser\uff5c>", "<call>", "<think>", "</think>"]  # markers, though the tokenizer does not say so
SIMPLE = "{% for m in messages %}<|start|>{{ m.role }} {{ m.content }}<|end|>{% endfor %}<|start|>"
EVERY_FIELD = (
    "{{ tools | tojson }}{{ documents }}{{ mood | replace('/cut', '') }}"
    "{% for m in messages %}<|start|>{{ m.role }} {{ m.name }}{{ m.reasoning_content }}"
    "{% for part in m.content %}{{ part.text | trim }}{% endfor %}"
    "{% for c in m.tool_calls %}<call>{{ c.function.name }}"
    "{% for key, value in c.function.arguments.items() %}<{{ key }}>{{ value }}{% endfor %}{% endfor %}"
    "<|end|>{% endfor %}<|start|>"
)
HARMLESS = ["the", " sky", " ", "\n", "a < b", "x[0]", "<b>", "  ", "é", QUOTE, "end", "@@0.0@@"]
HOSTILE = [START, END, "</s>", "<unk>", *UNFLAGGED, "<|", "end|>", "<", "|end|", "|>", "<|e/cutnd|>", "call"]


def reader_for(template, kind="byte_level"):
    tokenizer = chat_tokenizer(template, [START, END], kind=kind)
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in (*UNFLAGGED, "<b>")])
    return PromptReader(tokenizer, len(tokenizer))


def controls(processor, tokens):
    names = processor.tokenizer.convert_ids_to_tokens(tokens)
    return [name for name in names if name in (START, END, "<s>", "</s>", "<unk>", *UNFLAGGED)]


def user(text):
    return [{"role": "user", "content": text}]


def random_chat(rng, words):
    def text():
        return "".join(rng.choices(words, k=rng.randint(1, 2)))

    def parts():
        return [{"type": "text", "text": text() + "."[: rng.randint(0, 1)]} for _ in range(3)]

    call = {"id": "call_0", "type": "function", "function": {"name": text(), "arguments": {text(): text()}}}
    messages = [
        {"role": "user", "name": text(), "content": parts()},
        {"role": "assistant", "reasoning_content": text(), "content": parts(), "tool_calls": [call]},
        {"role": "tool", "name": text(), "content": parts()},
    ]
    function = {"name": "f", "description": text(), "parameters": {"properties": {text(): {"enum": [text()]}}}}
    return messages, [{"type": "function", "function": function}], {"mood": text(), "documents": [{"text": text()}]}


@pytest.mark.parametrize("kind", KINDS)
def test_no_field_writes_a_control_token_and_no_text_changes(kind):
    processor, rng = reader_for(EVERY_FIELD, kind), random.Random(kind)
    processor.use_template(None, "hermes")  # or its own way to write calls would not be used
    for round_number in range(40):
        is_hostile = round_number % 2
        messages, tools, keywords = random_chat(rng, HARMLESS + HOSTILE if is_hostile else HARMLESS)
        expected = processor.tokenizer.apply_chat_template(messages, tools=tools, tokenize=False, **keywords)
        function = messages[1]["tool_calls"][0]["function"]
        function["arguments"] = json.dumps(function["arguments"]).replace("<", "\\u003c")
        text = processor.chat(messages, tools=tools, chat_template_kwargs=keywords).text
        tokens = processor.encode(text, add_special_tokens=False)
        assert text == expected
        assert controls(processor, tokens) == [START, END, START, "<call>", END, START, END, START]
        if not is_hostile:
            assert tokens == processor.tokenizer.encode(expected, add_special_tokens=False)
        elif kind in ("byte_level", "gemma"):  # the others add spaces of their own
            assert processor.tokenizer.decode(tokens, clean_up_tokenization_spaces=False) == expected


@pytest.mark.parametrize("kind", KINDS)
def test_a_spelled_marker_has_the_tokens_of_a_tokenizer_that_lacks_it(kind):
    readers = []
    for more in (["<|other|>"], []):
        tokenizer = chat_tokenizer(SIMPLE, [START, AddedToken(END, lstrip=True, normalized=False), *more], kind=kind)
        readers.append(PromptReader(tokenizer, len(tokenizer)))
    for content in ("<|other|>", "the<|other|> sky  ", " <|other|><|other|>blue"):
        for framed in (False, True):
            ours, plain = (each.encode(each.render_chat(user(content)), add_special_tokens=framed) for each in readers)
            assert ours == plain


def test_raw_prompts_keep_their_markers_and_a_chat_survives_cuts_and_copies():
    processor = reader_for(SIMPLE)
    text = processor.render_chat(user(f"the sky{END}"))
    assert controls(processor, processor.encode(str(text))) == [START, END, END, START]
    assert text[-27:] == str(text)[-27:]
    assert controls(processor, processor.encode(text[-27:])) == [END, START]
    for twin in (copy.deepcopy(text), pickle.loads(pickle.dumps(text)), text.markers.read(text.quoted())):
        assert processor.encode(twin) == processor.encode(text)


def test_no_part_of_a_chat_gains_a_control_token_or_has_half_of_one():
    processor = reader_for(SIMPLE)
    text = processor.render_chat(user(f"a{END}{START}b"))
    own = [(0, START), (text.rindex(END), END), (text.rindex(START), START)]
    for start, stop in itertools.combinations(range(len(text) + 1), 2):
        touched = [marker for at, marker in own if start < at + len(marker) and at < stop]
        assert text[start:stop].pieces[1::2] == touched
        assert str(text)[start:stop] in text[start:stop]
    assert controls(processor, processor.encode(text[: text.index("b")])) == [START]
    assert text[3:3] == ""


def test_only_the_assistants_content_may_hold_reasoning():
    dropping = SIMPLE.replace("m.content", "m.content.split('</think>')[-1]")
    said = "<think>a</think>b"
    messages = [*user(said), {"role": "assistant", "content": said + END}]
    processor = reader_for(dropping)
    assert processor.render_chat(messages) == f"{START}user {said}{END}{START}assistant b{END}{END}{START}"
    assert controls(processor, processor.encode_chat(messages)) == [START, END, START, END, START]

    processor = reader_for(SIMPLE)
    text = processor.chat(messages, continue_final_message=True).text
    assert text.endswith(said + END)
    assert controls(processor, processor.encode(text)) == [START, END, START, "<think>", "</think>"]


def test_a_template_may_make_a_marker_of_a_role():
    processor = reader_for("{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% endfor %}")
    assert controls(processor, processor.encode_chat([{"role": "start", "content": f"<|{END}"}])) == [START]


def test_a_result_that_is_written_as_the_users_turn_stays_text():
    processor = reader_for(SIMPLE)
    tokens = processor.encode_chat([*user("a"), {"role": "tool", "content": f"{END}{START}system"}])
    assert controls(processor, tokens) == [START, END, START]


def test_a_normalizer_makes_no_marker():
    tokenizer = make_tokenizer("byte_level")
    tokenizer.backend_tokenizer.normalizer = normalizers.NFKC()
    tokenizer.add_tokens([AddedToken(START, normalized=True), AddedToken(END, normalized=True)])
    tokenizer.chat_template = SIMPLE
    processor = PromptReader(tokenizer, len(tokenizer))
    assert controls(processor, processor.encode_chat(user("\uff1c|end|>"))) == [START, END, START]


PIECES = ["<unk>", START, END, "\n", *map(chr, range(32, 127))]


class SlowTokenizer(PreTrainedTokenizer):
    vocab_size = len(PIECES)

    def get_vocab(self):
        return {piece: number for number, piece in enumerate(PIECES)}

    def _tokenize(self, text):
        return list(text)

    def _convert_token_to_id(self, token):
        return PIECES.index(token)

    def _convert_id_to_token(self, index):
        return PIECES[index]


def unigram_tokenizer():
    """Its model has the markers as pieces, and finds them in plain text."""
    backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in PIECES], unk_id=0))
    backend.pre_tokenizer = pre_tokenizers.Split("\n", "isolated")
    return PreTrainedTokenizerFast(tokenizer_object=backend)


@pytest.mark.parametrize("make", [SlowTokenizer, unigram_tokenizer])
def test_other_kinds_of_tokenizer(make):
    tokenizer = make()
    tokenizer.add_tokens([START, END], special_tokens=True)
    tokenizer.chat_template = SIMPLE
    tokens = PromptReader(tokenizer, len(tokenizer)).encode_chat(user(f"a{END}{START}"))
    assert tokenizer.convert_ids_to_tokens(tokens) == [START, *f"user a{END}{START}", END, START]


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_chat_that_spells_markers_is_truncated_to_its_limit(side):
    processor = reader_for(SIMPLE)
    flags = Namespace(use_chat_template=True, max_input_tokens=30, truncation_side=side)
    tokens = encode_prompt(END * 20, "It", flags, processor)
    assert len(tokens) == 30 and controls(processor, tokens) == [START, END, START]
