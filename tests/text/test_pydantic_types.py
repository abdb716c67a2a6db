"""Pydantic's types as a `response_format` and in a strict tool. What the grammar lets through, pydantic accepts."""

import datetime
import decimal
import enum
import itertools
import json
import pathlib
import re
import uuid
from typing import Annotated, Literal

import pydantic
import pytest

from optimum_gen import InputError
from optimum_gen.sampling.grammars import Grammars
from optimum_gen.text.formats import FORMATS
from optimum_gen.text.prompts import PromptReader
from support.chats import ASK, chat_tokenizer

TOKENIZER = chat_tokenizer("hermes")
GRAMMARS = Grammars(TOKENIZER, len(TOKENIZER), [TOKENIZER.eos_token_id])
Colour = enum.Enum("Colour", {name: name for name in ("red", "green", "blue", "black", "white")})
UUID = "00000000-0000-4000-8000-000000000000"


def acceptors(annotation):
    """For each way to ask for this type, a test of whether the model may write a value."""
    schema = pydantic.create_model("Holder", a=(annotation, ...)).model_json_schema()

    def acceptor(name, write, **keywords):
        chat = PromptReader(TOKENIZER, len(TOKENIZER), tool_format=name).chat(ASK, **keywords)
        grammar = GRAMMARS.compile(chat.params())

        def accepts(value):
            matcher, tokens = grammar.deep_copy(), TOKENIZER.encode(write({"a": value}), add_special_tokens=False)
            return matcher.consume_tokens(tokens) and matcher.is_accepting()

        return accepts

    def call(arguments):
        return FORMATS["hermes"].write([("f", arguments)])

    yield acceptor("hermes", json.dumps, response_format={"type": "json_schema", "schema": schema})
    yield acceptor("hermes", call, tools=[{"name": "f", "parameters": schema, "strict": True}], tool_choice="required")


@pytest.mark.parametrize(
    ("annotation", "good", "bad"),
    [
        (pathlib.Path, "/a", 1),
        (bytes, "a", 1),
        (pydantic.UUID4, UUID, UUID.replace("4", "1")),
        (uuid.UUID, UUID, "a"),
        (dict[Literal["x", "y"], int], {"y": 1}, {"z": 1}),
        (dict[Colour, int], {"red": 1}, {"z": 1}),
        (dict[str, float], {"z": 1.5}, {"z": "a"}),
        (datetime.datetime, "2024-02-29T10:00:00Z", "2023-02-29T10:00:00Z"),
        (datetime.timedelta, "PT1H", "a"),
        (decimal.Decimal, "1.5", True),
        (pydantic.HttpUrl, "https://example.com/a", "a"),
        (pydantic.SecretStr, "a", 1),
        (tuple[int, str], [1, "a"], [1]),
        (int | None, None, "a"),
        (set[Colour], ["white", "red", "blue", "black", "green"], ["red", "blue", "red"]),
        (frozenset[bool] | None, [False, True], [True, True]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_type_is_enforced(annotation, good, bad):
    pydantic.TypeAdapter(annotation).validate_json(json.dumps(good))
    for accepts in acceptors(annotation):
        assert accepts(good) and not accepts(bad)


def test_a_small_set_may_be_written_in_every_order_and_in_no_other_way():
    for accepts in acceptors(Annotated[set[Literal[1, 2, 3]], pydantic.Field(min_length=1, max_length=2)]):
        for items in (each for size in range(4) for each in itertools.product([1, 2, 3, 4], repeat=size)):
            assert accepts(items) == (1 <= len(items) == len({*items} - {4}) <= 2)


@pytest.mark.parametrize(
    ("annotation", "word"),
    [(set[str], "uniqueItems"), (set[Literal[1, 2, 3, 4, 5, 6]], "uniqueItems"), (re.Pattern, "regex")],
)
def test_what_no_grammar_can_hold_is_refused_by_name(annotation, word):
    with pytest.raises(InputError, match=word):
        next(acceptors(annotation))
