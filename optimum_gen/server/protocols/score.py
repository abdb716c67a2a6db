"""vLLM's `/score`: a cross-encoder's score for each pair of texts, in their order."""

import time
import uuid
from typing import Any

from pydantic import AliasChoices, Field, field_validator

from optimum_gen.server.bodies import parse
from optimum_gen.server.pooling import PoolingBody, PoolingResponder, pair_requests
from optimum_gen.server.request_parser import RequestParser
from optimum_gen.server.responder import Json, Route


class ScoreBody(PoolingBody):
    """The body of `/score`. Releases of vLLM differ in what they call the two sides."""

    text_1: list[str] = Field(validation_alias=AliasChoices("text_1", "queries"))
    text_2: list[str] = Field(validation_alias=AliasChoices("text_2", "documents"))
    encoding_format: str | None = None  # vLLM's examples send it, and a score is always a number

    @field_validator("text_1", "text_2", mode="before")
    @classmethod
    def _as_list(cls, given: Any) -> Any:
        return [given] if isinstance(given, str) else given


class Scores(PoolingResponder):
    """A score for each pair."""

    def __init__(self, parser: RequestParser, data: bytes) -> None:
        body = parse(ScoreBody, data)
        super().__init__(parser, body, pair_requests(parser, body, body.text_1, body.text_2, ("text_1", "text_2")))

    def body(self, vectors: list[list[float]]) -> Json:
        return {
            "id": f"score-{uuid.uuid4().hex}",
            "object": "list",
            "created": int(time.time()),
            "model": self.model,
            "data": [{"index": index, "object": "score", "score": score} for index, [score] in enumerate(vectors)],
            "usage": self.usage,
        }


ROUTES = [Route("POST", path, Scores) for path in ("/score", "/v1/score")]
