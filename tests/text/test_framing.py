"""The markers around an answer are no part of it: no end string matches in them, and no limit leaves half of one."""

import random

import pytest

from optimum_gen import SamplingParams
from optimum_gen.text.framing import FramingFilter
from optimum_gen.text.output_text import OutputText
from optimum_gen.text.prompts import PromptReader
from optimum_gen.text.reasoning_tracker import Piece
from optimum_gen.text.vocabulary import Vocabulary
from support.chats import ASK, chat_tokenizer

MARKERS = ["<|channel|>", "<|message|>", "<|start|>", "<|end|>", "<|START_RESPONSE|>", "<|END_RESPONSE|>"]
TOKENIZER = chat_tokenizer("plain", MARKERS)
ANALYSIS = "<|channel|>analysis<|message|>A final look.<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"


def chat_in(name):
    return PromptReader(TOKENIZER, len(TOKENIZER), tool_format=name).chat(ASK)


def ids(text):
    return TOKENIZER.encode(text, add_special_tokens=False)


@pytest.mark.parametrize(
    ("name", "text", "stop", "content", "found"),
    [
        ("harmony", f"{ANALYSIS}{FINAL}The final word", "final", "The ", True),
        ("harmony", f"{FINAL}1 < 2 | 3", "|", "1 < 2 ", True),
        ("harmony", f"{ANALYSIS}{FINAL}1 <", "<", "1 ", True),
        ("harmony", f"<|channel|>commentary<|message|>So<|end|><|start|>assistant{FINAL}on", "a", "Soon", False),
        ("harmony", f"{FINAL}One<|end|>Two", "<|end|>", "One", True),
        ("command", "<|START_RESPONSE|>Yes<|END_RESPONSE|>", "END", "Yes", False),
    ],
)
def test_end_strings_pass_over_the_framing(name, text, stop, content, found):
    chat, tokens = chat_in(name), ids(text)
    vocabulary = Vocabulary(TOKENIZER, frozenset(), {ids(marker)[0]: marker for marker in MARKERS})
    output = OutputText(vocabulary, ids("Hi"), chat.params(SamplingParams(end_strings=[stop])), [stop])
    for count in range(1, len(tokens) + 1):
        output = output.fork()
        output.update(tokens[:count], ends_in_eos=False, is_last=count == len(tokens))
    assert chat.parser().feed(output.whole, last=True).content == content
    assert output.stop_string == (stop if found else None)


def test_the_filter_loses_no_text_however_it_is_cut():
    draw = random.Random(0)
    for _ in range(300):
        text = "".join(draw.choices(["<a>b", "<a>", "<", "a>", "b", " "], k=draw.randrange(9)))
        cuts = sorted(draw.choices(range(len(text) + 1), k=4))
        framing, pieces = FramingFilter(["<a>b"]), []
        for start, stop in zip([0, *cuts], [*cuts, len(text)], strict=True):
            pieces += framing.sort([Piece(text[start:stop])])
        pieces += framing.release()
        assert "".join(piece.text for piece in pieces) == text
        assert "".join(piece.text for piece in pieces if piece.is_answer) == text.replace("<a>b", "")


def test_a_limit_at_any_token_leaves_no_markup_in_the_answer():
    chat, tokens = chat_in("harmony"), ids(f"{ANALYSIS}{FINAL}1 <")
    for count in range(len(tokens) + 1):
        delta = chat.parser().feed(TOKENIZER.decode(tokens[:count]), last=True, is_cut=True)
        assert "1 <".startswith(delta.content) and "A final look.".startswith(delta.reasoning)
    assert delta.content == "1 <"
