"""vLLM's `/tokenize`, `/detokenize` and `/tokenizer_info`. They need no model, and take prompts too long for it."""

from typing import Any

from pydantic import Field

from optimum_gen.inputs.processor import InputProcessor
from optimum_gen.server.bodies import Body, parse
from optimum_gen.server.errors import ApiError, KeyNames, blaming, unsupported
from optimum_gen.server.messages import Conversation, Message, TemplateOptions, prepare_chat
from optimum_gen.server.request_parser import RequestParser
from optimum_gen.server.responder import Responder, Route
from optimum_gen.server.settings import MAX_MESSAGES
from optimum_gen.server.token_count import ReadyAnswer, all_tokens, max_tokenized, too_many_tokens
from optimum_gen.text.detokenizer import decode


class TokenizeBody(TemplateOptions, Conversation):
    """The body of `/tokenize`, with a prompt or a chat."""

    model: str | None = None
    prompt: str | None = None
    messages: list[Message] = Field(default=[], min_length=1, max_length=MAX_MESSAGES)
    add_special_tokens: bool | None = None  # true for a prompt, and false for a chat
    return_token_strs: bool = False


class DetokenizeBody(Body):
    """The body of `/detokenize`."""

    model: str | None = None
    tokens: list[Any]


def tokenize(parser: RequestParser, data: bytes) -> Responder:
    body = parse(TokenizeBody, data)
    parser.adapter_for(body.model)
    for key, value in body.other_keys.items():
        if key in ("chat_template", "documents") and value:  # a chat's other keys do not change its prompt
            raise unsupported(key, key)
    if (body.prompt is None) == (not body.messages):
        raise ApiError("Give either prompt or messages.", "prompt")
    text: str
    if body.prompt is None:
        chat = prepare_chat(parser, body.messages, body, KeyNames(), tools=body.tools, tool_choice=body.tool_choice)
        key, text = "messages", chat.text
    else:
        key, text = "prompt", body.prompt
    special = key == "prompt" if body.add_special_tokens is None else body.add_special_tokens
    tokens = all_tokens(parser, text, key, special)
    names = parser.tokenizer.convert_ids_to_tokens(tokens) if body.return_token_strs else None
    answer = {"count": len(tokens), "max_model_len": parser.max_length, "tokens": tokens, "token_strs": names}
    return ReadyAnswer(answer, len(tokens))


def detokenize(parser: RequestParser, data: bytes) -> Responder:
    most = max_tokenized(parser)
    body = parse(DetokenizeBody, data, most)
    parser.adapter_for(body.model)
    if len(body.tokens) > most:
        raise too_many_tokens("tokens", most)
    if not set(map(type, body.tokens)) <= {int}:
        raise ApiError("tokens must be a list of token ids.", "tokens")
    with blaming("tokens"):
        text = decode(parser.tokenizer, parser.processor.encode(body.tokens, "tokens")) if body.tokens else ""
    return ReadyAnswer({"prompt": text}, len(body.tokens))


def tokenizer_info(processor: InputProcessor) -> dict[str, Any]:
    """What a client needs in place of the tokenizer's own files, under the keys of `tokenizer_config.json`."""
    tokenizer = processor.tokenizer
    return {
        "tokenizer_class": type(tokenizer).__name__,
        **tokenizer.special_tokens_map,
        "model_max_length": processor.max_length,
        "chat_template": processor.chat_template or tokenizer.chat_template,
    }


ROUTES = [Route("POST", "/tokenize", tokenize), Route("POST", "/detokenize", detokenize)]
