"""`/v1/responses`, without state. It is a chat completion, whose parts are written as items and typed events."""

from __future__ import annotations

import itertools
import re
import time
import uuid
from typing import Any

from pydantic_core import to_json

from optimum_gen.server.bodies import parse
from optimum_gen.server.choices import ChoiceOutput
from optimum_gen.server.errors import ApiError
from optimum_gen.server.intake import Exchange, Intake
from optimum_gen.server.openai_chat import ChatCompletion
from optimum_gen.server.responses_bodies import OWN_NAMES, Json, ResponsesBody

# By an item's type: how its id starts, and the name of the events that carry its text.
PREFIXES = {"reasoning": "rs", "message": "msg", "function_call": "fc"}
TEXTS = {"reasoning": "reasoning_text", "message": "output_text", "function_call": "function_call_arguments"}


class ModelResponse(Exchange):
    def __init__(self, intake: Intake, data: bytes) -> None:
        body = parse(ResponsesBody, data)
        chat = body.as_chat()
        try:
            self._chat = ChatCompletion(intake, to_json(chat))
        except ApiError as error:
            raise _in_own_names(error) from error
        self.choices, self.numbers = self._chat.choices, self._chat.numbers
        asked_by = self._chat.constrained_by
        self.constrained_by = asked_by and OWN_NAMES.get(asked_by, asked_by)
        model = chat.get("model", intake.settings.served_model_name)
        head = {"id": f"resp_{uuid.uuid4().hex}", "object": "response", "created_at": int(time.time()), "model": model}
        self._head, self._is_cut = head | body.echoed(intake.processor.defaults), False
        self._items: list[Json] = []  # those that are done
        self._open: Json | None = None
        self._pieces: list[str] = []  # of the open item
        self._logprobs: list[Json] = []
        self._events: list[bytes] = []
        self._count, self._spelling, self._tokens = 0, intake.spelling, list[int]()
        for kind in ("created", "in_progress"):
            self._tell(kind, response=self._response("in_progress"))

    def answer(self, results: list[ChoiceOutput]) -> bytes:
        self._tokens += results[0].output.token_ids
        [choice] = self._chat.whole(results)["choices"]
        self._add(choice["message"], choice)
        return to_json(self._finish(), inf_nan_mode="null")  # it repeats `metadata`, which may hold anything

    def events(self, updates: list[ChoiceOutput]) -> bytes:
        self._tokens += [token for update in updates for token in update.output.token_ids]
        for chunk in self._chat.chunks(updates):
            for choice in chunk["choices"]:
                self._add(choice["delta"], choice)
        return self._take_events()

    def last_events(self) -> bytes:
        response = self._finish()
        self._tell(response["status"], response=response)
        return self._take_events()

    def _add(self, parts: Json, choice: Json) -> None:
        self._is_cut |= choice["finish_reason"] == "length"
        for kind, key in (("reasoning", "reasoning_content"), ("message", "content")):
            if parts.get(key) and (self._open is None or self._open["type"] != kind):
                self._begin(kind)
            logprobs = choice["logprobs"]["content"] if choice["logprobs"] and kind == "message" else []
            self._logprobs += logprobs
            if parts.get(key):
                self._write(parts[key], logprobs)
        for call in parts.get("tool_calls") or []:
            if call.get("id"):  # a call's later pieces have none
                self._begin("function_call", call_id=call["id"], name=call["function"]["name"], arguments="")
            if call["function"].get("arguments"):
                self._write(call["function"]["arguments"], [])

    def _begin(self, kind: str, **fields: str) -> None:
        self._end("completed")
        own: Json = {"role": "assistant"} if kind == "message" else {"summary": []}
        item = {"id": f"{PREFIXES[kind]}_{uuid.uuid4().hex}", "type": kind, "status": "in_progress"}
        self._open = item | (fields or own | {"content": []})
        self._tell("output_item.added", output_index=len(self._items), item=self._open)
        if not fields:
            self._tell_of_text("content_part.added", part=self._part(kind, "", []))

    def _write(self, text: str, logprobs: list[Json]) -> None:
        assert self._open is not None
        self._pieces.append(text)
        kind = self._open["type"]
        self._tell_of_text(f"{TEXTS[kind]}.delta", delta=text, **{"logprobs": logprobs} if kind == "message" else {})

    def _end(self, status: str) -> None:
        if (item := self._open) is None:
            return
        kind, text = item["type"], "".join(self._pieces)
        if kind == "function_call":
            item["arguments"] = text
            self._tell_of_text(f"{TEXTS[kind]}.done", name=item["name"], arguments=text)
        else:
            item["content"] = [part := self._part(kind, text, self._logprobs)]
            self._tell_of_text(f"{TEXTS[kind]}.done", **{key: part[key] for key in part.keys() & {"text", "logprobs"}})
            self._tell_of_text("content_part.done", part=part)
        item["status"] = status
        self._tell("output_item.done", output_index=len(self._items), item=item)
        self._items.append(item)
        self._open, self._pieces = None, []
        if kind == "message":  # it has those of the reasoning too, as in a whole answer
            self._logprobs = []

    @staticmethod
    def _part(kind: str, text: str, logprobs: list[Json]) -> Json:
        part: Json = {"type": TEXTS[kind], "text": text}
        return part | {"annotations": [], "logprobs": logprobs} if kind == "message" else part

    def _finish(self) -> Json:
        if self._open is None:  # nothing was said
            self._begin("message")
        self._end(status := "incomplete" if self._is_cut else "completed")
        used = self._chat.usage()
        usage = {
            "input_tokens": used["prompt_tokens"],
            "input_tokens_details": used["prompt_tokens_details"] | {"cache_write_tokens": 0},
            "output_tokens": used["completion_tokens"],
            "output_tokens_details": {"reasoning_tokens": self._count_reasoning()},
            "total_tokens": used["total_tokens"],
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

    def _tell_of_text(self, kind: str, **fields: Any) -> None:
        assert self._open is not None
        place = {"content_index": 0} if "content" in self._open else {}
        self._tell(kind, item_id=self._open["id"], output_index=len(self._items), **place, **fields)

    def _tell(self, kind: str, **fields: Any) -> None:
        if self.choices[0].streams:
            data = to_json({"type": f"response.{kind}", "sequence_number": self._count} | fields, inf_nan_mode="null")
            self._events.append(b"event: response.%s\ndata: %s\n\n" % (kind.encode(), data))
            self._count += 1

    def _take_events(self) -> bytes:
        events, self._events = self._events, []
        return b"".join(events)


def _in_own_names(error: ApiError) -> ApiError:
    """A message's number is dropped, since several items may have made one."""
    if error.param not in OWN_NAMES:
        return error
    name = OWN_NAMES[error.param]
    message = re.sub(rf"\b{error.param}\b(\[\d+\])?", name, error.message, count=1)
    return ApiError(message, name, status=error.status, code=error.code)
