"""Answers the requests of an OpenAI batch file as the routes would, without HTTP."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from optimum_gen.engine.session import Session
from optimum_gen.errors import InputError
from optimum_gen.inputs.processor import InputProcessor
from optimum_gen.jobs.fields import Record
from optimum_gen.jobs.job import Outline, Planned, Started
from optimum_gen.jobs.openai_lines import ApiCall
from optimum_gen.jobs.output import Output, Result, heading
from optimum_gen.server.app import GENERATING_ROUTES
from optimum_gen.server.errors import ApiError
from optimum_gen.server.intake import Exchange, Intake
from optimum_gen.server.settings import Settings
from optimum_gen.server.tasks import Choice
from optimum_gen.text.spelling import Spelling

URLS = ("/v1/chat/completions", "/v1/completions", "/v1/responses")


class CallPlanner:
    """Each request is read twice: to check it before the weights load, and when its turn comes."""

    def __init__(self, processor: InputProcessor, settings: Settings, seed: int, outline: Outline) -> None:
        if processor.tokenizer is None:
            raise InputError("OpenAI's batch format needs a tokenizer, and this model came without one.")
        self._intake = Intake(processor, Spelling(processor.tokenizer, processor.vocabulary.special_tokens), settings)
        self._seed, self.outline = seed, outline

    def plan(self, records: Iterable[Record], output: Output) -> Iterator[Planned]:
        for index, record in enumerate(records):
            if index in output or record.call is None:
                continue
            try:
                _, choices = self._read(record.call, index)
            except ApiError as error:
                yield Planned(index, _refusal(heading(record), error))
                continue
            for choice in choices:
                self.outline.add(choice.sequence, self._intake.processor.vocab_size)
            yield Planned(index, heading(record), call=record.call)

    def start(self, planned: Planned, session: Session) -> Started:
        assert planned.call is not None
        exchange, choices = self._read(planned.call, planned.position)

        def finish(failure: BaseException | None) -> Result:
            if failure:
                status = 400 if isinstance(failure, InputError) else 500
                return _refusal(planned.result, ApiError(str(failure), status=status, code="generation_failed"))
            updates = filter(None, (choice.take_update(session) for choice in choices))
            # What the cache held depends on the batch and on resuming, and a result must not.
            answer = exchange.answer([update._replace(cached_tokens=0) for update in updates])
            return _result(planned.result, 200, json.loads(answer), None)

        return Started(planned.position, [request for choice in choices for request in choice.requests], finish)

    def _read(self, call: ApiCall, position: int) -> tuple[Exchange, list[Choice]]:
        if call.url not in URLS:
            message = f"url must be one of {', '.join(URLS)}; got {call.url!r:.80}."
            raise ApiError(message, "url", status=404, code="invalid_url")
        if call.method != "POST":
            raise ApiError(f"method must be POST; got {call.method!r:.40}.", "method", status=405)
        body = json.loads(call.body)
        if isinstance(body, dict):
            if body.get("stream"):
                raise ApiError("A request in a batch file cannot stream.", "stream")
            if body.get("seed") is None:  # so that batching and resuming cannot change a draw
                body["seed"] = self._seed + position
        return self._intake.read(GENERATING_ROUTES[call.url][1], json.dumps(body).encode(), 0.0)


def _result(head: Result, status: int, body: dict[str, Any], error: dict[str, Any] | None) -> Result:
    request_id = head["id"].removeprefix("batch_")
    return head | {"response": {"status_code": status, "request_id": request_id, "body": body}, "error": error}


def _refusal(head: Result, error: ApiError) -> Result:
    """Readers look for it in either place."""
    summary = {"code": error.code or error.body["error"]["type"], "message": error.message}
    return _result(head, error.status, error.body, summary)
