"""What a protocol decides for itself, and the races between a request's two threads."""

import asyncio
import dataclasses
from unittest import mock

import pytest
from server.in_process import serving
from server.running import CHAT, COMPLETIONS

from optimum_gen import SamplingParams
from optimum_gen.errors import GenerationError, InputError
from optimum_gen.request import Output
from optimum_gen.server.choices import Choice, Collector
from optimum_gen.server.errors import ApiError
from optimum_gen.server.metrics import Metrics
from optimum_gen.server.request_record import RequestRecord
from optimum_gen.server.routes import ROUTES
from optimum_gen.server.submission import Submission

SHORT = {"prompt": "a", "max_tokens": 1}


def test_a_route_has_its_own_key_header_and_error_shape(alone, monkeypatch):
    own = dataclasses.replace(ROUTES[COMPLETIONS], key_header="X-Key", error_body=lambda error: {"why": error.code})
    monkeypatch.setitem(ROUTES, COMPLETIONS, own)
    with serving(alone, api_key="right") as server:
        assert server.ask(COMPLETIONS, SHORT, headers={"X-Key": "right"})[0] == 200
        assert server.ask(COMPLETIONS, SHORT, headers={"X-Key": "wrong"}) == (401, {"why": "invalid_api_key"})
        refused = server.ask(COMPLETIONS, SHORT | {"model": "other"}, headers={"X-Key": "right"})
        assert refused == (404, {"why": "model_not_found"})
        status, answer = server.ask(CHAT, {}, headers={"X-Key": "right"})
        assert (status, answer["error"]["code"]) == (401, "invalid_api_key")


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"reasoning": {"effort": "much"}}, "reasoning.effort"),
        ({"text": {"format": {"type": "yaml"}}}, "text.format"),
        ({"max_output_tokens": 2, "max_completion_tokens": 3}, "max_output_tokens"),
        ({"instructions": "a", "input": [{"role": "user", "content": "a"}] * 4096}, "input"),
    ],
)
def test_an_error_names_the_key_as_its_protocol_spells_it(alone, keys, named):
    with serving(alone) as server:
        status, answer = server.ask("/v1/responses", {"input": "a"} | keys)
    assert (status, answer["error"]["param"]) == (400, named)
    assert answer["error"]["message"].startswith(named)


def two_choices(generator, loop):
    choices = [Choice([5], SamplingParams(max_new_tokens=2), streams=True)] * 2
    return Submission(loop, Collector(choices, generator.processor, False), Metrics("tiny"), RequestRecord())


def test_a_refusal_before_the_ids_are_known_cancels_the_other_choices(alone):
    async def run():
        loop = mock.Mock()
        submission = two_choices(alone, loop)
        submission.receive(0, Output(7, error=InputError("It could never fit.")))
        submission.set_request_ids([7, 8])
        submission.accept()
        loop.cancel.assert_called_once_with(7, 8)
        with pytest.raises(ApiError, match="never fit"):
            await anext(submission.outputs())

    asyncio.run(run())


def test_a_stream_begins_even_if_its_first_step_fails_before_it_is_accepted(alone):
    async def run():
        submission = two_choices(alone, mock.Mock())
        submission.receive(0, Output(7, error=GenerationError("The logits are NaN.")))
        submission.accept()
        batches = submission.outputs()
        assert await anext(batches) == []
        with pytest.raises(ApiError, match="NaN"):
            await anext(batches)

    asyncio.run(run())
