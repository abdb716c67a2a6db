"""The log's line for each request: what it says, what it keeps back, and that no client can write one."""

import contextlib
import copy
import json
import logging
import random
import re
import socket
from unittest import mock

import pytest
from server.chatting import failing, serving_chats
from server.running import CHAT, COMPLETIONS, GENERATE, MODEL, wait_until

from optimum_gen.engine.core import EngineCore
from optimum_gen.server.log_format import JsonFormatter, TextFormatter
from optimum_gen.server.parser_pool import ParserPool

KEY = "thelowercaseapikey"
AUTHORIZED = {"Authorization": f"Bearer {KEY}"}
PRIVATE = "Zq7private"
PAIR = r'(\w+)=("(?:[^"\\]|\\.)*"|[^ "=]+)'
TOOL = {"name": "f", "description": "d", "parameters": {"type": "object", "properties": {"a": {"type": "string"}}}}
CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
BODIES = [
    (COMPLETIONS, {"model": MODEL, "prompt": ["a"], "stop": ["b"], "structured_outputs": {"regex": "a"}, "n": 1}),
    (COMPLETIONS, {"prompt": "a", "guided_grammar": 'start: "a"', "bad_words": ["b"], "logit_bias": {"5": 1}}),
    (
        CHAT,
        {
            "messages": [
                {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]},
                {"role": "assistant", "tool_calls": [CALL]},
                {"role": "tool", "tool_call_id": "c", "content": [{"type": "text", "text": "t"}]},
            ]
        },
    ),
    (
        CHAT,
        {
            "messages": [{"role": "user", "content": "a"}],
            "tools": [{"type": "function", "function": TOOL}],
            "tool_choice": {"type": "function", "function": {"name": "f"}},
            "reasoning_effort": "low",
        },
    ),
    (CHAT, {"messages": [{"role": "user", "content": "a"}], "guided_json": {"type": "string", "pattern": "a"}}),
    ("/v1/responses", {"input": [{"type": "item_reference", "id": "i"}], "previous_response_id": "p"}),
    ("/v1/messages", {"system": "s", "messages": [{"role": "user", "content": [{"type": "text", "text": "t"}]}]}),
    (GENERATE, {"sentences": ["a"], "end_strings": ["b"], "tokens_to_generate": 1}),
]


class Log(logging.Handler):
    """Keeps the server's records."""

    def __init__(self):
        super().__init__()
        self.records = []

    def emit(self, record):
        self.records.append(record)

    def lines(self, count):
        """The fields of so many requests. A line is written just after its answer."""
        wait_until(lambda: sum(hasattr(record, "fields") for record in self.records) >= count, "the log")
        lines = [record.fields for record in self.records if hasattr(record, "fields")]
        assert len(lines) == count
        return lines

    def text(self, formatter):
        return "\n".join(map(formatter.format, self.records))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    settings = {"api_keys": f"alice={KEY}", "other_model_names": ["other"], "allowed_origins": ["http://page"]}
    with serving_chats(tmp_path_factory.mktemp("logged"), **settings) as server:
        server.key = KEY
        yield server


@pytest.fixture
def log(server):
    logger, handler = logging.getLogger("optimum_gen"), Log()
    level = logger.level
    server.await_idle()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    yield handler
    logger.removeHandler(handler)
    logger.setLevel(level)


def response_to(server, path, body=None, **keywords):
    with contextlib.closing(server.send(path, body, **keywords)) as connection:
        response = connection.getresponse()
        response.read()
    return response


def send_bytes(server, data):
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(data)
        with contextlib.suppress(ConnectionResetError):
            while connection.recv(4096):
                pass


def test_an_answer_is_logged_with_its_id_counts_and_times(server, log):
    body = {"prompt": [[5, 6, 7], [8]], "max_tokens": 3, "ignore_eos": True}
    response = response_to(server, f"{COMPLETIONS}?key={PRIVATE}", body, headers=AUTHORIZED | {"X-Request-Id": "r-1"})
    [line] = log.lines(1)
    assert response.getheader("X-Request-Id") == "r-1"
    assert line.pop("queue_seconds") <= line.pop("first_token_seconds") <= line.pop("seconds")
    counts = {"choices": 2, "prompt_tokens": 4, "generated_tokens": 6}
    assert line == dict(id="r-1", method="POST", path=COMPLETIONS, client="alice", status=200, outcome="ok", **counts)
    assert json.loads(log.text(JsonFormatter()))["generated_tokens"] == 6


@pytest.mark.parametrize("given", [None, "", "a b", "x" * 129, "é"])
def test_an_id_is_made_where_none_is_usable(server, log, given):
    response = response_to(server, "/version", headers={} if given is None else {"X-Request-Id": given})
    assert re.fullmatch("[0-9a-f]{32}", made := response.getheader("X-Request-Id")) and log.lines(1)[0]["id"] == made


@pytest.mark.parametrize(
    ("path", "body", "keywords", "expected"),
    [
        (COMPLETIONS, {"prompt": "a", "zest": 1}, {}, {"status": 400, "param": "zest", "reason": "zest is not sup"}),
        (COMPLETIONS, {"prompt": "a", "top_p": 7}, {}, {"param": "top_p", "reason": "less than or equal to 1"}),
        (COMPLETIONS, {"prompt": [5] * 3000}, {}, {"code": "context_length_exceeded", "reason": "3000 tokens"}),
        (COMPLETIONS, {"prompt": "a", "model": "x"}, {}, {"status": 404, "code": "model_not_found"}),
        (COMPLETIONS, b"{", {}, {"status": 400, "reason": "not valid JSON"}),
        (COMPLETIONS, None, {}, {"method": "GET", "status": 405, "reason": "Method Not Allowed"}),
        ("/api/v1/chat", None, {}, {"path": "/api/v1/chat", "status": 404}),
        (f"/{KEY}/v1/{PRIVATE}", None, {}, {"path": "/*/v1/*", "status": 404}),
        ("/metrics", None, {"headers": {}}, {"status": 401, "code": "invalid_api_key", "reason": "No API key was"}),
        ("/version", None, {"headers": {"Authorization": "Bearer x"}}, {"status": 401, "reason": "key is wrong"}),
        ("/v1/messages", {}, {"headers": {"x-api-key": "x"}}, {"status": 401, "reason": "key is wrong"}),
        (CHAT, {"messages": [{"role": "x"}]}, {}, {"param": "messages", "reason": "messages[0].role: Input should"}),
        ("/version", None, {"headers": {"Origin": "http://other"}}, {"status": 403, "code": "origin_not_allowed"}),
    ],
)
def test_a_refusal_is_logged_with_its_reason(server, log, path, body, keywords, expected):
    response_to(server, path, body, **keywords)
    [line] = log.lines(1)
    assert line["outcome"] == "refused" and expected.get("reason", "") in line["reason"]
    assert all(line[name] == value for name, value in expected.items() if name != "reason")


def test_polls_are_not_logged_and_a_preflight_is(server, log):
    response_to(server, "/health"), response_to(server, "/metrics")
    response_to(
        server, CHAT, method="OPTIONS", headers={"Origin": "http://page", "Access-Control-Request-Method": "POST"}
    )
    assert [(line["method"], line["outcome"]) for line in log.lines(1)] == [("OPTIONS", "ok")]


def test_what_is_not_http_gets_one_line(server, log):
    send_bytes(server, f"{PRIVATE}\r\n\r\n".encode())
    head = f"POST {CHAT} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {KEY}\r\nTransfer-Encoding: chunked\r\n\r\n"
    send_bytes(server, f"{head}no-chunk\r\n".encode())
    seen = [(line["path"], line["status"], line["code"]) for line in log.lines(2)]
    assert seen == [("*", 400, "invalid_http"), (CHAT, 400, "invalid_http")]


def test_a_stream_that_fails_says_so(server, log):
    with failing("The logits are NaN"):
        response_to(server, COMPLETIONS, {"prompt": "a", "stream": True})
    [line] = log.lines(1)
    assert (line["status"], line["outcome"], line["reason"]) == (200, "failed", "The logits are NaN")


@pytest.mark.parametrize(("stream", "status"), [(True, 200), (False, 499)])
def test_an_abandoned_request_says_so(server, log, stream, status):
    with mock.patch.object(EngineCore, "step", return_value=[]):
        with contextlib.closing(server.send(COMPLETIONS, {"prompt": [5, 6], "stream": stream})) as connection:
            server.await_metrics(open_choices=1)
            if stream:
                connection.getresponse().close()
        [line] = log.lines(1)
    assert (line["status"], line["outcome"], line["prompt_tokens"]) == (status, "abandoned", 2)


@pytest.mark.parametrize(("stream", "status"), [(True, 200), (False, 500)])
def test_a_bug_is_logged_with_its_traceback_but_not_what_it_quotes(server, log, stream, status):
    error = ValueError(f"bad value: {PRIVATE}")
    with mock.patch.object(ParserPool, "write", side_effect=error), contextlib.suppress(Exception):
        response_to(server, COMPLETIONS, {"prompt": "a", "stream": stream, "max_tokens": 1})
    [line] = log.lines(1)
    assert line["outcome"] == "failed" and line["status"] in (status, 500)
    text = log.text(TextFormatter())
    assert "endpoint.py" in text and "ValueError: bad value" in text and PRIVATE not in text


def places_in(value, path=()):
    """The path to each value inside a body."""
    children = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, child in children:
        yield (*path, key)
        yield from places_in(child, (*path, key))


def replaced(body, place, value):
    body = inner = copy.deepcopy(body)
    for key in place[:-1]:
        inner = inner[key]
    inner[place[-1]] = value
    return body


@pytest.mark.parametrize(("path", "body"), BODIES)
def test_no_value_of_a_body_reaches_the_log(server, log, path, body):
    body = body | ({} if path == GENERATE else {"max_output_tokens" if "responses" in path else "max_tokens": 1})
    values = [f"{PRIVATE} ({PRIVATE}", f'it\'s "{PRIVATE}" ' * 20, [PRIVATE], {"type": PRIVATE}]
    bodies = [replaced(body, place, value) for place in places_in(body) for value in values]
    for each in bodies:
        response_to(server, path, each)
    assert any(line["outcome"] == "refused" for line in log.lines(len(bodies)))
    assert PRIVATE not in log.text(TextFormatter()) + log.text(JsonFormatter())


def test_nothing_that_a_client_sends_can_forge_a_line_or_a_field(server, log):
    rng = random.Random(0)
    pieces = ["\n", "\r\n", "\x1b[2K", "\u2028", "\x85", "\0", '"', "\\", " status=299 ", "%s", "%0a", "a", "=", KEY]
    for _ in range(count := 120):
        text = "".join(rng.choices(pieces, k=rng.randint(1, 5)))
        in_path = "".join(f"%{byte:02x}" for byte in text.encode())
        in_header = re.sub("[\0\r\n\u2028]", "", text).strip()
        path = rng.choice([COMPLETIONS, COMPLETIONS, GENERATE, f"/{in_path}", f"/v1/models/{in_path}"])
        body = rng.choice([{text: 1}, {"model": text}, {"logit_bias": {text: text}}])
        body |= {"sentences": ["a"], "tokens_to_generate": 1} if path == GENERATE else {"prompt": "a"}
        response_to(server, path, body, headers=AUTHORIZED | {"X-Request-Id": in_header})
    expected = log.lines(count)

    lines = log.text(TextFormatter("%(levelname)s %(message)s")).splitlines()
    assert len(lines) == len(log.records) and all(line.isprintable() for line in lines)
    requests = [line.removeprefix("INFO ") for line in lines if line.startswith("INFO ")]
    for line, fields in zip(requests, expected, strict=True):
        assert re.fullmatch(f"{PAIR}( {PAIR})*", line) and KEY not in line
        assert [name for name, _ in re.findall(PAIR, line)] == list(fields) and fields["status"] != 299
    assert len([json.loads(line) for line in log.text(JsonFormatter()).splitlines()]) == len(log.records)


def test_no_record_of_any_logger_can_begin_a_line():
    record = logging.makeLogRecord({"msg": "a\nid=forged\r\x1b[2K\u2028b"})
    assert TextFormatter().format(record) == "a\n    id=forged\\r\\x1b[2K\\u2028b"


def test_any_served_name_and_the_placeholder_reach_the_model(server):
    assert [card["id"] for card in server.answer("/v1/models", None)["data"]] == [MODEL, "other"]
    for name in (MODEL, "other", "dummy"):
        assert server.answer(COMPLETIONS, {"model": name, "prompt": "a", "max_tokens": 1})["model"] == MODEL
    assert server.ask("/v1/models/dummy")[0] == 404
