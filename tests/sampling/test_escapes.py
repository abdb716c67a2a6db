"""A finished text fits its schema however it spells its strings, and a valid text may spell them as it likes."""

import contextlib
import json
import random

import jsonschema
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from optimum_gen import InputError, SamplingParams
from optimum_gen.sampling.constraint import Constraint
from optimum_gen.sampling.grammars import Grammars
from optimum_gen.sampling.masks import has_bit, mask_bytes
from optimum_gen.text.call_grammar import call_grammar
from optimum_gen.text.formats import FORMATS
from optimum_gen.text.tools import read_tools
from support.constrained import closed

EOS = 0
# Tokens that start, end or hold escapes in every way.
WORDS = [
    *("\\u", "\\u00", "\\u0061", '\\u0061"', '"\\u0061":', '"\\', '"\\u', "\\/", "\\\\", '\\"', "\\\\u0061", "\\ud83d"),
    *(
        "00",
        "61",
        '1"',
        "6ln",
        "f6",
        "eemes",
        "u00f6",
        "d\\u",
        "de42",
        '2"',
        "\\u0022",
        "\\u005c",
        "\\u000a",
        "/a",
        "a\\",
    ),
    *('{"', '":', '",', '"}', '>{"', "ö", "日"),
]
LETTERS = ["a", "b", "ö", "日", "🙂", "/", '"', "\\", "\n", "\x1f"]
PATTERNS = [
    '^[^"]+$',
    r"^[^/\\]*$",
    "^.{2}$",
    "^[aö]+$",
    "^[^a]",
    "🙂",
    r"^[\x00-!ö]+$",
    r'^([^"\\]|b)$',
    r"^[^\n\\]+$",
]


class Judge:
    """Follows texts through the masks, with no model."""

    def __init__(self):
        level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        pieces = ["</s>", *sorted(level.alphabet()), *(level.pre_tokenize_str(word)[0][0] for word in WORDS)]
        core = Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, []))
        core.pre_tokenizer, core.decoder = level, decoders.ByteLevel()
        self.grammars = Grammars(PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>"), len(pieces), [EOS])
        self.bytes_of = self.grammars.compile(SamplingParams(json_schema={})).token_bytes.of
        self.token_of = {data: token for token, data in enumerate(self.bytes_of) if data}
        self.mask = memoryview(bytearray(mask_bytes(len(pieces))))

    def start(self, **settings):
        return Constraint(self.grammars.compile(SamplingParams(**settings)), [EOS], [])

    def allows(self, text, draw, **settings):
        """Whether the text can be written and ended, cut into tokens at random."""
        constraint, rest, tokens = self.start(**settings), text.encode(), []
        while EOS not in tokens:
            constraint.fill(self.mask, tokens)
            assert not constraint.fault
            fitting = [self.token_of[rest[:end]] for end in range(1, 12) if rest[:end] in self.token_of] or [EOS]
            allowed = [token for token in fitting if has_bit(self.mask, token)]
            if not allowed:
                return False
            tokens.append(draw.choice([allowed[-1], draw.choice(allowed)]))
            rest = rest[len(self.bytes_of[tokens[-1]]) :]
        return True

    def wander(self, draw, **settings):
        """The text of a model that loves escapes, or None if it did not end."""
        constraint, tokens = self.start(**settings), []
        loved = [self.token_of[word.encode()] for word in [*WORDS, *'\\u0061"}]:,']]
        for _ in range(60):
            constraint.fill(self.mask, tokens)
            if has_bit(self.mask, EOS):
                return b"".join(self.bytes_of[token] for token in tokens).decode()
            allowed = [token for token in loved if has_bit(self.mask, token)] if draw.random() < 0.8 else []
            allowed = allowed or [token for token in range(len(self.bytes_of)) if has_bit(self.mask, token)]
            assert allowed, (settings, [self.bytes_of[token] for token in tokens], constraint.fault)
            tokens.append(draw.choice(allowed))
        return None


@pytest.fixture(scope="module")
def judge():
    return Judge()


def random_text(draw):
    return "".join(draw.choices(LETTERS[: draw.choice([3, len(LETTERS)])], k=draw.choice([1, 1, 2, 3])))


def random_schema(draw, depth=2):
    kind = draw.randrange(7 if depth else 4)
    if kind == 0:
        return {"type": "string", "minLength": draw.randrange(3), "maxLength": 2}
    if kind == 1:
        return {"type": "string", "pattern": draw.choice(PATTERNS), **draw.choice([{}, {"maxLength": 2}])}
    if kind == 2:
        return {"enum": [random_text(draw), random_text(draw), 1]}
    if kind == 3:
        return draw.choice([{"type": "integer"}, {"type": "string"}])
    if kind == 4:
        return {"type": "array", "items": random_schema(draw, depth - 1), "maxItems": 2}
    properties = {random_text(draw): draw.choice([False, random_schema(draw, depth - 1)]) for _ in range(2)}
    schema = {"type": "object", "properties": properties}
    if kind == 5:
        schema["patternProperties"] = {draw.choice(PATTERNS): random_schema(draw, 0)}
    return schema | {"additionalProperties": draw.choice([True, False, random_schema(draw, 0)])}


def hostile_string(text, draw):
    def spelled(letter):
        units = letter.encode("utf-16-be").hex(" ", 2).split()
        escape = "".join("\\u" + draw.choice([unit, unit.upper()]) for unit in units)
        return draw.choice([escape, json.dumps(letter, ensure_ascii=False)[1:-1].replace("/", "\\/")])

    return '"' + "".join(map(spelled, text)) + '"'


def hostile_json(schema, draw):
    """Shaped roughly like the schema, and often invalid. Its keys may repeat."""
    schema = schema if isinstance(schema, dict) else {}
    if "items" in schema:
        return "[" + hostile_json(schema["items"], draw) + "]"
    if "properties" in schema:
        names = draw.choices([*schema["properties"], random_text(draw)], k=draw.randrange(1, 3))
        values = (hostile_json(draw.choice([schema["properties"].get(name), {}]), draw) for name in names)
        return "{" + ",".join(f"{hostile_string(n, draw)}:{v}" for n, v in zip(names, values, strict=True)) + "}"
    value = draw.choice([*schema.get("enum", []), random_text(draw), random_text(draw), 1])
    return hostile_string(value, draw) if isinstance(value, str) else "1"


@pytest.mark.parametrize("seed", range(3))
def test_every_finished_text_fits_a_random_schema(judge, seed):
    draw, finished = random.Random(seed), 0
    for _ in range(40):
        schema = random_schema(draw)
        with contextlib.suppress(InputError):
            texts = [hostile_json(schema, draw) for _ in range(8)]
            texts = [text for text in texts if judge.allows(text, draw, json_schema=schema)]
            for text in filter(None, [*texts, *(judge.wander(draw, json_schema=schema) for _ in range(2))]):
                assert jsonschema.Draft202012Validator(schema).is_valid(json.loads(text)), (schema, text)
                finished += 1
    assert finished > 60


@pytest.mark.parametrize(
    "rules", [{}, {"maxLength": 2}, {"pattern": "^.{2}$"}, {"pattern": '^[^"]+$'}, {"pattern": "ö"}]
)
def test_a_string_is_allowed_exactly_if_what_it_stands_for_is(judge, rules):
    draw, schema = random.Random(0), {"type": "string", **rules}
    for text in ["Köln", "Nîmes", *(random_text(draw).rstrip("\n") for _ in range(40))]:
        is_valid = jsonschema.Draft202012Validator(schema).is_valid(text)
        assert judge.allows(hostile_string(text, draw), draw, json_schema=schema) == is_valid, text


KEYS = {
    "type": "object",
    "properties": {"a": {"type": "integer"}, "ö": False},
    "additionalProperties": {"type": "string"},
}


@pytest.mark.parametrize(
    ("schema", "text", "allowed"),
    [
        ({"enum": ["Köln", "Kiel"]}, r'"K\u00f6ln"', True),
        ({"enum": ["Köln", "Kiel"]}, r'"K\u00f7ln"', False),
        (closed(größe={"const": "🙂"}), r'{"gr\u00f6\u00DFe":"\ud83d\ude42"}', True),
        (KEYS, r'{"a":1,"\u0062":"x"}', True),
        (KEYS, r'{"a":1,"\u0061":"x"}', False),
        (KEYS, r'{"\u00f6":"x"}', False),
        ({"type": "string"}, r'"\ud83d"', False),
        ({"type": "string"}, r'"\ude42"', False),
        ({"type": "string"}, r'"\\u00zz\u0000"', True),
        ({"type": "array"}, r'["a"\u005d', False),
        *(({"format": "date"}, f'"{year}-02-29"', True) for year in (2000, 2024)),
        *(({"format": "date"}, f'"{year}-02-29"', False) for year in ("0000", 1900, 2023)),
        ({"format": "date-time", "pattern": "^2"}, '"2023-02-28T10:00:59.5+01:00"', True),
        ({"format": "date-time", "pattern": "^2"}, '"2023-02-29T10:00:00Z"', False),
        ({"pattern": r"^\W+$", "maxLength": 50}, r'"-\u00f6"', False),
        ({"pattern": r"^\W+$", "maxLength": 50}, r'"-\u20ac"', True),
        ({"pattern": r'^[^\w"]$'}, r'"\""', False),
        ({"pattern": r"^\S+$"}, r'"\u001f"', False),
        ({"pattern": r"^[\w\W][\s\S]\D$"}, r'"\u00f6\u001f\u00f6"', True),
        ({"pattern": r"^[^\s@]+@[^\s@]+\.\S+$", "minLength": 5, "maxLength": 254}, r'"\u00f6@b.c"', True),
        ({"format": "time"}, '"10:00:60Z"', False),
        ({"type": "integer", "maximum": 2**53 + 3}, str(2**53 + 4), False),
        ({"type": "integer", "minimum": -(2**53) - 3}, str(-(2**53) - 4), False),
        ({"type": "integer", "maximum": 2**56}, str(2**55), True),
    ],
)
def test_examples(judge, schema, text, allowed):
    for seed in range(4):
        assert judge.allows(text, random.Random(seed), json_schema=schema) == allowed


@pytest.mark.parametrize("name", ["hermes", "llama3", "mistral", "granite"])
@pytest.mark.parametrize("choice", ["auto", "required", {"name": "f"}])
def test_tool_calls_decode_their_escapes_too(judge, name, choice):
    parameters = KEYS | {"properties": {"a": {"type": "string", "pattern": '^[^"]+$'}}}
    tools = read_tools([{"name": "f", "parameters": parameters, "strict": True}], choice, None)
    grammar, call = call_grammar(FORMATS[name], tools, None, {}), FORMATS[name].write([("f", "HERE")])
    for arguments, allowed in (r'{"a":"K\u00f6ln"}', True), (r'{"a":"\""}', False), (r'{"a":"x","\u0061":""}', False):
        assert judge.allows(call.replace('"HERE"', arguments), random.Random(0), grammar=grammar) == allowed


def test_outside_json_a_backslash_is_only_a_backslash(judge):
    draw, reasoning = random.Random(0), {"json_schema": {"const": "ö"}, "reasoning_start": "«", "reasoning_end": "»"}
    assert judge.allows(r'«"\uzz \u00bb \ud83d »"\u00f6"', draw, **reasoning)
    assert not judge.allows(r'«"\u00bb"ö"', draw, **reasoning)
    assert not judge.allows(r'\u00ab»"ö"', draw, **reasoning)
    assert not judge.allows(r'"\u00f6"', draw, regex='"ö"')
