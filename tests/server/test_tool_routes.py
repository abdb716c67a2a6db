"""What holds alike on the chat, Responses and Messages routes."""

import threading
from unittest import mock

import pytest
from server.chatting import call_text, replying, serving_chats
from server.running import CHAT

from optimum_gen.server import parser_pool
from optimum_gen.server.request_parser import RequestParser

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
ASK = [{"role": "user", "content": "Hi"}]
FUNCTIONS = [{"name": "first"}, {"name": "second"}]
CHAT_TOOLS = [{"type": "function", "function": each} for each in FUNCTIONS]
FLAT_TOOLS = [{"type": "function", **each} for each in FUNCTIONS]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving_chats(tmp_path_factory.mktemp("tool_routes")) as server:
        yield server


def test_a_small_body_that_refers_to_much_is_parsed_as_a_large_one(server, monkeypatch):
    monkeypatch.setattr(parser_pool, "SMALL_BODY", 300)
    encode, threads = RequestParser.encode, []

    def watched(*arguments):
        threads.append(threading.current_thread().name.partition("-")[0])
        return encode(*arguments)

    with replying("Yes"), mock.patch.object(RequestParser, "encode", watched):
        short, long = (server.answer(RESPONSES, {"input": "x" * length}) for length in (1, 400))
        for earlier in (short, long):
            server.answer(RESPONSES, {"input": "More", "previous_response_id": earlier["id"]})
        for count in (1, 5):
            server.answer(RESPONSES, {"input": [{"id": short["output"][0]["id"]}] * count})
    assert threads == ["small", "large"] * 3
