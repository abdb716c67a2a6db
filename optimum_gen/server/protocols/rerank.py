"""`/v1/rerank` in vLLM's form, which the clients of Jina and Cohere speak too."""

import uuid

from pydantic import Field

from optimum_gen.inputs.pooling import Truncate
from optimum_gen.server.bodies import parse
from optimum_gen.server.errors import ApiError
from optimum_gen.server.pooling import PoolingBody, PoolingResponder, pair_requests
from optimum_gen.server.request_parser import RequestParser
from optimum_gen.server.responder import Json, Route


class RerankBody(PoolingBody):
    """The body of `/v1/rerank`."""

    query: str
    documents: list[str]
    top_n: int = Field(default=0, ge=0)  # 0 gives all
    return_documents: bool = True
    max_tokens_per_doc: int | None = None  # Cohere's way to ask for truncation

    @property
    def truncate(self) -> Truncate:
        return super().truncate or self.max_tokens_per_doc is not None


class Ranking(PoolingResponder):
    """The documents with their scores, the best first."""

    def __init__(self, parser: RequestParser, data: bytes) -> None:
        body = parse(RerankBody, data)
        if body.max_tokens_per_doc is not None and body.max_tokens_per_doc < parser.max_length:
            message = f"max_tokens_per_doc must be at least {parser.max_length}. Use truncate_prompt_tokens for less."
            raise ApiError(message, "max_tokens_per_doc")
        super().__init__(
            parser, body, pair_requests(parser, body, [body.query], body.documents, ("query", "documents"))
        )
        self._documents = body.documents if body.return_documents else None
        self._top_n = body.top_n or None

    def body(self, vectors: list[list[float]]) -> Json:
        results: list[Json] = [{"index": index, "relevance_score": score} for index, [score] in enumerate(vectors)]
        for result, text in zip(results, self._documents or (), strict=False):
            result["document"] = {"text": text}
        results.sort(key=lambda result: result["relevance_score"], reverse=True)
        best = results[: self._top_n]
        return {"id": f"rerank-{uuid.uuid4().hex}", "model": self.model, "usage": self.usage, "results": best}


ROUTES = [Route("POST", path, Ranking) for path in ("/v1/rerank", "/v2/rerank", "/rerank")]
