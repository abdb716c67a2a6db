"""The planner of OpenAI batch files, which answers their requests as the routes would, without HTTP."""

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
from optimum_gen.server.choices import Collector
from optimum_gen.server.errors import ApiError, generation_failed
from optimum_gen.server.request_parser import RequestParser
from optimum_gen.server.responder import Responder
from optimum_gen.server.routes import GENERATING_ROUTES, ROUTES
from optimum_gen.server.settings import Settings
from optimum_gen.text.spelling import Spelling

URLS = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/embeddings", "/v1/rerank", "/v1/score")


class CallPlanner:
    """Plans a batch file's calls. Each is parsed twice: to check it before the weights load, and in its turn."""

    def __init__(self, processor: InputProcessor, settings: Settings, seed: int, outline: Outline) -> None:
        if processor.tokenizer is None:
            raise InputError("OpenAI's batch format needs a tokenizer, and this model came without one.")
        spelling = Spelling(processor.tokenizer, processor.vocabulary.special_tokens)
        self._parser = RequestParser(processor, spelling, settings)
        self._seed = seed
        self.outline = outline

    def plan(self, records: Iterable[Record], output: ResultWriter) -> Iterator[Planned]:
        for index, record in enumerate(records):
            if index in output or record.call is None:
                continue
            try:
                _, collector = self._parse(record.call, index)
            except ApiError as error:
                yield Planned(index, _refusal(heading(record), error))
                continue
            for request in collector.requests:
                self.outline.add(request, self._parser.processor)
            yield Planned(index, heading(record), call=record.call)

    def start(self, planned: Planned) -> Started:
        assert planned.call is not None
        responder, collector = self._parse(planned.call, planned.position)

        def finish(last_outputs: list[Output]) -> Result:
            results = collector.without_engine()
            for index, output in enumerate(last_outputs):
                if output.error is not None:
                    return _refusal(planned.result, generation_failed(output.error))
                # What the cache held depends on the batch and on resuming, and a result must not.
                results += collector.add(index, output._replace(cached_tokens=0))
            results.sort(key=lambda each: each.choice)
            return _result(planned.result, 200, json.loads(responder.answer(results)), None)

        return Started(planned.position, collector.requests, finish)

    def _parse(self, call: ApiCall, position: int) -> tuple[Responder, Collector]:
        if call.url not in URLS:
            message = f"url must be one of {', '.join(URLS)}; got {call.url!r:.80}."
            raise ApiError(message, "url", status=404, code="invalid_url")
        if call.method != "POST":
            raise ApiError(f"method must be POST; got {call.method!r:.40}.", "method", status=405)
        body = json.loads(call.body)
        if isinstance(body, dict):
            if body.get("stream"):
                raise ApiError("A request in a batch file cannot stream.", "stream")
            generates = ROUTES[call.url] in GENERATING_ROUTES
            if generates and body.get("seed") is None:  # so that batching and resuming cannot change a draw
                body["seed"] = self._seed + position
        responder = ROUTES[call.url].parse(self._parser, json.dumps(body).encode())
        return responder, self._parser.collector(responder)


def _result(head: Result, status: int, body: dict[str, Any], error: dict[str, Any] | None) -> Result:
    request_id = head["id"].removeprefix("batch_")
    return head | {"response": {"status_code": status, "request_id": request_id, "body": body}, "error": error}


def _refusal(head: Result, error: ApiError) -> Result:
    """The result of a refused call. It has the error twice, since readers look under either key."""
    summary = {"code": error.code or error.body["error"]["type"], "message": error.message}
    return _result(head, error.status, error.body, summary)
