"""What the routes share that only tokenize. They need no model, and take prompts that are too long for it."""

from pydantic_core import to_json

from optimum_gen.server.choices import ChoiceOutput
from optimum_gen.server.errors import ApiError, blaming
from optimum_gen.server.request_parser import RequestParser
from optimum_gen.server.responder import Json, Responder
from optimum_gen.server.settings import MAX_TOKENIZED


class ReadyAnswer(Responder):
    """An answer that is ready, and needs no engine. It holds so many `tokens`."""

    def __init__(self, answer: Json, tokens: int) -> None:
        self.choices = []
        self.max_numbers = tokens
        self._answer = to_json(answer)

    def answer(self, outputs: list[ChoiceOutput]) -> bytes:
        return self._answer


def max_tokenized(parser: RequestParser) -> int:
    return max(MAX_TOKENIZED, parser.max_length)


def all_tokens(parser: RequestParser, text: str, key: str, add_special_tokens: bool) -> list[int]:
    """The tokens of the text that came under `key`."""
    most = max_tokenized(parser)
    if parser.far_exceeds(text, most):
        raise too_many_tokens(key, most)
    with blaming(key):
        if text:
            tokens = parser.processor.encode(text, key, add_special_tokens)
        else:
            tokens = parser.tokenizer.encode("", add_special_tokens=add_special_tokens)
    if len(tokens) > most:
        raise too_many_tokens(key, most)
    return tokens


def too_many_tokens(key: str, most: int) -> ApiError:
    return ApiError(f"{key} has more than the limit of {most} tokens.", key)
