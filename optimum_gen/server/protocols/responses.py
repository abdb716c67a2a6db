"""OpenAI's `/v1/responses`, without state: a chat whose turns are items, and whose stream has typed events."""

from __future__ import annotations

import itertools
import time
import uuid
from typing import Any, Literal

from pydantic import Field
from pydantic_core import to_json

from optimum_gen.inputs.defaults import CheckpointDefaults
from optimum_gen.server.bodies import Body, parse, validate
from optimum_gen.server.chat_request import ChatGeneration, ChatRequest, ChatSettings
from optimum_gen.server.choices import ChoiceOutput
from optimum_gen.server.errors import ApiError, KeyNames
from optimum_gen.server.messages import Message
from optimum_gen.server.openai_format import logprob_entries
from optimum_gen.server.request_parser import RequestParser
from optimum_gen.server.responder import Json, Responder, Route
from optimum_gen.server.settings import MAX_MESSAGES

STATEFUL = ("previous_response_id", "conversation", "prompt", "store", "background", "context_management")
# What `include` may name besides log-probabilities belongs to tools and ciphers that are not here, so it adds nothing.
LOGPROBS = "message.output_text.logprobs"
# Of a chat's settings, these would change the answer's form.
CHAT_ONLY = ("messages", "n", "logprobs", "prompt_logprobs", "return_token_ids", "echo")
KEY_NAMES = KeyNames(
    messages="input",
    max_tokens="max_output_tokens",
    response_format="text.format",
    reasoning_effort="reasoning.effort",
)
# By an item's type: how its id starts, and the name of the events that carry its text.
ID_PREFIXES = {"reasoning": "rs", "message": "msg", "function_call": "fc"}
TEXT_EVENTS = {"reasoning": "reasoning_text", "message": "output_text", "function_call": "function_call_arguments"}
TEXT_KEYS = {"input_text": "text", "output_text": "text", "reasoning_text": "text", "refusal": "refusal"}


def _unsupported(name: str, advice: str = "Leave it out.") -> ApiError:
    key = name.partition("[")[0].partition(".")[0]
    return ApiError(f"{name} is not supported. {advice}", key, code="unsupported_parameter")


class Text(Body):
    """The key `text`, which holds the output format."""

    format: Json = Field(default={"type": "text"})
    verbosity: str | None = None


class Reasoning(Body):
    """The key `reasoning`. A summary is never written, since the reasoning itself is returned."""

    effort: str | None = None


class ResponsesBody(Body):
    """The body of `/v1/responses`. Its other keys, such as `temperature`, are checked as `ChatSettings`."""

    input: Any
    instructions: str | None = None
    max_output_tokens: int | None = Field(default=None, ge=1)
    tools: list[Json] = Field(default=[])
    tool_choice: Any = "auto"
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    include: list[str] = Field(default=[])
    top_logprobs: int = 0
    truncation: Literal["disabled", "auto"] = "disabled"
    max_tool_calls: int | None = None  # it limits only built-in tools

    def chat_request(self) -> ChatRequest:
        self._require_supported()
        messages = self._messages()
        tools = [_tool(tool, f"tools[{index}]") for index, tool in enumerate(self.tools)]
        tool_choice: Any = self.tool_choice if isinstance(self.tool_choice, str) else _tool(self.tool_choice)
        if not tools:
            tool_choice = tool_choice or None
        settings = self._settings()
        output_format = _nested(self.text.format, "json_schema")
        if output_format in ({}, {"type": "text"}):
            output_format = settings.response_format
        return ChatRequest(messages, settings, tools, tool_choice, output_format, KEY_NAMES)

    def _require_supported(self) -> None:
        for key in STATEFUL:
            if self.other_keys.get(key):
                raise _unsupported(key, "This server keeps no state: send the whole conversation as input.")
        for key in CHAT_ONLY:
            if self.other_keys.get(key) not in (None, False, 1 if key == "n" else None):
                raise _unsupported(key)
        if self.truncation == "auto":
            raise _unsupported("truncation", "Shorten the input, and leave it out.")

    def _settings(self) -> ChatSettings:
        given = {key: value for key, value in self.other_keys.items() if key not in (*STATEFUL, "messages")}
        own: Json = {
            "max_tokens": self.max_output_tokens,
            "verbosity": self.text.verbosity,
            "reasoning_effort": self.reasoning.effort,
        }
        if LOGPROBS in self.include:
            own |= {"logprobs": True, "top_logprobs": self.top_logprobs}
        given |= {key: value for key, value in own.items() if value}
        return validate(ChatSettings, given, KEY_NAMES)

    def echoed(self, checkpoint: CheckpointDefaults) -> Json:
        """What a response repeats of its request."""
        defaults: Json = {"parallel_tool_calls": True, "metadata": {}}
        defaults |= {name: checkpoint.get(name, 1.0) for name in ("temperature", "top_p")}
        own = self.model_dump(include={"instructions", "max_output_tokens", "tools", "tool_choice", "truncation"})
        own |= {"text": {"format": self.text.format}, "reasoning": {"effort": self.reasoning.effort}, "store": False}
        return own | {key: self.other_keys.get(key, default) for key, default in defaults.items()}

    def _messages(self) -> list[Message]:
        items = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        if not isinstance(items, list) or not 0 < len(items) <= MAX_MESSAGES:
            raise ApiError(f"input must be a string, or a list of 1 to {MAX_MESSAGES} items.", "input")
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for index, item in enumerate(items):
            message = _message(item, f"input[{index}]")
            if messages and _continues(messages[-1], message):
                calls = [*messages[-1].get("tool_calls", []), *message.get("tool_calls", [])]
                messages[-1] |= message | ({"tool_calls": calls} if calls else {})
            else:
                messages.append(message)
        if len(messages) > MAX_MESSAGES:
            raise ApiError(f"input and instructions make more than the limit of {MAX_MESSAGES} messages.", "input")
        return [Message.model_validate(message) for message in messages]


def _continues(last: Json, message: Json) -> bool:
    """Whether two items are one turn. Its reasoning, text and calls are separate items, but one message."""
    return last["role"] == message["role"] == "assistant" and last.keys() & message.keys() <= {"role", "tool_calls"}


def _message(item: Any, label: str) -> Json:
    if not isinstance(item, dict):
        raise ApiError(f"{label} must be an object.", "input")
    kind = item.get("type") or "message"
    if kind == "message":
        if item.get("role") not in ("system", "developer", "user", "assistant"):
            raise ApiError(f"{label}.role must be system, developer, user or assistant.", "input")
        return {"role": item["role"], "content": _text(item.get("content"), f"{label}.content")}
    if kind == "reasoning":
        return {"role": "assistant", "reasoning_content": _text(item.get("content") or "", f"{label}.content")}
    if kind == "function_call":
        function = {key: _string(item, key, label) for key in ("name", "arguments")}
        call = {"id": _string(item, "call_id", label), "type": "function", "function": function}
        return {"role": "assistant", "tool_calls": [call]}
    if kind == "function_call_output":
        content = _text(item.get("output"), f"{label}.output")
        return {"role": "tool", "tool_call_id": _string(item, "call_id", label), "content": content}
    raise _unsupported(f"{label} of type {kind!r:.40}", "Send messages, reasoning, function calls and their outputs.")


def _string(item: Json, key: str, label: str) -> str:
    if not isinstance(value := item.get(key), str):
        raise ApiError(f"{label}.{key} must be a string.", "input")
    return value


def _text(content: Any, label: str) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        texts = [part.get(TEXT_KEYS.get(str(part.get("type")))) for part in content]
        if all(isinstance(text, str) for text in texts):
            return "\n".join(texts)
    raise ApiError(f"{label} must be a string, or a list of parts of type input_text or output_text.", "input")


def _tool(tool: Any, label: str = "tool_choice") -> Json:
    if not isinstance(tool, dict) or tool.get("type") != "function":
        raise _unsupported(f"{label} of another type than function", "Tools run in the client.")
    return _nested(tool, "function")


def _nested(flat: Json, kind: str) -> Json:
    """An object in a chat's shape, which nests under the type's name what this protocol puts beside `type`."""
    if flat.get("type") != kind:
        return flat
    return {"type": kind, kind: {key: value for key, value in flat.items() if key != "type" and value is not None}}


class ResponsesResponder(Responder):
    """Writes `Delta`s as output items. One item is open at a time, and a stream gets an event for each change."""

    def __init__(self, parser: RequestParser, data: bytes) -> None:
        body = parse(ResponsesBody, data)
        request = body.chat_request()
        self._generation = ChatGeneration(parser, request)
        self.choices = self._generation.choices
        self.max_numbers = self._generation.max_numbers
        self.constrained_by = self._generation.constrained_by
        self._has_logprobs = request.settings.logprobs
        self._spelling = parser.spelling
        self._head = {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": self._generation.model,
            **body.echoed(parser.processor.defaults),
        }
        self._tokens: list[int] = []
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

    def _add(self, choice_output: ChoiceOutput) -> None:
        delta = self._generation.delta(choice_output)
        self._tokens += choice_output.output.token_ids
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
        for call in delta.calls:
            self._begin("function_call", call_id=call.id, name=call.name, arguments="")
            if call.arguments:
                self._write(call.arguments)

    def _continue(self, kind: str) -> None:
        """Make sure that the open item is a message, or reasoning."""
        if self._open is not None and self._open["type"] == kind:
            return
        fields: Json = {"role": "assistant"} if kind == "message" else {"summary": []}
        self._begin(kind, **fields, content=[])
        self._emit_for_item("content_part.added", part=self._part(kind, "", []))

    def _begin(self, kind: str, **fields: Any) -> None:
        self._end("completed")
        self._open = {"id": f"{ID_PREFIXES[kind]}_{uuid.uuid4().hex}", "type": kind, "status": "in_progress", **fields}
        self._emit("output_item.added", output_index=len(self._items), item=self._open)

    def _write(self, text: str, **fields: Any) -> None:
        assert self._open is not None
        self._pieces.append(text)
        self._emit_for_item(f"{TEXT_EVENTS[self._open['type']]}.delta", delta=text, **fields)

    def _end(self, status: str) -> None:
        if (item := self._open) is None:
            return
        kind = item["type"]
        text = "".join(self._pieces)
        if kind == "function_call":
            item["arguments"] = text
            self._emit_for_item(f"{TEXT_EVENTS[kind]}.done", name=item["name"], arguments=text)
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
        self._end(status)
        used = self._generation.usage
        usage = {
            "input_tokens": used.prompt_tokens,
            "input_tokens_details": {"cached_tokens": used.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": used.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": self._count_reasoning()},
            "total_tokens": used.total_tokens,
        }
        return self._response(status) | {"usage": usage}

    def _count_reasoning(self) -> int:
        """The tokens up to the reasoning's last character."""
        if self._items[0]["type"] != "reasoning":
            return 0
        reasoning = self._items[0]["content"][0]["text"].encode()
        spelled = [self._spelling.bytes_of(token) for token in self._tokens]
        end = max(b"".join(spelled).find(reasoning), 0) + len(reasoning)
        return sum(start < end for start in itertools.accumulate(map(len, spelled[:-1]), initial=0))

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
            data = to_json(head | fields, inf_nan_mode="null")
            self._events.append(b"event: response.%s\ndata: %s\n\n" % (kind.encode(), data))

    def _take_events(self) -> bytes:
        events, self._events = self._events, []
        return b"".join(events)


ROUTE = Route("POST", "/v1/responses", ResponsesResponder)
