"""OpenAI's `/v1/embeddings`."""

import base64
import struct
from typing import Any, Literal

from optimum_gen.errors import require_integer
from optimum_gen.server.bodies import parse
from optimum_gen.server.errors import ApiError, blaming
from optimum_gen.server.pooling import (
    PoolingBody,
    PoolingResponder,
    blaming_texts,
    processor_for,
    require_within_limits,
)
from optimum_gen.server.request_parser import RequestParser
from optimum_gen.server.responder import Json, Route
from optimum_gen.server.settings import MAX_POOLED_TOKEN_IDS


class EmbeddingsBody(PoolingBody):
    """The body of `/v1/embeddings`."""

    input: Any  # a text, a text's token ids, or a list of either
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    prompt_name: str | None = None


class Embeddings(PoolingResponder):
    """A vector for each input."""

    def __init__(self, parser: RequestParser, data: bytes) -> None:
        body = parse(EmbeddingsBody, data, MAX_POOLED_TOKEN_IDS)
        processor, texts = processor_for("embed", parser, body), _texts(body.input)
        require_within_limits(parser, texts, "input", body.truncate)
        if body.dimensions is not None:
            with blaming("dimensions"):
                require_integer("dimensions", body.dimensions, 1, processor.pooling.size)
        with blaming_texts("input"):
            requests = processor.embed_requests(texts, body.truncate, body.dimensions, body.prompt_name)
        super().__init__(parser, body, requests)
        self._is_base64 = body.encoding_format == "base64"

    def body(self, vectors: list[list[float]]) -> Json:
        data = [
            {"object": "embedding", "index": index, "embedding": _base64(vector) if self._is_base64 else vector}
            for index, vector in enumerate(vectors)
        ]
        return {"object": "list", "data": data, "model": self.model, "usage": self.usage}


def _texts(given: Any) -> list[Any]:
    if isinstance(given, str) or (given and _is_token_ids(given)):
        return [given]
    if isinstance(given, list) and all(isinstance(each, str) or _is_token_ids(each) for each in given):
        return given
    raise ApiError("input must be a string, a list of token ids, or a list of either.", "input")


def _is_token_ids(value: Any) -> bool:
    return isinstance(value, list) and set(map(type, value)) <= {int}


def _base64(vector: list[float]) -> str:
    """Of little-endian float32, as OpenAI's clients read it."""
    return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()


ROUTE = Route("POST", "/v1/embeddings", Embeddings)
