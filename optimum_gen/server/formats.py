"""The keys that constrain an answer: OpenAI's `response_format`, vLLM's `structured_outputs` and its older names."""

from typing import Any, ClassVar

from pydantic import Field

from optimum_gen.server.bodies import Body
from optimum_gen.server.errors import ApiError, KeyNames, blaming
from optimum_gen.text.tools import response_schema

ANY_OBJECT = {"type": "object"}


class StructuredOutputs(Body):
    """vLLM's `structured_outputs`."""

    json_schema: Any = Field(default=None, alias="json")  # an object, or its text
    json_object: bool = False
    regex: str | None = None
    choice: list[Any] | None = None
    grammar: str | None = None
    disable_fallback: bool = False  # there is none


class Formatted(Body):
    """The keys of a body that can constrain its answer."""

    FORMAT_KEYS: ClassVar[tuple[str, ...]] = (
        "response_format",
        "structured_outputs",
        "guided_json",
        "guided_regex",
        "guided_choice",
        "guided_grammar",
    )

    response_format: Any = None
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: Any = None
    guided_regex: str | None = None
    guided_choice: list[Any] | None = None
    guided_grammar: str | None = None

    def constraint(self, output_format: Any, names: KeyNames) -> tuple[str | None, dict[str, Any]]:
        """The key that asks for a constraint, and the field of SamplingParams that it sets."""
        outputs = self.structured_outputs
        outputs.require_known("structured_outputs")
        with blaming(names["response_format"], names):
            schema = response_schema(output_format)
        offered = [
            (names["response_format"], "json_schema", schema),
            ("structured_outputs", "json_schema", outputs.json_schema),
            ("structured_outputs", "json_schema", ANY_OBJECT if outputs.json_object else None),
            ("structured_outputs", "regex", outputs.regex),
            ("structured_outputs", "choices", outputs.choice),
            ("structured_outputs", "grammar", outputs.grammar),
            ("guided_json", "json_schema", self.guided_json),
            ("guided_regex", "regex", self.guided_regex),
            ("guided_choice", "choices", self.guided_choice),
            ("guided_grammar", "grammar", self.guided_grammar),
        ]
        asked = [(key, {field: value}) for key, field, value in offered if value is not None]
        if len(asked) > 1:
            keys = " and ".join(dict.fromkeys(key for key, _ in asked))
            raise ApiError(f"An answer can have one constraint, but there are {len(asked)} in {keys}.", asked[1][0])
        return asked[0] if asked else (None, {})
