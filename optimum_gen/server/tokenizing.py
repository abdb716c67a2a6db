"""vLLM's `/tokenize` and `/detokenize`. They need no model, and take texts that are too long for it."""

from typing import Any

from pydantic import Field
from pydantic_core import to_json

from optimum_gen.server.bodies import Body, parse
from optimum_gen.server.chat_bodies import Conversation, Message
from optimum_gen.server.choices import ChoiceOutput
from optimum_gen.server.errors import ApiError, blaming, unsupported
from optimum_gen.server.intake import Exchange, Intake
from optimum_gen.server.settings import MAX_MESSAGES, MAX_TOKENIZED
from optimum_gen.text.detokenizer import decode


class TokenizeBody(Conversation):
    model: str | None = None
    prompt: str | None = None
    messages: list[Message] = Field(default=[], min_length=1, max_length=MAX_MESSAGES)
    add_special_tokens: bool | None = None  # true for a prompt, and false for a chat
    return_token_strs: bool = False


class DetokenizeBody(Body):
    model: str | None = None
    tokens: list[Any]


class _Answered(Exchange):
    def __init__(self, answer: dict[str, Any], tokens: int) -> None:
        self.choices, self.numbers, self._answer = [], tokens, to_json(answer)

    def answer(self, results: list[ChoiceOutput]) -> bytes:
        return self._answer


def tokenize(intake: Intake, data: bytes) -> Exchange:
    body, most = parse(TokenizeBody, data), max(MAX_TOKENIZED, intake.max_length)
    intake.adapter_for(body.model)
    for key, value in body.other_keys.items():
        if key in ("chat_template", "documents") and value:  # a chat's other keys do not change its prompt
            raise unsupported(key, key)
    if (body.prompt is None) == (not body.messages):
        raise ApiError("Give either prompt or messages.", "prompt")
    key, text = ("messages", body.chat(intake).text) if body.prompt is None else ("prompt", body.prompt)
    special = key == "prompt" if body.add_special_tokens is None else body.add_special_tokens
    if intake.far_exceeds(text, most):
        raise _too_many(key, most)
    with blaming(key):
        tokens = (
            intake.processor.encode(text, key, special)
            if text
            else intake.tokenizer.encode("", add_special_tokens=special)
        )
    if len(tokens) > most:
        raise _too_many(key, most)
    names = intake.tokenizer.convert_ids_to_tokens(tokens) if body.return_token_strs else None
    answer = {"count": len(tokens), "max_model_len": intake.max_length, "tokens": tokens, "token_strs": names}
    return _Answered(answer, len(tokens))


def detokenize(intake: Intake, data: bytes) -> Exchange:
    most = max(MAX_TOKENIZED, intake.max_length)
    body = parse(DetokenizeBody, data, most)
    intake.adapter_for(body.model)
    if len(body.tokens) > most:
        raise _too_many("tokens", most)
    if not set(map(type, body.tokens)) <= {int}:
        raise ApiError("tokens must be a list of token ids.", "tokens")
    with blaming("tokens"):
        text = decode(intake.tokenizer, intake.processor.encode(body.tokens, "tokens")) if body.tokens else ""
    return _Answered({"prompt": text}, len(body.tokens))


def _too_many(key: str, most: int) -> ApiError:
    return ApiError(f"{key} has more than the limit of {most} tokens.", key)
