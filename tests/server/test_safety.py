"""Who may call the server, and what one client can learn of another."""

import contextlib
import http.client
import json
import socket
from unittest import mock

import pytest
from server.in_process import serving

from optimum_gen import Generator, InputError
from optimum_gen.server import address
from optimum_gen.server.settings import Settings
from support.checker import tiny_model
from support.checkpoints import byte_tokenizer

PAGE = "https://page.example"


@pytest.fixture(scope="module")
def generator():
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    model = tiny_model("llama", vocab_size=len(tokenizer), num_hidden_layers=1)
    return Generator(model, tokenizer, device="cpu", page_size=16)


def status_of(server, **headers):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
        connection.request("POST", "/v1/completions", json.dumps({"prompt": "Hi", "max_tokens": 1}), headers)
        return connection.getresponse().status


def test_the_default_server_refuses_web_pages(generator):
    with serving(generator) as server:
        for origin in (PAGE, "null", "http://localhost:3000", ""):
            assert status_of(server, Origin=origin) == 403
        for host in ("page.example", "localhost.page.example:80", "127.0.0.1.page.example", "notlocalhost", "10.0.0.1"):
            assert status_of(server, Host=host) == 403
        assert server.metrics()["prompt_tokens_total"] == 0
        for host in ("localhost", "LocalHost:8000", "app.localhost", "127.0.0.2:1", "[::1]:8000", "[::1]"):
            assert status_of(server, Host=host) == 200


@pytest.mark.parametrize("settings", [{"api_key": "k"}, {"allow_unauthenticated": True}])
def test_a_key_or_the_flag_admits_other_hosts_but_only_listed_origins(generator, settings):
    with serving(generator, allowed_origins=[PAGE], **settings) as server:
        assert status_of(server, Authorization="Bearer k", Host="proxy.example", Origin=PAGE) == 200
        assert status_of(server, Authorization="Bearer k", Origin=f"{PAGE}.org") == 403


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1"])
def test_a_wider_address_needs_a_key_or_the_flag(host):
    with mock.patch.object(socket, "create_server") as bind:
        with pytest.raises(InputError, match=r"--api_key.*--allow_unauthenticated"):
            address.listen(Settings(served_model_name="tiny", host=host))
        assert not bind.called
        for settings in ({"api_key": "k"}, {"allow_unauthenticated": True}):
            assert address.listen(Settings(served_model_name="tiny", host=host, **settings)) is bind.return_value


def cached_tokens_by_route(server, text, **keys):
    chat = {"messages": [{"role": "user", "content": text}], "max_tokens": 1}
    response = {"input": text, "max_output_tokens": 16}
    usages = [
        server.answer("/v1/completions", {"prompt": text, "max_tokens": 1} | keys)["usage"]["prompt_tokens_details"],
        server.answer("/v1/chat/completions", chat | keys)["usage"]["prompt_tokens_details"],
        server.answer("/v1/responses", response | keys)["usage"]["input_tokens_details"],
    ]
    return [usage["cached_tokens"] for usage in usages]


def test_a_shared_prefix_is_reused_but_counted_only_under_a_salt_or_the_flag(generator):
    secret = "Tell nobody that my PIN is 7391"
    with serving(generator) as server:
        for keys in ({}, {}, {"cache_salt": ""}):
            assert cached_tokens_by_route(server, secret, **keys) == [0, 0, 0]
        assert server.metrics()["cached_prompt_tokens_total"] == 0
        assert cached_tokens_by_route(server, secret, cache_salt="ours") == [0, len(secret) - 1, len(secret) - 1]
    with serving(generator, report_cached_tokens=True) as server:
        assert cached_tokens_by_route(server, secret)[1:] == [len(secret) - 1] * 2
