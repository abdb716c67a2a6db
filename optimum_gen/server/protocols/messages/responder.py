"""The answers to Messages requests: content blocks and their events, a token count, or an error."""

from __future__ import annotations

import base64
import contextlib
import uuid
from typing import Any

from pydantic_core import from_json, to_json

from optimum_gen.results import ReplyEnd
from optimum_gen.server.bodies import parse
from optimum_gen.server.chat_request import ChatGeneration
from optimum_gen.server.choices import ChoiceOutput
from optimum_gen.server.errors import ApiError
from optimum_gen.server.messages import prepare_chat
from optimum_gen.server.protocols.messages.body import CARRIED_REASONING, KEY_NAMES, NO_THREADS, MessagesBody
from optimum_gen.server.request_parser import RequestParser
from optimum_gen.server.responder import Json, Responder, named_event
from optimum_gen.server.token_count import ReadyAnswer, all_tokens

# Clients drop a thinking block that has no signature. Nothing is signed here, and no signature is checked.
UNSIGNED = "unsigned"
# By a block's type: the type of its deltas, and the key of their text.
DELTAS = {
    "thinking": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "tool_use": ("input_json_delta", "partial_json"),
}
STOP_REASONS: dict[ReplyEnd, str] = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class MessagesResponder(Responder):
    """Writes `Delta`s as content blocks. One block is open at a time, and a stream gets an event for each change."""

    def __init__(self, parser: RequestParser, data: bytes) -> None:
        body = parse(MessagesBody, data)
        self._generation = ChatGeneration(parser, body.chat_request())
        self.choices = self._generation.choices
        self.max_numbers = self._generation.max_numbers
        self.constrained_by = self._generation.constrained_by
        self._omits_thinking = body.thinking is not None and body.thinking.display != "summarized"
        self._id = f"msg_{uuid.uuid4().hex}"
        self._ending: Json = {"stop_reason": None, "stop_sequence": None}
        self._blocks: list[Json] = []  # those that are done
        self._open: Json | None = None
        self._pieces: list[str] = []  # of the open block's text
        self._events: list[bytes] = []  # not yet sent
        self._has_begun = False  # whether any event has been sent
        self._emit("message_start", message=self._message())

    def answer(self, outputs: list[ChoiceOutput]) -> bytes:
        self._add(outputs[0])
        self._end_block()
        return to_json(self._message(), inf_nan_mode="null")

    def events(self, outputs: list[ChoiceOutput]) -> bytes:
        for choice_output in outputs:
            self._add(choice_output)
        return self._take_events()

    def last_events(self) -> bytes:
        self._end_block()
        self._emit("message_delta", delta=self._ending, usage=self._usage())
        self._emit("message_stop")
        return self._take_events()

    def ping(self) -> bytes:
        return named_event({"type": "ping"}) if self._has_begun else super().ping()

    def error_event(self, error: ApiError) -> bytes:
        return named_event(error_body(error))

    def _add(self, choice_output: ChoiceOutput) -> None:
        delta = self._generation.delta(choice_output)
        if delta.reasoning:
            self._continue_block({"type": "thinking", "thinking": "", "signature": ""})
            self._write(delta.reasoning)
        if delta.content:
            self._continue_block({"type": "text", "text": ""})
            self._write(delta.content)
        for piece in delta.call_pieces:
            if piece.name is not None:
                self._begin_block({"type": "tool_use", "id": piece.id, "name": piece.name, "input": {}})
            if piece.arguments:
                self._write(piece.arguments)
        if delta.finish_reason is not None:
            stop_string = choice_output.output.stop_string
            if delta.finish_reason == "stop" and stop_string is not None:
                self._ending = {"stop_reason": "stop_sequence", "stop_sequence": stop_string}
            else:
                self._ending["stop_reason"] = STOP_REASONS[delta.finish_reason]

    def _continue_block(self, empty: Json) -> None:
        if self._open is None or self._open["type"] != empty["type"]:
            self._begin_block(empty)

    def _begin_block(self, empty: Json) -> None:
        self._end_block()
        self._open = empty
        self._emit("content_block_start", index=len(self._blocks), content_block=empty)

    def _write(self, text: str) -> None:
        assert self._open is not None
        self._pieces.append(text)
        if not (self._omits_thinking and self._open["type"] == "thinking"):
            kind, key = DELTAS[self._open["type"]]
            self._emit_delta({"type": kind, key: text})

    def _end_block(self) -> None:
        if (block := self._open) is None:
            return
        text = "".join(self._pieces)
        if block["type"] == "text":
            block["text"] = text
        elif block["type"] == "tool_use":
            with contextlib.suppress(ValueError):  # a call that was cut may have no arguments yet
                block["input"] = from_json(text, allow_partial=True)
        else:
            if self._omits_thinking:
                block["signature"] = CARRIED_REASONING + base64.b64encode(text.encode()).decode()
            else:
                block |= {"thinking": text, "signature": UNSIGNED}
            self._emit_delta({"type": "signature_delta", "signature": block["signature"]})
        self._emit("content_block_stop", index=len(self._blocks))
        self._blocks.append(block)
        self._open = None
        self._pieces = []

    def _message(self) -> Json:
        head = {"id": self._id, "type": "message", "role": "assistant", "model": self._generation.model}
        return {**head, "content": self._blocks, **self._ending, "usage": self._usage()}

    def _usage(self) -> Json:
        used = self._generation.usage
        return {
            "input_tokens": used.prompt_tokens - used.cached_tokens,  # clients add the three counts up
            "cache_read_input_tokens": used.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": used.completion_tokens,
            "output_tokens_details": {"thinking_tokens": used.reasoning_tokens},
        }

    def _emit_delta(self, delta: Json) -> None:
        self._emit("content_block_delta", index=len(self._blocks), delta=delta)

    def _emit(self, kind: str, **fields: Any) -> None:
        if self.choices[0].streams:
            self._events.append(named_event({"type": kind, **fields}))

    def _take_events(self) -> bytes:
        self._has_begun = True
        events, self._events = self._events, []
        return b"".join(events)


def count_tokens(parser: RequestParser, data: bytes) -> Responder:
    """The length of the prompt that `/v1/messages` makes of the same body, even if it is too long for the model."""
    request = parse(MessagesBody, data).chat_request()
    settings = request.settings
    settings.require_supported()
    parser.adapter_for(settings.model)
    chat = prepare_chat(
        parser, request.messages, settings, KEY_NAMES, tools=request.tools, tool_choice=request.tool_choice
    )
    tokens = all_tokens(parser, chat.text, "messages", settings.add_special_tokens)
    return ReadyAnswer({"input_tokens": len(tokens)}, tokens=0)


def error_body(error: ApiError) -> Json:
    fields: Json = {"type": ERROR_TYPES.get(error.status, "invalid_request_error"), "message": error.message}
    if error.code == NO_THREADS:
        fields["details"] = {"error_code": NO_THREADS}
    return {"type": "error", "error": fields}
