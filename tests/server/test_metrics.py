"""/metrics as Prometheus and vLLM's dashboard read it, and on a port of its own."""

import contextlib
import dataclasses
import itertools
import socket
from types import SimpleNamespace
from unittest import mock

import pytest
from prometheus_client.openmetrics import parser as openmetrics
from server.chatting import failing
from server.in_process import serving
from server.running import COMPLETIONS, MODEL, Client

from optimum_gen import InputError
from optimum_gen.engine.interface import Stats
from optimum_gen.request import Output
from optimum_gen.server import address, meter
from optimum_gen.server.metrics import Metrics
from optimum_gen.server.request_record import RequestRecord
from optimum_gen.server.settings import Settings
from support.checker import tiny_model
from support.checkpoints import byte_tokenizer
from support.plain import Generator

ON_THE_DASHBOARD = {
    "gauge": "num_requests_running num_requests_waiting kv_cache_usage_perc",
    "counter": "prompt_tokens generation_tokens request_success",
    "histogram": "e2e_request_latency_seconds inter_token_latency_seconds request_time_per_output_token_seconds "
    "time_to_first_token_seconds request_prompt_tokens request_generation_tokens request_queue_time_seconds "
    "request_prefill_time_seconds request_decode_time_seconds request_max_num_generation_tokens",
}


@pytest.fixture(scope="module")
def generator():
    tokenizer = byte_tokenizer()
    model = tiny_model("llama", vocab_size=len(tokenizer), num_hidden_layers=1)
    return Generator(model, tokenizer, device="cpu", page_size=16, batch_size=2)


def scrape(server):
    """By the strict parser, which also checks that buckets add up and that a counter ends in _total."""
    with contextlib.closing(server.send("/metrics", headers={"Accept": "application/openmetrics-text"})) as connection:
        families = openmetrics.text_string_to_metric_families(connection.getresponse().read().decode())
        return {family.name: family for family in families}


def value(families, name, **labels):
    samples = itertools.chain.from_iterable(family.samples for family in families.values())
    [found] = [each for each in samples if each.name == name and each.labels == {"model_name": MODEL, **labels}]
    return found.value


def test_the_dashboards_series_have_their_types_and_count_what_was_served(generator):
    with serving(generator) as server:
        server.answer(COMPLETIONS, {"prompt": [[5, 6, 7], [8]], "max_tokens": 4, "ignore_eos": True})
        server.answer(COMPLETIONS, {"prompt": [5, 6], "allowed_token_ids": [9], "stop_token_ids": [9], "stream": False})
        scored = {"prompt": [5, 6], "max_tokens": 2, "ignore_eos": True, "echo": True, "logprobs": 0}
        server.answer(COMPLETIONS, scored)  # two requests in the engine, but one choice
        with failing("NaN"):
            server.ask(COMPLETIONS, {"prompt": [5]})
        server.await_idle()
        families = scrape(server)
    for kind, names in ON_THE_DASHBOARD.items():
        assert {families[f"vllm:{name}"].type for name in names.split()} == {kind}
    for name in ("preemptions", "drafted_tokens", "accepted_tokens", "graphs_compiled"):
        assert families[f"optimum_gen_{name}"].type == "counter"
    expected = {
        "prompt_tokens_total": 9,
        "generation_tokens_total": 11,
        "request_prompt_tokens_sum": 8,
        "request_generation_tokens_sum": 11,
        "request_max_num_generation_tokens_sum": 7,
        "e2e_request_latency_seconds_count": 4,
        "time_to_first_token_seconds_count": 4,
        "inter_token_latency_seconds_count": 7,
        "num_requests_running": 0,
    }
    assert {name: value(families, f"vllm:{name}") for name in expected} == expected
    assert value(families, "vllm:request_prefill_time_seconds_sum") > 0
    ended = [
        value(families, "vllm:request_success_total", finished_reason=each) for each in ("stop", "length", "error")
    ]
    assert ended == [1, 3, 1]


def test_a_sequences_time_is_split_into_queue_prefill_and_decode():
    metrics, record = Metrics(MODEL), RequestRecord(arrived=100.0)
    collector = SimpleNamespace(choices=[SimpleNamespace(prompt=[5])], owners=[0], cached_tokens=lambda *_: 0)
    counted = meter.Meter(collector, metrics, record)
    with mock.patch.object(meter, "time", SimpleNamespace(monotonic=iter([110.0, 118.0]).__next__)):
        counted.add(0, Output(0, token_ids=[1], running_seconds=3.0))
        counted.add(0, Output(0, token_ids=[2, 3], running_seconds=11.0, finish_reason="eos", result=[]))
    phases = ("queue_time", "prefill_time", "decode_time", "time_per_output_token")
    sums = [
        metrics.registry.get_sample_value(f"vllm:request_{each}_seconds_sum", {"model_name": MODEL}) for each in phases
    ]
    assert sums == [7, 3, 8, 4] and (record.queue_seconds, record.first_token_seconds) == (7, 10)


def test_replicas_have_series_of_their_own():
    metrics, stats = Metrics(MODEL), Stats(waiting=1, running=2, rows=4)
    replicas = [SimpleNamespace(index=index, state="ready", epoch=index, requests=3, stats=stats) for index in (0, 1)]
    metrics.watch(SimpleNamespace(session=SimpleNamespace(stats=lambda: stats), num_open=0), False, replicas)
    assert metrics.registry.get_sample_value("optimum_gen_replica_deaths_total", {"replica": "1"}) == 1
    assert metrics.registry.get_sample_value("vllm:kv_cache_usage_perc", {"model_name": MODEL}) == 0.5


@pytest.mark.parametrize("metrics_key", [None, "for-metrics"])
def test_the_metrics_port_needs_no_api_key_and_serves_no_model(generator, metrics_key):
    with serving(generator, api_key="for-clients", metrics_key=metrics_key, metrics_port=0) as server:
        own = Client(server.metrics_port, key=metrics_key)
        assert own.metrics()["open_requests"] == 0 and own.ask("/health")[0] == 200
        assert server.ask("/metrics")[0] == 401
        for key in (None, "for-clients"):
            stranger = Client(server.metrics_port, key=key)
            assert stranger.ask(COMPLETIONS, {"prompt": "a"})[0] == stranger.ask("/v1/models")[0] == 404
            assert metrics_key is None or stranger.ask("/metrics")[0] == 401


def test_the_metrics_port_is_not_opened_to_strangers_or_shared():
    settings = Settings(served_model_name=MODEL, api_key="k", port=0, metrics_port=0, metrics_host="0.0.0.0")
    with mock.patch.object(socket, "create_server") as bind:
        with pytest.raises(InputError, match=r"read the metrics.*--metrics_key"), address.listening(settings):
            pass
        with address.listening(dataclasses.replace(settings, metrics_key="m")) as listeners:
            assert listeners.metrics is not None
        bind.return_value.__enter__.return_value.getsockname.return_value = ("127.0.0.1", 9)
        with (
            pytest.raises(InputError, match="must differ"),
            address.listening(dataclasses.replace(settings, metrics_port=9)),
        ):
            pass
