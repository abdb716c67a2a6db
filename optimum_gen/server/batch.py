"""Answers the requests of an OpenAI batch file as the routes would, without HTTP."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from optimum_gen.errors import InputError
from optimum_gen.inputs.processor import InputProcessor
from optimum_gen.jobs.fields import Record
from optimum_gen.jobs.job import Outline, Planned, Started
from optimum_gen.jobs.openai_lines import ApiCall
from optimum_gen.jobs.output import Result, ResultWriter, heading
from optimum_gen.request import Output
from optimum_gen.server.app import GENERATING_ROUTES
from optimum_gen.server.choices import Collector
from optimum_gen.server.errors import ApiError, generation_failed
from optimum_gen.server.intake import Exchange, Intake
from optimum_gen.server.settings import Settings
from optimum_gen.text.spelling import Spelling

URLS = ("/v1/chat/completions", "/v1/completions", "/v1/responses")


class CallPlanner:
    """Each request is read twice: to check it before the weights load, and when its turn comes."""

    def __init__(self, processor: InputProcessor, settings: Settings, seed: int, outline: Outline) -> None:
        if processor.tokenizer is None:
            raise InputError("OpenAI's batch format needs a tokenizer, and this model came without one.")
        self._intake = Intake(processor, Spelling(processor.tokenizer, processor.vocabulary.special_tokens), settings)
        self._seed, self.outline = seed, outline

    def plan(self, records: Iterable[Record], output: ResultWriter) -> Iterator[Planned]:
        for index, record in enumerate(records):
            if index in output or record.call is None:
                continue
            try:
                _, collector = self._read(record.call, index)
            except ApiError as error:
                yield Planned(index, _refusal(heading(record), error))
                continue
            for request in collector.requests:
                self.outline.add(request, self._intake.processor)
            yield Planned(index, heading(record), call=record.call)

    def start(self, planned: Planned) -> Started:
        assert planned.call is not None
        exchange, collector = self._read(planned.call, planned.position)

        def finish(last_outputs: list[Output]) -> Result:
            results = collector.without_engine()
            for index, output in enumerate(last_outputs):
                if output.error is not None:
                    return _refusal(planned.result, generation_failed(output.error))
                # What the cache held depends on the batch and on resuming, and a result must not.
                results += collector.add(index, output._replace(cached_tokens=0))
            results.sort(key=lambda each: each.choice)
            return _result(planned.result, 200, json.loads(exchange.answer(results)), None)

        return Started(planned.position, collector.requests, finish)

    def _read(self, call: ApiCall, position: int) -> tuple[Exchange, Collector]:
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
        exchange = GENERATING_ROUTES[call.url][1](self._intake, json.dumps(body).encode())
        return exchange, self._intake.collector(exchange)


def _result(head: Result, status: int, body: dict[str, Any], error: dict[str, Any] | None) -> Result:
    request_id = head["id"].removeprefix("batch_")
    return head | {"response": {"status_code": status, "request_id": request_id, "body": body}, "error": error}


def _refusal(head: Result, error: ApiError) -> Result:
    """Readers look for it in either place."""
    summary = {"code": error.code or error.body["error"]["type"], "message": error.message}
    return _result(head, error.status, error.body, summary)
