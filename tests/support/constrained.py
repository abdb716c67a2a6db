"""Varied schemas for a model with random weights, sampled hot. An independent validator judges the texts."""

import json
import random
import string

import jsonschema

from optimum_gen import SamplingParams
from optimum_gen.diagnostics.tiny import tiny_model
from support.tokenizers import make_tokenizer

WORDS = ('{"', '":', '",', '"}', "true", "null", "],", "12", " the", "  ")


def closed(**properties):
    return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}


SHORT = {"type": "string", "minLength": 1, "maxLength": 3}
NODE = closed(v={"type": "boolean"}, n={"anyOf": [{"type": "null"}, {"$ref": "#/$defs/node"}]})
SCHEMAS = [
    closed(a=closed(b={"type": "array", "items": SHORT, "minItems": 1, "maxItems": 2})),
    {"enum": ["red", 'a "b"', 3.5, None, {"k": [1]}]},
    closed(i={"type": "integer", "minimum": -7, "exclusiveMaximum": 120, "multipleOf": 3}),
    closed(**{"größe": {"const": "日"}, "🙂": {"type": "string", "pattern": "^[a-cé]{2}$"}}),
    {"$defs": {"node": NODE}, "$ref": "#/$defs/node"},
    {"type": "array", "prefixItems": [SHORT, {"type": "boolean"}], "items": False, "minItems": 2},
    {"oneOf": [closed(k={"const": 1}), closed(k={"const": 2}, s=SHORT)]},
]
PROMPT = [260 + ord(character) % 20 for character in "abcabcabc"]


def model_and_tokenizer(kind="byte_level"):
    """The model has more ids than its tokenizer, and not a multiple of 32."""
    tokenizer = make_tokenizer(kind, WORDS if kind == "byte_level" else ("true", "null", " the", "  "))
    return tiny_model("llama", vocab_size=len(tokenizer) + 41), tokenizer


def hot(seed, **settings):
    usual = {"max_new_tokens": 120, "do_sample": True, "temperature": 3.0, "top_k": 0}
    return SamplingParams(seed=seed, **usual | settings)


def valid_texts(generator, schemas=SCHEMAS):
    """The tokens of each. A free row and a penalized one run among them."""
    each = [hot(seed, json_schema=schema) for seed, schema in enumerate(schemas)]
    each[2:2] = [hot(0, max_new_tokens=9), hot(0, max_new_tokens=30, frequency_penalty=1.0, logit_bias={9: 20})]
    completions = generator.generate([PROMPT] * len(each), each)
    pairs = zip(completions[:2] + completions[4:], schemas, strict=True)
    finished = [(done.text, schema) for done, schema in pairs if done.finish_reason == "eos"]
    for text, schema in finished:
        jsonschema.validate(json.loads(text), schema)
    assert len(finished) > 0.8 * len(schemas)
    return [done.token_ids for done in completions]


def slow_schema(seed):
    """Small, but it takes minutes to compile: every pair of its patterns is checked for overlap."""
    draw = random.Random(seed)
    names = ("".join(draw.choices(string.ascii_lowercase, k=6)) for _ in range(1000))
    return {"type": "object", "patternProperties": {f"^{name}$": {} for name in names}}
