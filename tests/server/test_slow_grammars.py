"""The server gives up a schema that is still compiling once nobody could get its answer."""

import queue

import pytest
from server.in_process import serving
from server.running import COMPLETIONS, read_json, wait_until

from optimum_gen import Generator
from optimum_gen.sampling import trials
from support.constrained import model_and_tokenizer, slow_schema

SLOW = {"prompt": "a", "guided_json": slow_schema(0)}


@pytest.fixture
def slow_workers(monkeypatch):
    """Each worker that takes a schema into the slow lane. Only being given up can end it."""
    workers, real = queue.SimpleQueue(), trials.Worker.compile

    def watched(worker, request):
        if request["seconds"] == trials.MAX_SECONDS:
            workers.put(worker)
            request = request | {"seconds": 3600}
        return real(worker, request)

    monkeypatch.setattr(trials.Worker, "compile", watched)
    return workers


def await_end(worker):
    wait_until(lambda: worker._process.returncode is not None, "the end of the worker")


def test_compiling_stops_when_the_client_leaves(slow_workers):
    with serving(Generator(*model_and_tokenizer())) as server:
        connection = server.send(COMPLETIONS, SLOW)
        worker = slow_workers.get(timeout=60)
        assert server.answer(COMPLETIONS, {"prompt": "a", "guided_choice": ["yes"]})["choices"][0]["text"] == "yes"
        connection.close()
        await_end(worker)
        server.await_idle()


def test_compiling_stops_when_the_server_does(slow_workers):
    with serving(Generator(*model_and_tokenizer())) as server:
        connection = server.send(COMPLETIONS, SLOW)
        worker = slow_workers.get(timeout=60)
    status, answer = read_json(connection)
    assert (status, answer["error"]["code"]) == (503, "stopping")
    await_end(worker)
