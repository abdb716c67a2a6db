"""Constrained output, through the whole engine."""

import decimal
import json
import re

import pytest

from optimum_gen import GenerationError, InputError, SamplingParams
from optimum_gen.diagnostics.tiny import tiny_model
from optimum_gen.sampling import grammars
from support.constrained import PROMPT, SCHEMAS, closed, hot, model_and_tokenizer, valid_texts
from support.plain import Generator
from support.scripted import scripted_model
from support.tokenizers import KINDS, byte_token, make_tokenizer

BOS, EOS, USER = 1, 2, 3


@pytest.fixture(scope="module")
def generator():
    return Generator(*model_and_tokenizer(), batch_size=8)


def texts(generator, count=8, **settings):
    return generator.generate([PROMPT] * count, [hot(seed, **settings) for seed in range(count)])


def spell(text):
    return [byte_token(byte) for byte in text.encode()]


@pytest.mark.parametrize("kind", KINDS)
def test_every_finished_text_is_valid(kind):
    valid_texts(Generator(*model_and_tokenizer(kind), batch_size=16), SCHEMAS * 2)


def test_drafts_and_preemption_change_no_token(generator):
    options = {"batch_size": 4, "page_size": 4, "cache_tokens": 136, "prompt_lookup_num_tokens": 3}
    tight = Generator(*model_and_tokenizer(), **options)
    assert valid_texts(tight) == valid_texts(generator)
    assert texts(tight, 3, regex="(ab[cd]){20}") == texts(generator, 3, regex="(ab[cd]){20}")
    stats = tight.session.stats()
    assert stats.preempted and 0 < stats.accepted < stats.drafted


@pytest.mark.parametrize(
    ("settings", "pattern"),
    [
        ({"regex": r"[0-9]{2}/é|x"}, r"[0-9]{2}/é|x"),
        ({"choices": ["a", "ab", 'é"|\n🙂', ".*\x7f"]}, 'a|ab|é"\\|\n🙂|\\.\\*\x7f'),
        ({"grammar": 'start: "(" ITEM ("," ITEM)? ")"\nITEM: /[xy]/'}, r"\([xy](,[xy])?\)"),
        ({"grammar": 'root ::= "n" [0-3] [0-3]?'}, "n[0-3]{1,2}"),
        ({"grammar": '  ?start: one\n  ?one: "a" | "b"'}, "[ab]"),
        ({"grammar": 'start: "a" <user> "b"', "keep_tokens": ["<user>"]}, "a<user>b"),
        ({"json_schema": {"const": "a</s><user>"}}, '"a</s><user>"'),
        ({"choices": ["true"], "bad_words": ["true"]}, "true"),
        ({"grammar": '%llguidance {}\n%ignore "_"\nstart: "a" %json {"const": 1} "b"'}, "_*a_*1_*b_*"),
        ({"regex": "[ab]{1,9}", "bad_words": [spell("a")], "min_new_tokens": 3}, "b{3,9}"),
        ({"regex": "[ab]{2}c?", "stop_token_ids": spell("a")}, "bbc?"),
    ],
)
def test_each_kind_holds_sampled_and_greedy(generator, settings, pattern):
    several = generator.generate([PROMPT], hot(0, num_return_sequences=8, **settings))
    for done in several + generator.generate([PROMPT], SamplingParams(**settings)):
        assert re.fullmatch(pattern, done.text) and done.finish_reason == "eos"


def test_a_greedy_row_is_the_same_beside_a_sampled_one_and_leaves_no_mask_behind(generator):
    greedy, free = SamplingParams(json_schema=SCHEMAS[3], logprobs=True), hot(1, max_new_tokens=5)
    before = generator.generate([PROMPT], free)
    [alone] = generator.generate([PROMPT], greedy)
    assert generator.generate([PROMPT], free) == before
    assert generator.generate([PROMPT] * 2, [greedy, free])[0].token_ids == alone.token_ids
    [score] = generator.score([(PROMPT, alone.token_ids)])
    assert alone.logprobs == pytest.approx(score.token_logprobs, abs=1e-4)


@pytest.mark.parametrize(("low", "high"), [(0, 0.5), (-0.25, 0), (-1.5, -1), (10, 10.25), (0, 1)])
def test_an_excluded_bound_stays_out(generator, low, high):
    schema = closed(const={"type": "number", "exclusiveMinimum": low, "exclusiveMaximum": high})
    start = generator.processor.request(PROMPT, SamplingParams(json_schema=schema)).task.grammar.matcher
    for number in (low, high, "-0", (low + high) / 2):
        tokens = spell(f'{{"const":{number}}}')
        assert (start.validate_tokens(tokens) == len(tokens)) == (low < float(number) < high)


def accepts(generator, text, **constraint):
    matcher = generator.processor.request(PROMPT, SamplingParams(**constraint)).task.grammar.matcher
    return matcher.validate_tokens(spell(text)) == len(spell(text))


@pytest.mark.parametrize("bound", [1, 0, -1, 0.1, 100, -2.5, 1e-7, 123456.789, 10**12])
@pytest.mark.parametrize(("keyword", "inward"), [("exclusiveMinimum", 1), ("exclusiveMaximum", -1)])
def test_no_number_passes_that_is_read_as_the_excluded_bound(generator, keyword, inward, bound):
    schema = closed(x={"type": "number", keyword: bound})
    for places in [*range(-1, 35), 400]:
        with decimal.localcontext(prec=500):
            number = f"{decimal.Decimal(repr(bound)) + inward * decimal.Decimal(10) ** -places:f}"
        is_accepted = accepts(generator, f'{{"x":{number}}}', json_schema=schema)
        assert not is_accepted or float(number) != bound, number
        assert is_accepted or places > (6 if abs(bound) < 10**8 else 2), number


def test_a_schema_in_a_lark_grammar_is_repaired_like_any_other(generator):
    schema = closed(x={"type": "number", "exclusiveMaximum": 1}, d={"type": "string", "format": "date"})
    grammar = f'start: "%json {{" /%json\\/"/ rule "!" # %json "\nrule: %json {json.dumps(schema, indent=1)}'
    cases = [("0.5", "2024", True), ("0.99999999999999999999", "2024", False), ("0.5", "2023", False)]
    for number, year, is_valid in cases:
        text = f'%json {{%json/"{{"x": {number}, "d": "{year}-02-29"}}!'
        assert accepts(generator, text, grammar=grammar) == is_valid


def test_a_schema_in_a_lark_grammar_keeps_its_own_layout(generator):
    schema = closed(x={"const": 1}) | {"x-guidance": {"whitespace_flexible": False}}
    grammar = f"start: %json {json.dumps(schema)}"
    assert [accepts(generator, text, grammar=grammar) for text in ('{"x":1}', '{"x": 1}')] == [True, False]


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ('{"const": 9007199254740993}', r"%json of line 2: .*2\^53"),
        ('{"not": {"type": "string"}, "x-guidance": {"lenient": true}}', "not"),
        ('{"a": ', "%json of line 2"),
        pytest.param('{"items":' * 70 + "{}" + "}" * 70, "64", id="deep"),
        pytest.param("[" * 100_000, "too deeply", id="deeper"),
        ("{\n\n}\nwrong: (", r"5\(\d+\)"),
    ],
)
def test_a_schema_in_a_lark_grammar_is_refused_like_any_other(generator, schema, words):
    with pytest.raises(InputError, match=words):
        generator.generate([PROMPT], SamplingParams(grammar=f"start: rule\nrule: %json {schema}"))


def test_whitespace_is_bounded_and_a_cut_text_says_length(generator):
    schema = closed(a={"const": 1}) | {"x-guidance": {"whitespace_pattern": " +"}}
    settings = {"json_schema": schema, "logit_bias": {byte_token(32): 100}}
    [whole], [cut] = (generator.generate([PROMPT], SamplingParams(max_new_tokens=n, **settings)) for n in (200, 9))
    assert json.loads(whole.text) == {"a": 1} and max(map(len, re.findall(" +", whole.text))) == 20
    assert (whole.finish_reason, cut.finish_reason) == ("eos", "length")


@pytest.mark.parametrize(
    ("start", "end", "wish", "kept"),
    [
        (None, "</t>", [*spell("hm\n"), USER, *spell("é</t>\n\n")], True),
        (None, "<user>", [BOS, *spell("hm"), USER], True),
        ("<s>", "<user>", [BOS, *spell("hm"), USER, *spell("\n")], True),
        ("<t>", "</t>", spell("<t>hm</t>"), True),
        ("<t>", "</t>", spell("hm"), False),
    ],
)
def test_reasoning_is_free_and_the_answer_is_not(start, end, wish, kept):
    tokenizer = make_tokenizer("byte_level")
    generator = Generator(scripted_model({1: wish}, len(tokenizer), filler=EOS), tokenizer)
    params = SamplingParams(choices=["7"], reasoning_start=start, reasoning_end=end, logit_bias={spell("7")[0]: 0.5})
    assert generator.generate([[9]], params)[0].token_ids == [*wish * kept, *spell("7"), EOS]


def test_a_text_cannot_end_while_it_reasons(generator):
    [done] = texts(generator, 1, json_schema={}, reasoning_end="</t>", logit_bias={EOS: 100}, max_new_tokens=5)
    assert done.finish_reason == "length"


def test_a_model_without_a_family_is_constrained_too():
    from transformers import AutoConfig

    from optimum_gen.diagnostics.tiny import DIMENSIONS, random_model

    tokenizer = make_tokenizer("byte_level")
    model = random_model(AutoConfig.for_model("olmo", **DIMENSIONS | {"vocab_size": 300}))
    generator = Generator(model, tokenizer)
    assert generator.engine.decoder is None
    for done in texts(generator, 2, regex="[ab]{4}", logit_bias={byte_token(ord("b")): 100}):
        assert (done.text, done.finish_reason) == ("bbbb", "eos")


def nested(depth):
    return {"items": nested(depth - 1)} if depth > 1 else {}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "json_schema .*uniqueItems"),
        ({"json_schema": {"not": {}, "x-guidance": {"lenient": True}}}, 'json_schema .*"not"'),
        ({"json_schema": {"oneOf": [{"type": "integer"}, {"type": "number"}]}}, "oneOf.*Use anyOf"),
        ({"json_schema": {"type": "string", "format": "regex"}}, "format: regex"),
        ({"json_schema": {"$ref": "other.json"}}, "json_schema .*other.json"),
        ({"json_schema": {"$ref": "#"}}, "no text can satisfy"),
        ({"json_schema": closed(enum={"enum": [2**53 + 1]})}, "json_schema .*in enum .*rounded"),
        ({"json_schema": {"minimum": 2**53 + 1}}, "json_schema .*minimum .*rounded"),
        ({"json_schema": {"minProperties": 2}}, "minProperties .*repeating one key"),
        ({"json_schema": {"patternProperties": {'^[^"]$': {}}}}, "needs additionalProperties to be false"),
        ({"json_schema": {"required": ["a\x7f"]}}, "NUL or DEL"),
        ({"json_schema": {"properties": dict.fromkeys(map(str, range(1001)), True)}}, "1,001 optional properties"),
        ({"json_schema": {"pattern": f"[^{'a' * 5_000}]"}}, "5,000 characters of distinct negated classes"),
        ({"json_schema": "{"}, "json_schema is not JSON"),
        ({"json_schema": '{"const": NaN}'}, "json_schema"),
        ({"json_schema": "[" * 100_000}, "64 levels"),
        ({"json_schema": nested(65)}, "64 levels"),
        ({"regex": "(?=a)"}, "regex .*look-around"),
        ({"regex": "a" * 1_000_001}, "regex is too long"),
        ({"regex": "\ud800"}, "regex .*surrogate"),
        ({"choices": []}, "choices must hold"),
        ({"choices": ["a"] * 10_001}, "choices has too many"),
        ({"grammar": "start: missing"}, r"grammar [^|]*missing[^|]*$"),
        ({"grammar": "start: <nothing>"}, "grammar .*<nothing>"),
        ({"grammar": "nonsense"}, "grammar .*not GBNF"),
        ({"grammar": "\n" * 900_000}, "limits for GBNF"),
        ({"regex": "a", "choices": ["a"]}, "regex and choices"),
        ({"regex": "a", "ignore_eos": True}, "regex .*ignore_eos"),
        ({"regex": "a", "num_beams": 2}, "Beam search does not take regex"),
        ({"reasoning_start": "a"}, "needs reasoning_end"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(generator, settings, message):
    with pytest.raises(InputError, match=message):
        generator.processor.request(PROMPT, SamplingParams(**settings))


def test_a_constraint_needs_a_tokenizer():
    with pytest.raises(InputError, match=r"regex .*tokenizer"):
        Generator(tiny_model("llama")).generate([[5]], SamplingParams(regex="a"))


def test_a_long_chain_of_references_does_not_overflow_the_stack(generator):
    chain = {f"a{at}": {"type": "array", "items": {"$ref": f"#/$defs/a{at + 1}"}} for at in range(5000)}
    [done] = texts(generator, 1, json_schema={"$defs": chain | {"a5000": {}}, "$ref": "#/$defs/a0"}, max_new_tokens=2)
    assert done.text.startswith("[")


def test_prompts_share_a_compiled_schema(generator):
    first, second = generator.processor.requests([PROMPT] * 2, [hot(seed, json_schema=nested(64)) for seed in (0, 1)])
    assert first.task.grammar is second.task.grammar is not None


def test_a_text_that_cannot_go_on_fails_alone(generator, monkeypatch):
    monkeypatch.setitem(grammars.LIMITS, "max_items_in_row", 20)
    ambiguous = SamplingParams(grammar='start: s "!"\ns: s s | "a" | "b"', logit_bias={byte_token(33): -100})
    for params, message in (ambiguous, "grammar: .*items"), (hot(0, regex="a", min_new_tokens=3), "min_new_tokens"):
        with pytest.raises(GenerationError, match=message) as raised:
            generator.generate([PROMPT] * 2, [params, SamplingParams(choices=["ok"])])
        assert [done and done.text for done in raised.value.completions] == [None, "ok"]
