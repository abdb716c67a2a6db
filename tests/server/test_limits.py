"""What one client can hold, and what a request costs before it is refused."""

import contextlib
import http.client
import json
import random
import socket
import tracemalloc
from unittest import mock

import pytest
from server.in_process import serving
from server.running import CHAT, COMPLETIONS, GENERATE, PATIENCE, read_json, wait_until

from optimum_gen.server import bodies, endpoint, lifecycle
from optimum_gen.server.errors import ApiError
from optimum_gen.server.request_parser import RequestParser
from optimum_gen.server.routes import ROUTES
from optimum_gen.server.settings import Settings
from optimum_gen.text.spelling import Spelling
from support.checkpoints import byte_tokenizer
from support.plain import Generator
from support.scripted import scripted_model

SHORT = {"prompt": "a", "max_tokens": 1}
HEAD = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n"
WORDY = {"prompt": "a", "n": 2, "max_tokens": 200, "ignore_eos": True, "logprobs": 20}  # about 250 kB


@pytest.fixture
def connect():
    with contextlib.ExitStack() as opened:

        def connect(server, sent=b""):
            client = opened.enter_context(socket.create_connection(("127.0.0.1", server.port), PATIENCE))
            client.sendall(sent)
            return client

        yield connect


def upload(sent, promised):
    return HEAD + b"Content-Length: %d\r\n\r\n" % promised + b" " * sent


def read_until_closed(client):
    data = b""
    with contextlib.suppress(ConnectionResetError):
        while piece := client.recv(1 << 16):
            data += piece
    return data


def refuses(client, data):
    try:
        client.sendall(data)
    except ConnectionError:
        return True


def test_a_client_that_never_finishes_is_cut_off(alone, connect, monkeypatch):
    monkeypatch.setattr(lifecycle, "KEEP_ALIVE_SECONDS", 0.5)
    monkeypatch.setattr(endpoint, "UPLOAD_SECONDS", 1)  # the longer of the two: a request in progress is not idle
    with serving(alone) as server:
        silent, half = connect(server), connect(server, HEAD)
        second = connect(server, b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert second.recv(12) == b"HTTP/1.1 200"
        stalled = connect(server, upload(1, 100))
        # Neither a header without end nor the rest of a refused body keeps a connection alive.
        for dripping in (second, connect(server, HEAD + b"X: "), connect(server, upload(0, 10**9))):
            wait_until(lambda client=dripping: refuses(client, b"a"), "the connection to close")
        assert read_until_closed(silent) == read_until_closed(half) == b""
        assert read_until_closed(stalled).startswith(b"HTTP/1.1 408")


def test_a_new_connection_displaces_the_longest_idle_one_and_no_request(alone, connect, monkeypatch):
    monkeypatch.setattr(lifecycle, "SPARE_CONNECTIONS", 2)
    monkeypatch.setattr(lifecycle, "KEEP_ALIVE_SECONDS", 2 * PATIENCE)
    body = json.dumps(SHORT).encode()
    with serving(alone, room=2) as server:
        busy = server.send(COMPLETIONS, b"", headers={"Content-Length": len(body)})
        server.await_metrics(open_requests=1)
        idle = [connect(server, HEAD) for _ in range(8)]
        assert [read_until_closed(each) for each in idle[:5]] == [b""] * 5
        server.answer(COMPLETIONS, SHORT)
        busy.sock.sendall(body)
        assert read_json(busy)[0] == 200


def test_uploads_take_places_in_the_queue(alone, connect):
    with serving(alone, room=2) as server:
        slow = [connect(server, upload(1, 100)) for _ in range(2)]
        server.await_metrics(open_requests=2)
        assert server.ask(COMPLETIONS, SHORT)[0] == 429
        for client in slow:
            client.close()
        server.await_idle()
        server.answer(COMPLETIONS, SHORT)


def test_large_bodies_share_a_budget_that_small_ones_do_not_need(alone, connect):
    large = json.dumps(SHORT).encode().ljust(60_000)
    with serving(alone, body_room=100_000) as server, connect(server, upload(99_999, 100_000)) as slow:
        server.await_metrics(open_requests=1)
        wait_until(lambda: server.ask(COMPLETIONS, large[:40_000])[0] == 429, "the budget to be spent")
        server.answer(COMPLETIONS, SHORT)
        slow.close()
        server.await_idle()
        assert [server.ask(COMPLETIONS, large)[0] for _ in range(3)] == [200] * 3


@pytest.mark.parametrize("streams", [False, True])
def test_an_unread_answer_keeps_its_places(alone, streams):
    with serving(alone, room=2) as server:
        with contextlib.closing(server.send(COMPLETIONS, WORDY | {"stream": streams}, receive_buffer=4096)) as unread:
            response = unread.getresponse()
            server.await_metrics(generated_tokens_total=400, open_choices=0)
            assert server.ask(COMPLETIONS, SHORT)[0] == 429
            assert response.read().count(b'"length"') == 2
        server.await_idle()
        server.answer(COMPLETIONS, SHORT)


@pytest.mark.parametrize("streams", [False, True])
def test_a_client_that_never_reads_is_cut_off(alone, streams, monkeypatch):
    monkeypatch.setattr(lifecycle, "KEEP_ALIVE_SECONDS", 0.5)
    body = WORDY | {"stream": streams}
    with serving(alone) as server, contextlib.closing(server.send(COMPLETIONS, body, receive_buffer=4096)) as unread:
        response = unread.getresponse()
        server.await_idle()
        with pytest.raises((http.client.IncompleteRead, ConnectionResetError)):
            response.read()


def test_many_numbers_take_many_places_and_an_admitted_request_cannot_grow_into_a_full_queue(alone):
    body = json.dumps(SHORT | {"n": 128}).encode()
    with serving(alone, room=2) as server:
        early = server.send(COMPLETIONS, b"", headers={"Content-Length": len(body)})
        server.await_metrics(open_requests=1)
        table = {"sentences": ["a" * 200], "tokens_to_generate": 1, "all_probs": True}
        with contextlib.closing(server.send(GENERATE, table, receive_buffer=4096)) as unread:
            assert unread.getresponse().status == 200
            early.sock.sendall(body)
            assert read_json(early)[0] == 429


def test_after_ctrl_c_no_stalled_client_is_waited_for(alone, connect, monkeypatch):
    monkeypatch.setattr(lifecycle, "LINGER_SECONDS", 1)
    with pytest.raises(KeyboardInterrupt), serving(alone) as server:
        stalled = connect(server, upload(1, 100))
        server.await_metrics(open_requests=1)
        raise KeyboardInterrupt
    stalled.setblocking(False)
    assert read_until_closed(stalled) == b""


def parser_of(generator, **settings):
    return RequestParser(
        generator.processor, Spelling(generator.tokenizer, []), Settings(served_model_name="tiny", **settings)
    )


def chat(**turn):
    return {"messages": [{"role": "user", "content": "a"} | turn]}


def called(**function):
    return chat(role="assistant", tool_calls=[{"function": function}])


TEXT, MANY = "ab " * 400_000, 300_000
BULKY = {
    "prompt": lambda: (COMPLETIONS, {"prompt": TEXT}),
    "prompts": lambda: (COMPLETIONS, {"prompt": ["a"] * MANY}),
    "ids": lambda: (COMPLETIONS, {"prompt": [300] * MANY}),
    "lists of ids": lambda: (COMPLETIONS, {"prompt": [[]] * MANY}),
    "stop": lambda: (COMPLETIONS, SHORT | {"stop": TEXT}),
    "stops": lambda: (COMPLETIONS, SHORT | {"stop": [1] * 100_000, "user": TEXT}),
    "model": lambda: (COMPLETIONS, SHORT | {"model": TEXT}),
    "n": lambda: (COMPLETIONS, SHORT | {"n": 10**9, "user": TEXT}),
    "a long key": lambda: (COMPLETIONS, SHORT | {TEXT: 1}),
    "unknown keys": lambda: (GENERATE, {"sentences": ["a"]} | dict.fromkeys(map(str, range(MANY)), 1)),
    "metadata": lambda: (COMPLETIONS, SHORT | {"metadata": [{}] * MANY}),
    "sentence": lambda: (GENERATE, {"sentences": [TEXT]}),
    "content": lambda: (CHAT, chat(content=TEXT)),
    "part": lambda: (CHAT, chat(content=[{"type": "text", "text": TEXT}])),
    "parts": lambda: (CHAT, chat(content=[{"type": "text", "text": ""}] * 100_000)),
    "name": lambda: (CHAT, chat(name=TEXT)),
    "assistant": lambda: (CHAT, chat(role="assistant", content=TEXT)),
    "refusal": lambda: (CHAT, chat(role="assistant", content=None, refusal=TEXT)),
    "bad word": lambda: (COMPLETIONS, SHORT | {"bad_words": [TEXT]}),
    "bias": lambda: (COMPLETIONS, SHORT | {"logit_bias": {TEXT: 1}}),
    "regex": lambda: (COMPLETIONS, SHORT | {"structured_outputs": {"regex": TEXT}}),
    "schema": lambda: (COMPLETIONS, SHORT | {"guided_json": {"const": TEXT}}),
    "tool": lambda: (CHAT, chat() | {"tools": [{"name": "f", "description": TEXT}]}),
    "messages": lambda: (CHAT, {"messages": [{}] * MANY}),
    "call": lambda: (CHAT, called(name=TEXT)),
    "arguments": lambda: (CHAT, called(name="f", arguments=json.dumps({"a": [[]] * MANY}))),
}


@pytest.mark.parametrize("field", BULKY)
def test_bulk_in_any_field_is_refused_before_it_is_parsed_or_tokenized(alone, field):
    path, body = BULKY[field]()
    data, parser = json.dumps(body).encode(), parser_of(alone)
    parser.tokenizer.chat_template = "{% for m in messages %}{{ m.name }}{{ m.content }}{% endfor %}"
    kind = type(parser.tokenizer)
    with mock.patch.object(kind, "__call__", autospec=True, side_effect=kind.__call__) as tokenize:
        tracemalloc.start()
        try:
            with pytest.raises(ApiError) as caught:
                ROUTES[path].parse(parser, data)
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert caught.value.status in (400, 404, 413) and len(json.dumps(caught.value.body)) < 400
    assert peak < 5 * len(data)
    assert sum(len(call.args[1]) for call in tokenize.call_args_list) <= 4096


def test_a_waiting_request_keeps_nothing_that_it_does_not_need(alone):
    bulk, parser = [[] for _ in range(50_000)], parser_of(alone)
    padded = {
        COMPLETIONS: SHORT | {"metadata": bulk},
        CHAT: chat(content=[{"type": "text", "text": "a", "more": bulk}]),
        GENERATE: {"sentences": ["a"], "more": bulk},
    }
    for path, body in padded.items():
        parse, data = ROUTES[path].parse, json.dumps(body).encode()
        parse(parser, data)  # compiles the template
        tracemalloc.start()
        responder = parse(parser, data)
        kept, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert len(responder.choices) == 1 and kept < len(data)


def test_only_items_count_and_not_what_strings_hold(monkeypatch):
    monkeypatch.setattr(bodies, "MAX_JSON_ITEMS", 10)
    rng = random.Random(0)
    for count in [7, 8] * 100:  # the object, its key and the list make three more
        strings = ["".join(rng.choices('\\"[{,a', k=rng.randint(0, 12))) for _ in range(count)]
        with pytest.raises(ApiError, match="limit of 10") if count == 8 else contextlib.nullcontext():
            assert bodies.parse(bodies.Body, json.dumps({"key": strings}).encode()).other_keys == {"key": strings}


def test_the_largest_batch_of_ids_is_read(alone):
    parser = parser_of(alone, max_prompts=1024)
    body = {"prompt": [[5] * parser.max_length] * 1024, "echo": True, "max_tokens": 0}
    assert len(ROUTES[COMPLETIONS].parse(parser, json.dumps(body).encode()).choices) == 1024


def test_echo_cannot_blow_up_long_tokens():
    tokenizer = byte_tokenizer(["-" * 500])
    generator = Generator(scripted_model({}, len(tokenizer)), tokenizer, device="cpu")
    parse, parser = ROUTES[COMPLETIONS].parse, parser_of(generator, max_body_size=1000)
    body = {"prompt": [len(tokenizer) - 1] * 60, "echo": True, "max_tokens": 1}
    assert len(parse(parser, json.dumps(body | {"n": 2}).encode()).choices) == 2
    with pytest.raises(ApiError, match="echo would repeat"):
        parse(parser, json.dumps(body | {"n": 3}).encode())
