"""In every format, a call parses to itself, fits the grammar, and survives a trip through the history."""

# ruff: noqa: RUF001

import dataclasses
import functools
import json
import random
import re

import pytest

from optimum_gen import InputError
from optimum_gen.sampling.grammars import Grammars
from optimum_gen.text.formats import FORMATS, atoms
from optimum_gen.text.prompts import PromptReader
from optimum_gen.text.rendering import CALL_MARKERS
from support.chats import ASK, OFFER, TURNS, chat_tokenizer, parsed

# How each format's models write tide(port="Vigo", days=2). A new format needs a line here.
JSON = '{"port": "Vigo", "days": 2}'
OBJECT = '{"name": "tide", "arguments": ' + JSON + "}"
SAMPLES = {
    "hermes": f"<tool_call>\n{OBJECT}\n</tool_call>",
    "llama3": '{"name": "tide", "parameters": ' + JSON + "}",
    "pythonic": '[tide(port="Vigo", days=2)]',
    "mistral": f"[TOOL_CALLS] [{OBJECT}]",
    "mistral_args": f"[TOOL_CALLS]tide[ARGS]{JSON}",
    "mistral_call_id": f"[TOOL_CALLS]tide[CALL_ID]call00000[ARGS]{JSON}",
    "granite": f"<|tool_call|>[{OBJECT}]",
    "phi4": f"functools[{OBJECT}]",
    "command": '<|START_ACTION|>[\n{"tool_call_id": "0", "tool_name": "tide", "parameters": '
    + JSON
    + "}\n]<|END_ACTION|>",
    "qwen3_xml": "<tool_call>\n<function=tide>\n<parameter=port>\nVigo\n</parameter>\n"
    "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>",
    "seed": "<seed:tool_call>\n<function=tide>\n<parameter=port>Vigo</parameter>\n"
    "<parameter=days>2</parameter>\n</function>\n</seed:tool_call>",
    "glm": "<tool_call>tide\n<arg_key>port</arg_key>\n<arg_value>Vigo</arg_value>\n"
    "<arg_key>days</arg_key>\n<arg_value>2</arg_value>\n</tool_call>",
    "minimax": '<minimax:tool_call>\n<invoke name="tide">\n<parameter name="port">Vigo</parameter>\n'
    '<parameter name="days">2</parameter>\n</invoke>\n</minimax:tool_call>',
    "deepseek_v3": "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>tide\n"
    f"```json\n{JSON}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "deepseek_v31": f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>tide<｜tool▁sep｜>{JSON}"
    "<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "deepseek_v32": '<｜DSML｜function_calls>\n<｜DSML｜invoke name="tide">\n'
    '<｜DSML｜parameter name="port" string="true">Vigo</｜DSML｜parameter>\n'
    '<｜DSML｜parameter name="days" string="false">2</｜DSML｜parameter>\n</｜DSML｜invoke>\n</｜DSML｜function_calls>',
    "kimi": "<|tool_calls_section_begin|><|tool_call_begin|>functions.tide:0<|tool_call_argument_begin|>"
    f"{JSON}<|tool_call_end|><|tool_calls_section_end|>",
    "gemma4": '<|tool_call>call:tide{port:<|"|>Vigo<|"|>,days:2}<tool_call|>',
    "harmony": f"<|channel|>commentary to=functions.tide <|constrain|>json<|message|>{JSON}",
}


def closed(required, **properties):
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


TEXT = {"type": "string"}
TIDE = closed(
    ["port"],
    port=TEXT,
    days={"type": "integer", "minimum": 1, "maximum": 9},
    unit={"enum": ["m", "ft", None]},
    note={"anyOf": [TEXT, {"type": "null"}]},
    exact={"type": "boolean"},
    boats={"type": "array", "items": {"$ref": "#/$defs/boat"}},
) | {"$defs": {"boat": closed(["name"], name=TEXT, draught={"type": "number"})}}
SCHEMAS = {"tide": TIDE, "tide.ring-2": closed([])}
WORDS = [*"a \n\t\"'\\<>{}[],:é🙂", "12", "true", "$name", "</b>", "\\n", "\\u0061"]


def offer(strict=False):
    return [{"name": name, "parameters": schema, "strict": strict} for name, schema in SCHEMAS.items()]


def random_call(rng):
    def text():
        return "".join(rng.choices(WORDS, k=rng.randrange(6)))

    optional = {
        "days": rng.randint(1, 9),
        "unit": rng.choice(["m", "ft", None]),
        "note": rng.choice([text(), None]),
        "exact": rng.random() < 0.5,
        "boats": [{"name": text(), "draught": -1.5} for _ in range(rng.randrange(3))],
    }
    arguments = {"port": text()} | {key: value for key, value in optional.items() if rng.random() < 0.6}
    return rng.choice([("tide", arguments)] * 5 + [("tide.ring-2", {})])


@functools.cache
def reader_of(name, has_tokens=True):
    """A model whose template writes each call as the format's own description does."""
    form = FORMATS[name]
    texts = [*form.call_markup(), *form.text, *form.framing]
    markers = {atom for text in texts for atom in atoms(text) if atom in CALL_MARKERS and "DSML" not in atom}
    markers |= {"｜DSML｜"} if "DSML" in form.call else set()
    template = OFFER + TURNS % ("{{ m.content }}", "")
    tokenizer = chat_tokenizer(template, sorted(markers) if has_tokens else [])
    return PromptReader(tokenizer, len(tokenizer), tool_format=name), Grammars(tokenizer, len(tokenizer), [2])


def allows(grammars, reader, chat, text):
    matcher = grammars.compile(chat.params()).deep_copy()
    return matcher.consume_tokens(reader.tokenizer.encode(text, add_special_tokens=False)) and matcher.is_accepting()


def calls_in(chat, *pieces):
    reasoning, content, calls = parsed(chat, *pieces)
    assert (reasoning, content) == ("", "")
    return [(name, json.loads(arguments)) for name, arguments in calls]


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_is_found_from_the_call_that_its_template_writes(name):
    assert FORMATS[name].write([("tide", json.loads(JSON))]) == SAMPLES[name]
    call = SAMPLES[name].replace("call00000", "{{ c.id }}").replace("tide", "{{ c.function.name }}")
    call = call.replace("port", "{{ key }}").replace("Vigo", "{{ value }}").replace("{{{", "{{ '{' }}{{")
    loops = "{% for c in m.tool_calls %}{% for key, value in c.function.arguments.items() %}"
    turn = "{{ m.content }}" + loops + call + "{% endfor %}{% endfor %}"
    tokenizer = chat_tokenizer(OFFER + TURNS % (turn, ""))
    chat = PromptReader(tokenizer, len(tokenizer)).chat(ASK, tools=offer())
    assert chat.form is FORMATS[name] and "You can call" not in chat.text


@pytest.mark.parametrize("name", FORMATS)
def test_any_call_parses_to_itself_fits_the_grammar_and_returns_through_the_history(name):
    rng, form = random.Random(name), FORMATS[name]
    reader, grammars = reader_of(name, has_tokens=True)
    free = reader.chat(ASK, tools=offer())
    required, strict = reader.chat(ASK, tools=offer(), tool_choice="required"), reader.chat(ASK, tools=offer(True))
    for _ in range(12):
        calls = [random_call(rng) for _ in range(1 if form.single else rng.randint(1, 3))]
        text = form.write(calls)
        cuts = sorted(rng.choices(range(len(text) + 1), k=rng.randrange(20)))
        pieces = [text[start:stop] for start, stop in zip([0, *cuts], [*cuts, None], strict=True)]
        assert calls_in(free, text) == calls_in(strict, *pieces) == calls_in(free, *text) == calls
        assert allows(grammars, reader, required, text) and allows(grammars, reader, strict, text), text
        sent = [{"function": {"name": each, "arguments": arguments}} for each, arguments in parsed(free, text)[2]]
        assert text in reader.chat([*ASK, {"role": "assistant", "tool_calls": sent}], tools=offer()).text
        spelling = rng.choice(form.spellings)
        other = spelling.write(calls[:1])
        assert calls_in(free, *other) == calls[:1] and allows(grammars, reader, strict, other), other

    for wrong in ({"port": "a", "days": 0}, {"days": 1}, {"port": "a", "unit": "km"}, {"port": "a", "other": 1}):
        text = form.write([("tide", wrong)])
        assert not allows(grammars, reader, strict, text) and not allows(grammars, reader, required, text), text
    assert allows(grammars, reader, required, form.write([("tide", {"exact": True, "days": 1, "port": "a"})]))
    assert allows(grammars, reader, strict, form.text[0] + "A <b>{text}</b> [1]" + form.text[1])


@pytest.mark.parametrize("has_tokens", [True, False])
@pytest.mark.parametrize("name", ["qwen3_xml", "glm", "deepseek_v32", "gemma4", "pythonic", "harmony"])
def test_whatever_the_grammar_allows_is_a_call_that_fits_its_schema(name, has_tokens):
    rng, (reader, grammars) = random.Random(name), reader_of(name, has_tokens)
    odd = {
        "code": {"type": "string", "pattern": "^[a<]{2}$"},
        "either": {"enum": [3, "4"]},
        "day": TIDE["properties"]["days"],
    }
    schema = closed(list(odd), **odd, unit=TIDE["properties"]["unit"], exact={"type": "boolean"})
    chat = reader.chat(ASK, tools=[{"name": "f", "parameters": schema, "strict": True}], tool_choice={"name": "f"})
    chat = dataclasses.replace(chat, thinking=None)  # a random walk would never leave it
    for _ in range(5):
        matcher = grammars.compile(chat.params()).deep_copy()
        tokens = []
        while not matcher.is_accepting():
            tokens.append(rng.choice([token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]))
            assert matcher.consume_token(tokens[-1]) and len(tokens) < 2000, reader.tokenizer.decode(tokens)
        [(_, arguments)] = calls_in(chat, reader.tokenizer.decode(tokens, clean_up_tokenization_spaces=False))
        assert re.fullmatch("[a<]{2}", arguments.pop("code")) and arguments.pop("either") in (3, "4")
        assert arguments.pop("day") in range(1, 10) and arguments.pop("unit", None) in ("m", "ft", None)
        assert isinstance(arguments.pop("exact", True), bool) and not arguments


@pytest.mark.parametrize("name", FORMATS)
def test_arguments_stream_and_a_cut_call_is_neither_whole_nor_text(name):
    parser = reader_of(name)[0].chat(ASK, tools=offer()).parser()
    [piece] = parser.feed(SAMPLES[name].partition("go")[0]).call_pieces
    assert (piece.index, piece.name, piece.arguments) == (0, "tide", '{"port": "Vi') and piece.id
    assert not parser.feed("", last=True, is_cut=True) and parser.log.is_open


HERMES = '<tool_call>{"name": "tide", "arguments": %s}</tool_call>'
XML = "<function=tide>\n%s</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("hermes", HERMES % "{'port': 'it\\'s', days: '2', exact: True,}", {"port": "it's", "days": 2, "exact": True}),
        ("hermes", HERMES % '{"port": 1999 "note": None}', {"port": "1999", "note": None}),
        ("hermes", HERMES % '{"port": "a\nb \\d "c" d"}', {"port": 'a\nb \\d "c" d'}),
        ("hermes", HERMES % '{"boats": "[{\\"name\\": 1}]"}}', {"boats": [{"name": "1"}]}),
        ("hermes", HERMES % '"{\\"days\\": \\"2\\"}"', {"days": 2}),
        ("hermes", HERMES % '{"days": "many"}', {"days": "many"}),
        ("hermes", '<tool_call>{"arguments": {"days": "2"}, "name": "tide"}', {"days": 2}),
        ("hermes", '<tool_call>{"name": "tide", "days": 2}</tool_call>', {"days": 2}),
        ("hermes", '<tool_call>{"name": "tide", "arguments": {"boats": [{</tool_call>', {"boats": [{}]}),
        ("qwen3_xml", XML % "<parameter=port>\n 12 \n\n</parameter>\n", {"port": " 12 \n"}),
        ("qwen3_xml", XML % "<parameter=port>\na\n<parameter=exact>\nTrue\n", {"port": "a", "exact": True}),
        ("qwen3_xml", XML % "<parameter=port>a</parameter> b</parameter>", {"port": "a</parameter> b"}),
        ("qwen3_xml", XML % "<parameter=boats>[{'name': 'a'}]</parameter>", {"boats": [{"name": "a"}]}),
        ("qwen3_xml", XML % "<parameter=x>[1]</parameter><parameter=y>[a]</parameter>", {"x": [1], "y": "[a]"}),
        ("glm", '<tool_call>tide{"days": 2}</tool_call>', {"days": 2}),
        ("harmony", ' to=functions.tide<|channel|>commentary json<|message|>{"days":2}<|call|>', {"days": 2}),
    ],
)
def test_a_call_with_a_slip_is_delivered(name, text, expected):
    chat = reader_of(name)[0].chat(ASK, tools=offer())
    assert calls_in(chat, text) == calls_in(chat, *text) == [("tide", expected)]


@pytest.mark.parametrize("name", FORMATS)
def test_a_damaged_answer_gives_valid_json_however_it_is_cut(name):
    rng, chat = random.Random(name), reader_of(name)[0].chat(ASK, tools=offer())
    for _ in range(40):
        text = FORMATS[name].write([random_call(rng), random_call(rng)])
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(text) + 1)
            text = text[:at] + rng.choice(["", *WORDS]) + text[at + rng.choice([0, 1, 5, 999]) :]
        whole = parsed(chat, text)
        assert parsed(chat, *text) == whole, text
        assert all(isinstance(json.loads(arguments), dict) for _, arguments in whole[2])


def test_channels_are_reasoning_and_content_and_a_constraint_starts_behind_them():
    reader, grammars = reader_of("harmony")
    text = "<|channel|>analysis<|message|>Easy.<|end|><|start|>assistant<|channel|>final<|message|>{}"
    assert parsed(reader.chat(ASK), *text) == ("Easy.", "{}", [])
    for tools in (None, offer()):
        chat = reader.chat(ASK, tools=tools, response_format={"type": "json_object"})
        assert allows(grammars, reader, chat, text) and not allows(grammars, reader, chat, text.replace("{}", "No"))


def test_a_format_that_we_do_not_know_is_replaced_by_one_that_we_teach():
    turn = "{{ m.content }}{% for c in m.tool_calls %}<tool_call>{{ c.function.arguments | tojson }}!{% endfor %}"
    tokenizer = chat_tokenizer("{{ 'Own rules' if tools }}" + OFFER + TURNS % (turn, ""))
    earlier = {"role": "assistant", "tool_calls": [{"name": "tide", "arguments": JSON}]}
    text = PromptReader(tokenizer, len(tokenizer)).chat([*ASK, earlier], tools=offer()).text
    assert "You can call" in text and SAMPLES["hermes"] in text and "Own rules" not in text


@pytest.mark.parametrize("name", ["hermes", "qwen3_xml"])
@pytest.mark.parametrize(
    "odd", [{"type": "array", "uniqueItems": True}, {"type": "integer", "minimum": 2, "maximum": 1}, {"const": 2**60}]
)
def test_only_a_strict_tool_is_refused_for_its_schema_and_by_name(name, odd):
    reader, grammars = reader_of(name)

    def chat(strict):
        tools = [*offer(), {"name": "look", "parameters": closed(["a"], a=odd), "strict": strict}]
        return reader.chat(ASK, tools=tools, tool_choice="required")

    assert allows(grammars, reader, chat(False), SAMPLES[name])
    with pytest.raises(InputError, match='the tool "look"'):
        grammars.compile(chat(True).params())


def test_too_many_strict_arguments_are_refused_where_each_needs_a_rule():
    schemas = [closed([], **{f"a{tool}_{key}": TEXT for key in range(40)}) for tool in range(76)]
    tools = [{"name": f"f{number}", "parameters": each, "strict": True} for number, each in enumerate(schemas)]
    with pytest.raises(InputError, match="over 3,000 distinct arguments"):
        reader_of("glm")[0].chat(ASK, tools=tools)


def test_allowed_tools_narrow_the_calls_but_not_the_prompt():
    reader, grammars = reader_of("hermes")
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [{"name": "tide.ring-2"}]}}
    chat = reader.chat(ASK, tools=offer(), tool_choice=choice)
    assert chat.text == reader.chat(ASK, tools=offer()).text
    assert allows(grammars, reader, chat, "Words.") and not allows(grammars, reader, chat, SAMPLES["hermes"])
    assert allows(grammars, reader, chat, FORMATS["hermes"].write([("tide.ring-2", {})]))


def tagged(tag):
    return {"type": "object", "properties": {"kind": {"const": tag, "default": tag}}}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "object", "propertyNames": TEXT, "additionalProperties": {"type": "number"}}, {"a": 1}, {"a": ""}),
        ({"type": "object", "propertyNames": {"enum": ["a", "b"]}}, {"b": 1}, {"c": 1}),
        ({"type": "object", "propertyNames": {"type": "string", "pattern": "^a+$"}}, {"aa": 1}, {"c": 1}),
        ({"type": "string", "format": "path"}, "/a", 1),
        (TEXT | {"format": "uuid4"}, "00000000-0000-4000-8000-000000000000", "00000000-0000-1000-8000-000000000000"),
        (TEXT | {"pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}, "-1.5", "-"),
        ({"anyOf": [{"not": {}}, TEXT]}, "a", 1),
        ({"oneOf": [tagged("a"), tagged("b")], "discriminator": {"propertyName": "kind"}}, {"kind": "b"}, {}),
    ],
)
def test_schemas_as_pydantic_and_zod_write_them_are_enforced(schema, good, bad):
    reader, grammars = reader_of("hermes")
    chat = reader.chat(ASK, response_format={"type": "json_schema", "json_schema": {"schema": schema}})
    assert allows(grammars, reader, chat, json.dumps(good)) and not allows(grammars, reader, chat, json.dumps(bad))
