"""What holds alike on the chat, Responses and Messages routes."""

import json
import threading
from unittest import mock

import pytest
from server.chatting import call_text, prompt_of, replying, serving_chats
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


@pytest.mark.parametrize("allowed", [0, 1])
def test_allowed_tools_decide_the_call(server, allowed):
    usual = {"temperature": 0, "parallel_tool_calls": False}
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [CHAT_TOOLS[allowed]]}}
    chat = {"messages": ASK, "tools": CHAT_TOOLS, "tool_choice": choice, "max_tokens": 200}
    [call] = server.answer(CHAT, usual | chat)["choices"][0]["message"]["tool_calls"]
    choice = {"type": "allowed_tools", "mode": "required", "tools": [FLAT_TOOLS[allowed]]}
    responses = {"input": ASK, "tools": FLAT_TOOLS, "tool_choice": choice, "max_output_tokens": 200}
    item = server.answer(RESPONSES, usual | responses)["output"][-1]
    assert call["function"]["name"] == item["name"] == FUNCTIONS[allowed]["name"]


def test_allowed_tools_must_be_on_offer(server):
    choice = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "third"}]}
    for path, body in (
        (CHAT, {"messages": ASK, "tools": CHAT_TOOLS}),
        (RESPONSES, {"input": ASK, "tools": FLAT_TOOLS}),
    ):
        status, answer = server.ask(path, body | {"tool_choice": choice})
        assert (status, answer["error"]["param"]) == (400, "tool_choice")


@pytest.mark.parametrize(
    ("written", "text"),
    [(r"\ud83d\ude42a", "🙂a"), (r"\ud83da", "\ufffda"), (r"\uDE42\ud83d\ud83d\ude42", "\ufffd\ufffd🙂")],
)
def test_a_call_with_half_of_a_surrogate_pair_is_delivered_and_can_be_sent_back(server, written, text):
    with replying(call_text("first", f'{{"a": "{written}"}}')):
        message = server.answer(CHAT, {"messages": ASK, "tools": CHAT_TOOLS})["choices"][0]["message"]
        [block] = server.answer(MESSAGES, {"messages": ASK, "tools": FUNCTIONS, "max_tokens": 200})["content"]
    [call] = message["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == block["input"] == {"a": text}
    result = {"role": "tool", "tool_call_id": call["id"], "content": "Done"}
    assert text in prompt_of(server, CHAT, {"messages": [*ASK, message, result], "max_tokens": 1})


def test_a_history_may_hold_openais_older_calls_and_calls_of_custom_tools(server):
    def prompt(turn, result):
        messages = [*ASK, {"role": "assistant", "content": None, **turn}, result]
        return prompt_of(server, CHAT, {"messages": messages, "max_tokens": 1})

    function = {"name": "first", "arguments": '{"input": "xyz"}'}
    result = {"role": "tool", "tool_call_id": "1", "content": "Done"}
    usual = prompt({"tool_calls": [{"id": "1", "type": "function", "function": function}]}, result)
    assert "xyz" in usual and "Done" in usual
    assert prompt({"function_call": function}, {"role": "function", "name": "first", "content": "Done"}) == usual
    custom = {"id": "1", "type": "custom", "custom": {"name": "first", "input": "xyz"}}
    assert prompt({"tool_calls": [custom]}, result) == usual
