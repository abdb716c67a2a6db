"""An answer is split into reasoning, content and calls, in the same way however it is cut."""

import functools
import random
import sys

import pytest
import transformers

from support.chats import ASK, MARKERS, chat_reader, parsed, tools

ARGUMENTS = '{"city": "a\\"}]</tool_call>\\\\", "n": [1e999, {}]}'
CALL = f'{{"name": "weather", "arguments": {ARGUMENTS}}}'
LLAMA = CALL.replace("arguments", "parameters")
HERMES = f"<tool_call>\n{CALL}\n</tool_call>"
UNKNOWN = HERMES.replace("weather", "other")
processor = functools.cache(chat_reader)


@pytest.mark.parametrize(
    ("template", "text", "reasoning", "content", "count"),
    [
        ("hermes", f"{HERMES}\n{HERMES}\n", "", "", 2),
        ("hermes", f"Let me see.\n{HERMES} Done.", "", "Let me see. Done.", 1),
        ("hermes", HERMES[:-4], "", "", 1),
        ("hermes", f"<tool_call>{{broken</tool_call>{HERMES}", "", "<tool_call>{broken</tool_call>", 1),
        ("plain", HERMES, "", "", 1),
        ("llama3", LLAMA, "", "", 1),
        ("llama3", f"<|python_tag|>{LLAMA}; {LLAMA}", "", "", 2),
        ("mistral", f"[TOOL_CALLS] [{CALL}, {CALL}]", "", "", 2),
        ("mistral", f"So[TOOL_CALLS]weather[ARGS]{ARGUMENTS}[TOOL_CALLS]weather{ARGUMENTS}", "", "So", 2),
        ("mistral", f"[TOOL_CALLS]weather[CALL_ID]a1b2c3d4e[ARGS]{ARGUMENTS}", "", "", 1),
        ("granite", f"<|tool_call|>[{CALL}]", "", "", 1),
        ("granite", f"<tool_call>[{CALL},{CALL}]", "", "", 2),
        ("granite", f" [{CALL}]", "", "", 1),
        ("may think", f"<think>\nOr {HERMES}?\n</think>\n\n{HERMES}", f"Or {HERMES}?", "", 1),
        ("may think", " A <think>b</think>", "", " A <think>b</think>", 0),
        ("thinks", "Hm, so.\n</think>\n\nYes </think>", "Hm, so.", "Yes </think>", 0),
        ("thinks", f"Or {HERMES}? Yes.\n{HERMES}\n{HERMES}", f"Or {HERMES}? Yes.", "", 2),
        ("thinks", f"Or {HERMES}? No.", f"Or {HERMES}? No.", "", 0),
        ("thinks", "Cut short", "Cut short", "", 0),
    ],
)
def test_each_format_is_read(template, text, reasoning, content, count):
    chat = processor(template).chat(ASK, tools=tools())
    assert parsed(chat, text) == parsed(chat, *text) == (reasoning, content, [("weather", ARGUMENTS)] * count)


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("hermes", " Write <tool_call> and then JSON. \n"),
        ("llama3", LLAMA.replace("weather", "other")),
        ("hermes", '<tool_call>{"name": "weather", "arguments": [1]}</tool_call>'),
        ("hermes", "<tool_call>" + "[" * 5000 + "]" * 5000),
        ("hermes", f"{CALL} <think>a</think> <tool_"),
        ("llama3", '{"name": "weather", "age": 3}'),
        ("llama3", f"Write {LLAMA}"),
        ("granite", "[] [a link](there)"),
    ],
    ids=lambda value: value[:20],
)
def test_what_only_looks_like_a_call_stays_text(template, text):
    assert parsed(processor(template).chat(ASK, tools=tools()), text) == ("", text, [])


def test_a_call_to_an_unknown_tool_is_delivered():
    assert parsed(processor("hermes").chat(ASK, tools=tools()), UNKNOWN) == ("", "", [("other", ARGUMENTS)])


def test_calls_are_read_only_as_far_as_they_were_asked_for():
    chat = functools.partial(processor("hermes").chat, ASK)
    assert parsed(chat(), HERMES) == ("", HERMES, [])
    assert parsed(chat(tools=tools(), parallel_tool_calls=False), HERMES * 2) == ("", "", [("weather", ARGUMENTS)])


@pytest.mark.parametrize("choice", ["none", {"type": "allowed_tools", "mode": "auto", "tools": []}])
def test_a_call_that_was_forbidden_is_neither_a_call_nor_an_answer(choice):
    keywords = {"tools": tools(), "tool_choice": choice}
    chat, text = chat_reader("hermes", MARKERS).chat(ASK, **keywords), f"Let me see.\n{HERMES}"
    assert parsed(chat, text) == parsed(chat, *text) == ("", "Let me see.", [])
    assert "<tool_call>" in chat.params().keep_tokens
    assert parsed(processor("thinks").chat(ASK, **keywords), text) == ("Let me see.", "", [])
    assert parsed(processor("llama3").chat(ASK, **keywords), LLAMA) == ("", "", [])
    as_json = processor("llama3").chat(ASK, response_format={"type": "json_object"}, **keywords)
    assert parsed(as_json, LLAMA) == ("", LLAMA, [])


@pytest.mark.parametrize("template", ["hermes", "llama3", "mistral", "granite", "may think", "thinks"])
def test_no_cut_changes_the_result_and_no_text_is_lost(template):
    rng, chat, with_calls = random.Random(1), processor(template).chat(ASK, tools=tools()), 0
    parts = [
        *MARKERS,
        *' \n"\\;{}[]<é',
        "<think>",
        "</think>",
        "weather",
        HERMES,
        UNKNOWN,
        CALL,
        f"[TOOL_CALLS][{CALL}]",
    ]
    for _ in range(300):
        text = "".join(part[: rng.choice([None, None, None, 5])] for part in rng.choices(parts, k=rng.randrange(9)))
        text = rng.choice(["", "</think>", "<|tool_call|>[" + CALL + "]", LLAMA]) + text
        cuts = sorted(rng.choices(range(len(text) + 1), k=rng.randrange(12)))
        whole = parsed(chat, text)
        assert parsed(chat, *(text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True))) == whole
        assert parsed(chat, *text) == whole
        assert whole[2] or whole[1] == text or "think" in template
        with_calls += bool(whole[2])
    assert with_calls > 10


@pytest.mark.parametrize("unit", ["<tool_call>", '<tool_call>{"a', " ", "[", "a ", HERMES])
def test_the_work_grows_with_the_text(unit):
    chat = processor("hermes").chat(ASK, tools=tools())

    def work(count):
        events = []
        sys.setprofile(lambda *_: events.append(None))
        try:
            parsed(chat, *("<tool_call>" + unit * count))
        finally:
            sys.setprofile(None)
        return len(events)

    assert work(80) < 4.2 * work(20)


def test_a_tokenizer_that_describes_its_responses_is_read_by_transformers():
    own = chat_reader("plain", ["<call:", "<mind>", "<other>"])
    call = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    calls = {"open_pattern": r"<call:(?P<name>\w+)>", "close": "</call>", "content": "json", "transform": call}
    fields = {
        "thinking": {"open": "<mind>", "close": "</mind>"},
        "tool_calls": calls | {"repeats": True},
        "content": {},
    }
    described = {"response_template": {"start_anchor": "[assistant]", "fields": fields}}
    own.tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=own.tokenizer.backend_tokenizer, chat_template=own.tokenizer.chat_template, **described
    )
    chat, good = own.chat(ASK, tools=tools()), '<call:weather>{"days": 2}</call>'
    if not hasattr(own.tokenizer, "get_response_parser"):  # transformers 4
        assert parsed(chat, good + HERMES) == ("", good, [("weather", ARGUMENTS)])
        return
    assert chat.params().keep_tokens == ("<call:", "<mind>")
    text = f"<mind> Hm </mind>\nSo < {good}\n"
    assert parsed(chat, text) == parsed(chat, *text) == ("Hm", "So <", [("weather", '{"days": 2}')])
    for text in ("A " + good.replace("2", "") + " b", good[:20]):
        assert parsed(chat, text) == parsed(chat, *text) == ("", text, [])
    held = own.chat(ASK, response_format={"type": "json_object"})
    assert (held.params().reasoning_end, parsed(held, "<mind>a</mind>{}")) == ("</mind>", ("a", "{}", []))
