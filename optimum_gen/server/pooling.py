"""What the routes that embed, rerank and score share: their body's keys, their limits, and their choices."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from pydantic import Field
from pydantic_core import to_json

from optimum_gen.inputs.pooling import PoolingProcessor, TooLongError, Truncate, able_to
from optimum_gen.inputs.processor import InputProcessor
from optimum_gen.request import Request
from optimum_gen.server.bodies import Body, Priority
from optimum_gen.server.choices import Choice, ChoiceOutput
from optimum_gen.server.errors import ApiError, blaming, unsupported
from optimum_gen.server.request_parser import RequestParser
from optimum_gen.server.responder import Json, Responder
from optimum_gen.server.settings import MAX_POOLED_TEXTS, MAX_QUERY_CHARACTERS


class PoolingBody(Body):
    """The keys of all three routes."""

    model: str | None = None
    user: str | None = None
    priority: Priority = 0
    truncate_prompt_tokens: int | None = Field(default=None, ge=-1)  # -1 keeps all that fit

    @property
    def truncate(self) -> Truncate:
        keep = self.truncate_prompt_tokens
        if keep is None:
            return False
        return True if keep == -1 else keep


@dataclass(frozen=True, kw_only=True)
class PooledChoice(Choice):
    """One text or pair, whose request is already made."""

    request: Request

    def requests(self, processor: InputProcessor) -> list[Request]:
        return [self.request]


class PoolingResponder(Responder):
    """Waits for a list of numbers from each request, and writes them in one piece."""

    def __init__(self, parser: RequestParser, body: PoolingBody, requests: list[Request]) -> None:
        self.model = parser.settings.served_model_name
        self.choices = [
            PooledChoice(request.prompt.token_ids, None, priority=body.priority, request=request)
            for request in requests
        ]
        self.max_numbers = 0
        tokens = sum(request.max_length for request in requests)
        self.usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        for choice in self.choices:
            parser.log_prompt("input", choice.prompt)

    def answer(self, outputs: list[ChoiceOutput]) -> bytes:
        return to_json(self.body([each.output.unwrap()[0] for each in outputs]))

    @abstractmethod
    def body(self, vectors: list[list[float]]) -> Json:
        """The response, from each request's embedding or scores."""


def processor_for(job: str, parser: RequestParser, body: PoolingBody) -> PoolingProcessor:
    """The processor of a model that can do `job`, once the body's shared keys have been checked."""
    parser.adapter_for(body.model)
    with blaming(None):
        processor = able_to(job, parser.processor)
    for key in body.other_keys:  # even a false one, such as vLLM's `normalize`, would change the answer
        raise unsupported(key[:80], key[:80])
    return processor


def require_within_limits(parser: RequestParser, texts: Sequence[Any], key: str, truncate: Truncate) -> None:
    """Refuse too many texts, and any that is far too long, without tokenizing all of it."""
    if not 1 <= len(texts) <= MAX_POOLED_TEXTS:
        raise ApiError(f"{key} must have from 1 to {MAX_POOLED_TEXTS} texts; got {len(texts)}.", key)
    for text in () if truncate else texts:
        if isinstance(text, str) and parser.far_exceeds(text, parser.max_length):
            message = f"{key} has a text far beyond the limit of {parser.max_length} tokens. Shorten it."
            raise ApiError(message, key, code="context_length_exceeded")


def pair_requests(
    parser: RequestParser, body: PoolingBody, queries: list[str], documents: list[str], keys: tuple[str, str]
) -> list[Request]:
    """A request for each document, with its own query or the only one. `keys` name the two in the body."""
    processor, (query_key, document_key) = processor_for("rerank", parser, body), keys
    # A query is tokenized again with each document, so even truncation does not let a huge one in.
    require_within_limits(parser, queries, query_key, truncate=False)
    require_within_limits(parser, documents, document_key, body.truncate)
    if len(queries) == 1:
        if len(queries[0]) * len(documents) > MAX_QUERY_CHARACTERS:
            message = f"{query_key} times its documents is over the limit of {MAX_QUERY_CHARACTERS} characters."
            raise ApiError(message, query_key)
        queries = queries * len(documents)
    if len(queries) != len(documents):
        raise ApiError(f"{query_key} must have one text, or as many as {document_key}.", query_key)
    with blaming_texts(document_key):
        return processor.pair_requests(list(zip(queries, documents, strict=True)), body.truncate)


@contextmanager
def blaming_texts(key: str) -> Iterator[None]:
    """As `blaming`, with the code by which clients know a text that is too long."""
    with blaming(key):
        try:
            yield
        except TooLongError as error:
            raise ApiError(f"{key}: {error}", key, code="context_length_exceeded") from error
