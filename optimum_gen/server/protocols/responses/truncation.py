"""`truncation: "auto"`, which drops the oldest turns of a conversation that is too long for the model."""

import bisect
import dataclasses

from optimum_gen.server.chat_request import ChatGeneration, ChatRequest
from optimum_gen.server.errors import ApiError
from optimum_gen.server.messages import Message
from optimum_gen.server.request_parser import RequestParser

ANSWER_SHARE = 0.25  # of the context, which truncation leaves free unless the request asks for fewer tokens


def truncated_generation(parser: RequestParser, request: ChatRequest) -> ChatGeneration:
    """The generation of the whole conversation if it fits, or else of as much of its end as leaves room to answer."""
    if (whole := _unless_too_long(parser, request)) is not None:
        return whole
    room = min(int(parser.max_length * ANSWER_SHARE), request.settings.max_tokens or parser.max_length)

    def starting_at(start: int) -> ChatRequest:
        return dataclasses.replace(request, messages=_kept(request.messages, start))

    def leaves_room(start: int) -> bool:
        generation = _unless_too_long(parser, starting_at(start))
        return generation is not None and generation.usage.prompt_tokens + room <= parser.max_length

    # A tool's result cannot start a conversation, so it stays or goes with its call.
    starts = [index for index, message in enumerate(request.messages) if message.role in ("user", "assistant")] or [0]
    # The last start is not tried: if no other leaves room, it is all that can be done.
    best = bisect.bisect_left(starts, True, hi=len(starts) - 1, key=leaves_room)
    return ChatGeneration(parser, starting_at(starts[best]))


def _kept(messages: list[Message], start: int) -> list[Message]:
    """The messages from `start` on, behind all instructions and the user's message that they answer."""
    questions = [index for index in range(start + 1) if messages[index].role == "user"]
    return [
        message
        for index, message in enumerate(messages)
        if index >= start or index in questions[-1:] or message.role in ("system", "developer")
    ]


def _unless_too_long(parser: RequestParser, request: ChatRequest) -> ChatGeneration | None:
    try:
        return ChatGeneration(parser, request)
    except ApiError as error:
        if error.code != "context_length_exceeded":
            raise
        return None
