"""Writes a response, whole or as typed events, and stores it."""

from __future__ import annotations

import itertools
import time
import uuid
from typing import Any

from pydantic_core import from_json, to_json

from optimum_gen.results import CallPiece
from optimum_gen.server.bodies import parse
from optimum_gen.server.chat_request import ChatGeneration
from optimum_gen.server.choices import ChoiceOutput
from optimum_gen.server.errors import ApiError
from optimum_gen.server.openai_format import logprob_entries
from optimum_gen.server.protocols.responses.body import ResponsesBody
from optimum_gen.server.protocols.responses.items import conversation, message_part
from optimum_gen.server.protocols.responses.tools import OfferedTools, ToolName
from optimum_gen.server.protocols.responses.truncation import truncated_generation
from optimum_gen.server.request_parser import RequestParser
from optimum_gen.server.responder import Json, Responder, named_event
from optimum_gen.server.response_store import StoredResponse
from optimum_gen.text.tools import CUSTOM_INPUT

# By an item's type: how its id starts, and the name of the events that carry its text.
ID_PREFIXES = {"reasoning": "rs", "message": "msg", "function_call": "fc", "custom_tool_call": "ctc"}
TEXT_EVENTS = {
    "reasoning": "reasoning_text",
    "message": "output_text",
    "function_call": "function_call_arguments",
    "custom_tool_call": "custom_tool_call_input",
}


class ResponsesResponder(Responder):
    """Writes `Delta`s as output items. One item is open at a time, and a stream gets an event for each change."""

    def __init__(self, parser: RequestParser, data: bytes) -> None:
        body = parse(ResponsesBody, data)
        tools = OfferedTools(body.tools)
        parts = conversation(parser, body.previous_response_id, body.input)
        request = body.chat_request(parts, tools)
        if body.truncation == "auto":
            self._generation = truncated_generation(parser, request)
        else:
            self._generation = ChatGeneration(parser, request)
        self._stored = parser.stored if body.store else None
        self._conversation = parts if self._stored else []
        self._tool_names = tools.names
        self.choices = self._generation.choices
        self.max_numbers = self._generation.max_numbers
        self.constrained_by = self._generation.constrained_by
        self._has_logprobs = request.settings.logprobs
        self._spelling = parser.spelling
        self._head: Json = {
            "id": _new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": self._generation.model,
            "tools": tools.accepted,
            "store": self._stored is not None,
            **body.echoed(parser.processor.defaults),
        }
        self._whole_calls: set[str] = set()  # by id
        self._is_cut = False  # by the limit on its length
        self._items: list[Json] = []  # those that are done
        self._open: Json | None = None
        self._pieces: list[str] = []  # of the open item's text
        self._logprobs: list[Json] = []  # for the next message that ends
        self._events: list[bytes] = []  # not yet sent
        self._sequence_numbers = itertools.count()
        for kind in ("created", "in_progress"):
            self._emit(kind, response=self._response("in_progress"))

    def answer(self, outputs: list[ChoiceOutput]) -> bytes:
        self._add(outputs[0])
        return to_json(self._finish(), inf_nan_mode="null")  # it repeats `metadata`, which may hold anything

    def events(self, outputs: list[ChoiceOutput]) -> bytes:
        for choice_output in outputs:
            self._add(choice_output)
        return self._take_events()

    def last_events(self) -> bytes:
        response = self._finish()
        self._emit(response["status"], response=response)
        return self._take_events()

    def error_event(self, error: ApiError) -> bytes:
        """OpenAI's client raises at the key `error` of the first event, and Codex reads the second."""
        fields = {"code": error.code, "message": error.message, "param": error.param}
        head = {"type": "error", "sequence_number": next(self._sequence_numbers)}
        self._events.append(named_event(head | fields | error.body))
        cause = {"code": "server_error" if error.status >= 500 else "invalid_prompt", "message": error.message}
        self._emit("failed", response=self._response("failed") | {"error": cause})
        return self._take_events()

    def _add(self, choice_output: ChoiceOutput) -> None:
        delta = self._generation.delta(choice_output)
        if delta.finish_reason == "length":
            self._is_cut = True
        if delta.reasoning:
            self._continue("reasoning")
            self._write(delta.reasoning)
        if delta.content:
            self._continue("message")
        logprobs = logprob_entries(choice_output, self._spelling) if self._has_logprobs else []
        self._logprobs += logprobs
        if delta.content:
            self._write(delta.content, logprobs=logprobs)
        self._whole_calls.update(call.id for call in delta.calls)
        for piece in delta.call_pieces:
            if piece.name is not None:
                self._begin_call(piece, self._tool_names.get(piece.name, ToolName(piece.name)))
            if piece.arguments:
                self._write(piece.arguments)

    def _begin_call(self, piece: CallPiece, tool: ToolName) -> None:
        fields = {"call_id": piece.id, "name": tool.name}
        if tool.namespace:
            fields["namespace"] = tool.namespace
        if tool.is_custom:
            self._begin("custom_tool_call", **fields, input="")
        else:
            self._begin("function_call", **fields, arguments="")

    def _continue(self, kind: str) -> None:
        """Make sure that the open item is a message, or reasoning."""
        if self._open is not None and self._open["type"] == kind:
            return
        fields: Json = {"role": "assistant"} if kind == "message" else {"summary": []}
        self._begin(kind, **fields, content=[])
        self._emit_for_item("content_part.added", part=self._part(kind, "", []))

    def _begin(self, kind: str, **fields: Any) -> None:
        self._end("completed")
        self._open = {"id": _new_id(ID_PREFIXES[kind]), "type": kind, "status": "in_progress", **fields}
        self._emit("output_item.added", output_index=len(self._items), item=self._open)

    def _write(self, text: str, **fields: Any) -> None:
        assert self._open is not None
        self._pieces.append(text)
        if self._open["type"] != "custom_tool_call":  # whose text must first be read out of the JSON
            self._emit_for_item(f"{TEXT_EVENTS[self._open['type']]}.delta", delta=text, **fields)

    def _end(self, status: str) -> None:
        if (item := self._open) is None:
            return
        kind = item["type"]
        text = "".join(self._pieces)
        if kind == "function_call":
            item["arguments"] = text
            self._emit_for_item(f"{TEXT_EVENTS[kind]}.done", name=item["name"], arguments=text)
        elif kind == "custom_tool_call":
            item["input"] = _custom_input(text)
            self._emit_for_item(f"{TEXT_EVENTS[kind]}.delta", delta=item["input"])
            self._emit_for_item(f"{TEXT_EVENTS[kind]}.done", input=item["input"])
        else:
            part = self._part(kind, text, self._logprobs)
            item["content"] = [part]
            fields = {key: part[key] for key in ("text", "logprobs") if key in part}
            self._emit_for_item(f"{TEXT_EVENTS[kind]}.done", **fields)
            self._emit_for_item("content_part.done", part=part)
        item["status"] = status
        self._emit("output_item.done", output_index=len(self._items), item=item)
        self._items.append(item)
        self._open = None
        self._pieces = []
        if kind == "message":  # it has those of the reasoning too, as in a whole answer
            self._logprobs = []

    @staticmethod
    def _part(kind: str, text: str, logprobs: list[Json]) -> Json:
        part: Json = {"type": TEXT_EVENTS[kind], "text": text}
        return part | {"annotations": [], "logprobs": logprobs} if kind == "message" else part

    def _finish(self) -> Json:
        if self._open is None:  # nothing was said
            self._continue("message")
        status = "incomplete" if self._is_cut else "completed"
        ends_with_whole_call = self._open is not None and self._open.get("call_id") in self._whole_calls
        self._end("completed" if ends_with_whole_call else status)
        if self._stored is not None:
            output = {item["id"]: message_part(item, "output") for item in self._items}
            self._stored.add(self._head["id"], StoredResponse(self._conversation, output))
        used = self._generation.usage
        usage = {
            "input_tokens": used.prompt_tokens,
            "input_tokens_details": {"cached_tokens": used.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": used.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": used.reasoning_tokens},
            "total_tokens": used.total_tokens,
        }
        return self._response(status) | {"usage": usage}

    def _response(self, status: str) -> Json:
        details = {"reason": "max_output_tokens"} if self._is_cut else None
        return self._head | {"status": status, "error": None, "incomplete_details": details, "output": self._items}

    def _emit_for_item(self, kind: str, **fields: Any) -> None:
        assert self._open is not None
        position = {"content_index": 0} if "content" in self._open else {}
        self._emit(kind, item_id=self._open["id"], output_index=len(self._items), **position, **fields)

    def _emit(self, kind: str, **fields: Any) -> None:
        if self.choices[0].streams:
            head = {"type": f"response.{kind}", "sequence_number": next(self._sequence_numbers)}
            self._events.append(named_event(head | fields))

    def _take_events(self) -> bytes:
        events, self._events = self._events, []
        return b"".join(events)


def _new_id(prefix: str) -> str:
    """An id gives access to what is stored under it. `uuid4` has 122 bits from the system's secure source."""
    return f"{prefix}_{uuid.uuid4().hex}"


def _custom_input(arguments: str) -> str:
    """A custom tool's text, from the arguments of the function that stood for it. They may have been cut."""
    try:
        given = from_json(arguments, allow_partial="trailing-strings")
    except ValueError:
        return arguments
    text = given.get(CUSTOM_INPUT) if isinstance(given, dict) else None
    return text if isinstance(text, str) else arguments
