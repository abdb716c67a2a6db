"""Anthropic's `/v1/messages`, on threads of this process. tests/clients holds the answers to its SDK's types."""

import contextlib
import json
from unittest import mock

import pytest
from pydantic_core import from_json
from server.chatting import CONTEXT, call_text, failing, prompt_of, replying, serving_chats
from server.running import CHAT, MODEL

from optimum_gen.server.protocols.messages.responder import MessagesResponder

MESSAGES, COUNT = "/v1/messages", "/v1/messages/count_tokens"
ASKED = [{"role": "user", "content": "Hi"}]
USUAL = {"model": MODEL, "temperature": 0, "max_tokens": 200, "messages": ASKED}
SCHEMA = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
TOOLS = [{"name": "flip", "description": "Flips.", "input_schema": SCHEMA | {"additionalProperties": False}}]
CACHED = {"cache_control": {"type": "ephemeral"}}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving_chats(tmp_path_factory.mktemp("messages"), api_key="right") as server:
        server.key = "right"
        yield server


def text(words, **keys):
    return {"type": "text", "text": words, **keys}


def events_of(server, body):
    """A stream's payloads without its pings. Each event is named after its payload's type."""
    with contextlib.closing(server.send(MESSAGES, body | {"stream": True})) as connection:
        events = connection.getresponse().read().split(b"\n\n")[:-1]
    payloads = []
    for name, data in (event.split(b"\n") for event in events if not event.startswith(b":")):
        payloads.append(json.loads(data.removeprefix(b"data: ")))
        assert name.decode() == f"event: {payloads[-1]['type']}"
    return [payload for payload in payloads if payload["type"] != "ping"]


def put_together(events):
    start, *middle, ending, stop = events
    assert (start["type"], ending["type"], stop["type"]) == ("message_start", "message_delta", "message_stop")
    blocks, block = [], None
    for event in middle:
        assert event["index"] == len(blocks)
        assert (block is None) == (event["type"] == "content_block_start")
        if event["type"] == "content_block_start":
            block = event["content_block"]
        elif event["type"] == "content_block_delta":
            [key] = event["delta"].keys() - {"type"}
            block[key] = block.get(key, "") + event["delta"][key]
        else:
            if "partial_json" in block:
                block["input"] = from_json(block.pop("partial_json"), allow_partial=True)
            blocks.append(block)
            block = None
    return start["message"] | ending["delta"] | {"content": blocks, "usage": ending["usage"]}


def both_ways(server, **keys):
    """The message without its ids, once the stream has given the same."""
    whole, streamed = server.answer(MESSAGES, USUAL | keys), put_together(events_of(server, USUAL | keys))
    for message in (whole, streamed):
        assert message.pop("id").startswith("msg_")
        assert all(block.pop("id") for block in message["content"] if block["type"] == "tool_use")
    assert whole == streamed
    return whole


def test_text_is_that_of_the_chat_route(server):
    chat = server.answer(CHAT, USUAL | {"max_tokens": 6})
    message = both_ways(server, max_tokens=6)
    assert message["content"] == [text(chat["choices"][0]["message"]["content"])]
    assert (message["type"], message["role"], message["stop_reason"]) == ("message", "assistant", "max_tokens")
    assert (message["usage"]["input_tokens"], message["usage"]["output_tokens"]) == (chat["usage"]["prompt_tokens"], 6)


def test_a_stop_sequence_is_named(server):
    with replying("one, two; three"):
        stopped, ended = both_ways(server, stop_sequences=["!", ";"]), both_ways(server)
    assert stopped["content"] == [text("one, two")]
    assert (stopped["stop_reason"], stopped["stop_sequence"]) == ("stop_sequence", ";")
    assert (ended["stop_reason"], ended["stop_sequence"]) == ("end_turn", None)


def test_thinking_text_and_calls_are_blocks(server):
    calls = call_text("flip", '{"on": true}') + call_text("flip", '{"on": false}')
    with replying(f"Hm</think>Well.{calls}"):
        message = both_ways(server, tools=TOOLS, thinking={"type": "adaptive"})
    assert message["stop_reason"] == "tool_use"
    assert message["content"] == [
        {"type": "thinking", "thinking": "Hm", "signature": "unsigned"},
        text("Well."),
        {"type": "tool_use", "name": "flip", "input": {"on": True}},
        {"type": "tool_use", "name": "flip", "input": {"on": False}},
    ]


def test_a_call_that_is_cut_ends_with_max_tokens(server):
    written = call_text("flip", '{"on": true}')
    with replying(written):
        message = both_ways(server, tools=TOOLS, max_tokens=written.index("true"))
    assert (message["stop_reason"], message["content"][0]["input"]) == ("max_tokens", {})


@pytest.mark.parametrize(
    "choice", [{"type": "any", "disable_parallel_tool_use": True}, {"type": "tool", "name": "flip"}]
)
def test_a_call_can_be_required(server, choice):
    [call] = both_ways(server, tools=[TOOLS[0] | {"strict": True}], tool_choice=choice)["content"]
    assert (call["name"], call["input"].keys()) == ("flip", {"on"})


def test_a_format_is_enforced(server):
    output_format = {"type": "json_schema", "schema": TOOLS[0]["input_schema"]}
    [block] = both_ways(server, output_config={"format": output_format})["content"]
    assert json.loads(block["text"]).keys() == {"on"}


def test_thinking_ends_at_its_budget(server):
    keys = {"thinking": {"type": "enabled", "budget_tokens": 3}, "max_tokens": 20}
    message = both_ways(server, **keys, structured_outputs={"choice": ["Yes"]})
    assert (message["content"][-1], message["stop_reason"]) == (text("Yes"), "end_turn")
    assert message["usage"]["output_tokens_details"] == {"thinking_tokens": 3 + len("</think>")}


def test_thinking_that_was_not_asked_for_is_not_returned(server):
    with replying("<think>Hm</think>Yes"):
        assert both_ways(server)["content"] == [text("Yes")]


def test_omitted_thinking_comes_back_through_its_signature(server):
    with replying("Köln?</think>Yes"):
        content = both_ways(server, thinking={"type": "adaptive", "display": "omitted"})["content"]
    assert content[0]["thinking"] == ""
    messages = [*ASKED, {"role": "assistant", "content": content}, *ASKED]
    assert "<assistant>Köln?Yes" in prompt_of(server, MESSAGES, {"messages": messages, "max_tokens": 1})


def test_a_last_assistant_turn_is_continued(server):
    for begun in ("It is", ""):
        body = {"messages": [*ASKED, {"role": "assistant", "content": begun}], "max_tokens": 1}
        assert prompt_of(server, MESSAGES, body) == f"<user>Hi<assistant>{begun}"


def test_a_request_of_claude_code_reads_as_the_same_chat(server):
    thought = {"type": "thinking", "thinking": "Hm", "signature": "from elsewhere"}
    calls = [{"type": "tool_use", "id": each, "name": "flip", "input": {"on": True}} for each in "ab"]
    results = [
        {"type": "tool_result", "tool_use_id": "a", "content": [text("done"), IMAGE]},
        {"type": "tool_result", "tool_use_id": "b", "content": "stuck", "is_error": True, **CACHED},
    ]
    body = {
        "system": [text("x-anthropic-billing-header: cch=1;"), text("Be brief.", **CACHED), text("Be kind.")],
        "messages": [
            *ASKED,
            {"role": "user", "content": [text("there", citations=None)]},
            {
                "role": "assistant",
                "content": [thought, {"type": "redacted_thinking", "data": "x"}, text("So."), *calls],
            },
            {"role": "user", "content": [*results, text("Go on.")]},
        ],
        "tools": [TOOLS[0] | CACHED],
        "metadata": {"user_id": "u"},
        "thinking": {"type": "enabled", "budget_tokens": 31999},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "high"},
    }
    made = [{"id": each, "function": {"name": "flip", "arguments": '{"on": true}'}} for each in "ab"]
    unread = "done\n[The tool returned an image or a file, which you cannot read.]"
    function = {"name": "flip", "description": "Flips.", "parameters": TOOLS[0]["input_schema"]}
    chat = {
        "messages": [
            {"role": "system", "content": "Be brief.\nBe kind."},
            {"role": "user", "content": "Hi\nthere"},
            {"role": "assistant", "reasoning_content": "Hm", "content": "So.", "tool_calls": made},
            {"role": "tool", "tool_call_id": "a", "content": unread},
            {"role": "tool", "tool_call_id": "b", "content": "Error: stuck"},
            {"role": "user", "content": "Go on."},
        ],
        "tools": [{"type": "function", "function": function}],
        "reasoning_effort": "high",
    }
    prompt = prompt_of(server, f"{MESSAGES}?beta=true", body | {"max_tokens": 1})
    assert prompt == prompt_of(server, CHAT, chat | {"max_tokens": 1})
    with replying("Yes"):
        usage = server.answer(MESSAGES, body | {"max_tokens": 32000})["usage"]
    assert server.answer(f"{COUNT}?beta=true", body) == {"input_tokens": usage["input_tokens"]}


def test_a_prompt_that_is_too_long_is_counted_but_not_answered(server):
    body = {"messages": [{"role": "user", "content": "a" * CONTEXT}]}
    assert server.answer(COUNT, body)["input_tokens"] > CONTEXT
    status, answer = server.ask(MESSAGES, body)
    assert status == 400
    assert "prompt is too long" in answer["error"]["message"]


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, "messages[0].content[0]"),
        ({"messages": [{"role": "user", "content": [{"type": "tool_result"}]}]}, "messages[0].content[0].tool_use_id"),
        ({"messages": [{"role": "assistant", "content": ""}]}, "messages"),
        ({"system": 3}, "system"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0]"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "other"}}, "tool_choice"),
        ({"thinking": {"type": "enabled", "budget_tokens": -1}}, "thinking.budget_tokens"),
        ({"stop_sequences": [3]}, "stop_sequences"),
        ({"output_config": {"effort": "much"}}, "output_config.effort"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "context_management"),
        ({"mcp_servers": [{"name": "a"}]}, "mcp_servers"),
        ({"n": 2}, "n"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("path", [MESSAGES, COUNT])
def test_refusals_name_the_key(server, path, keys, named):
    status, answer = server.ask(path, USUAL | keys)
    assert (status, answer["type"], answer["error"]["type"]) == (400, "error", "invalid_request_error")
    assert answer["error"]["message"].startswith(named)


def test_a_thread_is_refused_so_that_the_sdk_goes_on_without_one(server):
    status, answer = server.ask(MESSAGES, USUAL | {"thread": {"type": "create"}})
    assert (status, answer["error"]["details"]) == (400, {"error_code": "thread_unsupported_request"})


@pytest.mark.parametrize("path", [MESSAGES, COUNT])
def test_the_key_has_a_header_of_its_own(server, path):
    body = USUAL | {"max_tokens": 1}
    assert server.ask(path, body, headers={"X-Api-Key": "right"})[0] == 200
    for headers in ({"X-Api-Key": "wrong"}, {}):
        status, answer = server.ask(path, body, headers=headers)
        assert (status, answer["error"]["type"]) == (401, "authentication_error")
    status, answer = server.ask(path, body | {"model": "other"})
    assert (status, answer["error"]["type"]) == (404, "not_found_error")


def test_a_stream_that_fails_ends_with_an_error_event(server):
    with failing("The logits are NaN."):
        events = events_of(server, USUAL)
    assert events[-1] == {"type": "error", "error": {"type": "api_error", "message": "The logits are NaN."}}


def test_a_ping_is_an_event_only_once_the_message_has_started(server):
    pings = []
    write = MessagesResponder.events

    def write_between_pings(responder, outputs):
        pings.append(responder.ping())
        written = write(responder, outputs)
        pings.append(responder.ping())
        return written

    with mock.patch.object(MessagesResponder, "events", write_between_pings):
        events_of(server, USUAL | {"max_tokens": 1})
    assert pings[0].startswith(b":")
    assert pings[1] == b'event: ping\ndata: {"type":"ping"}\n\n'
