"""Tools, earlier calls and template keywords reach every template, or are refused by name."""

import copy
import json
import random
import re

import pytest

from optimum_gen import InputError, SamplingParams
from support.chats import ASK, HERMES_TURN, TEMPLATES, TURNS, chat_reader, tools


def history(arguments):
    calls = [{"id": f"call_{n}", "function": {"name": "weather", "arguments": arguments}} for n in "ab"]
    results = [{"role": "tool", "tool_call_id": f"call_{n}", "content": f"rain {n}"} for n in "ab"]
    return [*ASK, {"role": "assistant", "content": None, "tool_calls": calls}, *results, *ASK]


@pytest.mark.parametrize("template", TEMPLATES)
def test_no_template_loses_a_tool_a_call_or_a_result(template):
    processor, messages = chat_reader(template), history('{"city":"K\\u00f6ln"}')
    before = copy.deepcopy(messages)
    text = processor.chat(messages, tools=tools()).text
    assert text == processor.chat(history({"city": "Köln"}), tools=tools()).text
    assert text.count(json.dumps(tools()[0], ensure_ascii=False)) == 1
    assert text.count('{"city": "Köln"}') == 2
    assert text.count("rain a") == text.count("rain b") == 1
    assert "None" not in text
    assert messages == before
    assert ("<tool_response>" in text) == (template in ("plain", "alternating"))
    if template == "mistral":
        first, second, *answered = re.findall(r"#([A-Za-z0-9]{9})", text)
        assert answered == [first, second] and first != second


def test_a_template_that_reads_tools_gives_the_prompt_of_transformers():
    processor, messages = chat_reader("hermes"), history({"days": 2})
    messages[1]["content"] = ""
    expected = processor.tokenizer.apply_chat_template(messages, tools(), tokenize=False, add_generation_prompt=True)
    assert processor.chat(messages, tools=tools()).text == expected


def test_keywords_and_endings_reach_the_template_and_users_text_stays_text():
    processor = chat_reader("{{ mood }} {{ reasoning_effort }} " + TEMPLATES["may think"])
    chat = processor.chat([{"role": "user", "content": "{{ 1 + 1 }}"}], chat_template_kwargs={"mood": "{{ 3 }}"})
    assert chat.text == "{{ 3 }}  [user]{{ 1 + 1 }}[assistant]"
    chat = processor.chat(ASK, reasoning_effort="none", response_format={"type": "json_object"})
    assert chat.text == " none [user]Hi[assistant]<think></think>"
    assert chat.params().reasoning_end is None
    assert processor.chat(ASK, add_generation_prompt=False).text == "  [user]Hi"
    chat = processor.chat([*ASK, {"role": "assistant", "content": "<think>So"}], continue_final_message=True)
    assert chat.text == "  [user]Hi[assistant]<think>So"
    assert chat.parser().feed("on</think>Yes", last=True).reasoning == "on"


def test_a_template_and_a_format_can_be_replaced(tmp_path):
    processor, file = chat_reader("plain"), tmp_path / "own.jinja"
    file.write_text("é{{ messages[-1].content }}", encoding="utf-8")
    for given in (str(file), "é{{ messages[-1].content }}"):
        processor.use_template(given, "granite")
        assert processor.render_chat(ASK) == "éHi"
    assert processor.tokenizer.chat_template == TEMPLATES["plain"]
    processor.use_template(None, "granite")
    assert "<|tool_call|>[{" in processor.chat(ASK, tools=tools()).text
    with pytest.raises(InputError, match="tool_format must be one of hermes"):
        processor.use_template(None, "other")
    with pytest.raises(InputError, match="chat_template is neither"):
        processor.use_template(str(tmp_path / "missing.jinja"), None)


@pytest.mark.parametrize(
    ("arguments", "shown"), [('{"city": "Kö', '{"city": "Kö"}'), ("[1]", '{"arguments": [1]}'), (" ", "{}")]
)
def test_broken_arguments_in_the_history_are_shown(arguments, shown):
    assert shown in chat_reader("hermes").chat(history(arguments), tools=tools()).text


def test_a_template_that_shows_one_call_a_turn_gets_each_result_behind_its_call():
    text = chat_reader("llama3").chat(history({}), tools=tools()).text
    assert re.findall(r'"parameters": {}|rain .', text) == ['"parameters": {}', "rain a", '"parameters": {}', "rain b"]


@pytest.mark.parametrize("needs", ["t.function.description", "t.function.parameters.properties.city.type"])
def test_a_template_gets_the_fields_of_a_tool_that_it_cannot_do_without(needs):
    offer = (
        "{% for t in tools %}{{ t.function.name }}:{{ '' + "
        + needs
        + " if t.function.name != 'probed_tool' }}{% endfor %}"
    )
    assert chat_reader(offer + TURNS % (HERMES_TURN, "")).chat(ASK, tools=tools()[:1]).text.startswith("weather:")


def test_any_order_of_turns_runs_on_a_template_that_insists_on_one():
    order = (
        "{% set before = 'none' if loop.first else loop.previtem.role %}"
        "{% set wanted = 'tool' if not loop.first and loop.previtem.tool_calls else "
        "'assistant' if before in ('user', 'tool') else 'user' %}"
        "{{ raise_exception('Order') if m.role != wanted }}"
    )
    processor, rng = chat_reader(TURNS % (order + HERMES_TURN, "")), random.Random(0)
    for _ in range(60):
        messages = []
        for number in range(rng.randint(1, 6)):
            role = rng.choice(["system", "user", "user", "assistant", "assistant", "tool"])
            messages.append({"role": role, "content": f"({number})", "tool_calls": None, "refusal": None})
            if role == "assistant" and rng.random() < 0.5:
                messages[-1]["tool_calls"] = [{"id": str(number), "function": {"name": "f", "arguments": "{}"}}]
            if role == "tool":
                messages[-1]["tool_call_id"] = str(number - 1)
        text = processor.chat(messages).text
        assert [text.count(message["content"]) for message in messages] == [1] * len(messages)


def nested(depth):
    return {"properties": {"a": nested(depth - 1)}} if depth else {}


REFUSED = [
    ({"tools": [{"name": f"f{n}"} for n in range(129)]}, "tools has 129 .* 128"),
    ({"tools": [{"name": "f", "description": "a" * 400_000}]}, "tools is too long.*400,000"),
    ({"tools": [{"name": "f", "parameters": nested(40)}]}, "tools is nested too deeply"),
    ({"tools": [{"name": "f"}] * 2}, "two functions named 'f'"),
    ({"tools": [{"type": "web_search"}]}, "tools must each have the type 'function'"),
    ({"tools": [{"name": "a\nb"}]}, "tools must each have a name"),
    ({"tools": [{"name": "f", "parameters": {"type": "array"}}]}, "not of the type 'object'"),
    ({"tool_choice": "required"}, "tool_choice .* no tools"),
    ({"tools": tools(), "tool_choice": {"function": {"name": "f"}}}, "tool_choice names 'f'"),
    ({"max_new_tokens": 5}, "no keyword 'max_new_tokens'"),
    ({"tool_choice": "any"}, "tool_choice must be"),
    ({"response_format": {"type": "json_schema"}}, "response_format needs"),
    ({"reasoning_effort": "much"}, "reasoning_effort must be"),
    ({"add_generation_prompt": True, "continue_final_message": True}, "cannot both"),
    *(
        ({"chat_template_kwargs": {key: "{{ 1 }}"}}, f"cannot set '{key}'")
        for key in ("chat_template", "messages", "conversation", "tools", "tokenize")
    ),
]


def test_bad_input_is_refused_by_name():
    processor = chat_reader("hermes")
    for keywords, message in REFUSED:
        with pytest.raises(InputError, match=message):
            processor.chat(ASK, **keywords)
    with pytest.raises(InputError, match="regex cannot join"):
        processor.chat(ASK, tools=tools(strict=True)).params(SamplingParams(regex="a"))
    with pytest.raises(InputError, match="name in tool_calls is longer"):
        processor.chat([*ASK, {"role": "assistant", "tool_calls": [{"name": "f" * 129}]}])


def test_a_role_that_the_template_would_drop_is_given_as_one_that_it_knows():
    template = "{% for m in messages if m.role in ROLES %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    messages = [{"role": "developer", "content": "A"}, {"role": "tool", "content": "B"}]
    for role in ("system", "developer"):
        text = chat_reader(template.replace("ROLES", repr([role, "user"]))).render_chat(messages)
        assert text == f"[{role}]A[user]<tool_response>\nB\n</tool_response>"
