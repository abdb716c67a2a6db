"""What agents and load testers need of the chat and completion routes."""

import contextlib
import json
import threading

import pytest
from server.in_process import serving
from server.running import CHAT, COMPLETIONS, read_events

from optimum_gen import Generator
from optimum_gen.server import settings
from support.chats import chat_tokenizer
from support.scripted import POSITIONS, scripted_model

TEMPLATE = "{{ messages[-1].content }}"  # so that a prompt's length chooses its script
CALL = '<tool_call>{"name":"f","arguments":{"a":"xyz"}}</tool_call>'
SCRIPTS = {1: "<think>x\n\ny</think>\n\nz\n\nw", 18: CALL}
TOKENIZER = chat_tokenizer(TEMPLATE, ["<think>", "</think>", "<tool_call>", "</tool_call>"], special=False)
STREAM = {"stream": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}}


def ids(text):
    return TOKENIZER.encode(text, add_special_tokens=False)


def chat(length=1, **keys):
    return {"messages": [{"role": "user", "content": "x" * length}], "temperature": 0, **keys}


@pytest.fixture(scope="module")
def generator():
    scripts = {length: [*ids(text), TOKENIZER.eos_token_id] for length, text in SCRIPTS.items()}
    return Generator(scripted_model(scripts, len(TOKENIZER)), TOKENIZER, device="cpu", batch_size=2)


@pytest.fixture(scope="module")
def server(generator):
    with serving(generator) as client:
        yield client


def test_reasoning_is_counted_limited_and_passed_over_by_stop_strings(server):
    answer = server.answer(CHAT, chat(stop="\n\n", n=2))
    assert [each["message"]["content"] for each in answer["choices"]] == ["z", "z"]
    assert answer["usage"]["completion_tokens_details"] == {"reasoning_tokens": 2 * len(ids("<think>x\n\ny</think>"))}
    assert read_events(server.send(CHAT, chat(stop="\n\n", n=2, **STREAM)))[-2]["usage"] == answer["usage"]
    answer = server.answer(CHAT, chat(thinking_token_budget=1))
    assert answer["choices"][0]["message"]["reasoning"] == "x"
    assert answer["usage"]["completion_tokens_details"] == {"reasoning_tokens": 3}


@pytest.mark.parametrize(("path", "body"), [(CHAT, chat()), (COMPLETIONS, {"prompt": "x"})])
def test_every_chunk_can_have_the_usage(server, path, body):
    events = read_events(server.send(path, body | STREAM | {"max_tokens": 5, "stop": None, "ignore_eos": True}))
    counts = [event["usage"]["completion_tokens"] for event in events[:-1]]
    assert counts == sorted(counts) and counts[-2:] == [5, 5]


def test_arguments_are_streamed_before_their_call_is_whole(server):
    body = chat(tools=[{"type": "function", "function": {"name": "f"}}], stream=True, truncate_prompt_tokens=18)
    for max_tokens, reason in ((None, "tool_calls"), (len(ids(CALL)) - 5, "length")):
        choices = [
            each["choices"][0] for each in read_events(server.send(CHAT, body | {"max_tokens": max_tokens}))[:-1]
        ]
        first, *others = (piece for each in choices for piece in each["delta"].get("tool_calls", ()))
        assert first["id"] and first["function"]["name"] == "f"
        assert all(piece.keys() == {"index", "function"} for piece in others)
        arguments = "".join(piece["function"]["arguments"] for piece in (first, *others))
        assert choices[-1]["finish_reason"] == reason
        assert arguments.endswith('"xy') if max_tokens else json.loads(arguments) == {"a": "xyz"}


def test_a_stream_is_pinged_while_the_engine_is_busy(server, generator, monkeypatch):
    go_on, step = threading.Event(), generator.session.step
    monkeypatch.setattr(settings, "PING_SECONDS", 0.01)
    monkeypatch.setattr(generator.session, "step", lambda *given: go_on.wait() and step(*given))
    try:
        with contextlib.closing(server.send(CHAT, chat(stream=True))) as connection:
            response = connection.getresponse()
            assert response.read(16) == b": ping\n\n" * 2
            go_on.set()
            assert response.read().endswith(b"data: [DONE]\n\n")
    finally:
        go_on.set()


def test_max_tokens_is_a_ceiling_and_an_overflow_has_the_words_that_clients_know(server):
    answer = server.answer(CHAT, chat(POSITIONS - 2, max_tokens=10**6))
    assert (answer["usage"]["completion_tokens"], answer["choices"][0]["finish_reason"]) == (2, "length")
    for length in (POSITIONS, POSITIONS + 1, 100_000):
        status, answer = server.ask(CHAT, chat(length, max_tokens=1))
        assert (status, answer["error"]["code"]) == (400, "context_length_exceeded")
        assert "prompt is too long" in answer["error"]["message"]
        assert f"This model's maximum context length is {POSITIONS} tokens" in answer["error"]["message"]
    status, answer = server.ask(CHAT, chat(max_tokens=10**6, truncate_prompt_tokens=-1))
    assert (status, answer["error"]["param"]) == (400, "truncate_prompt_tokens")


def test_only_what_could_change_the_answer_is_refused(server):
    reply = server.answer(CHAT, chat())["choices"][0]["message"]
    added = {"annotations": [{"type": "x"}], "audio": None, "provider_specific_fields": {"refusal": None}, "parsed": 1}
    body = chat(store=True, priority=3, stream_options={"include_usage": True, "chunk_size": 1})
    plain = server.answer(CHAT, chat() | {"messages": [reply, *body["messages"]]})
    body["messages"].insert(0, reply | added)
    assert server.answer(CHAT, body)["choices"] == plain["choices"]
    for path, wrong, key in [
        (CHAT, chat(typical_p=0.5), "typical_p"),
        (CHAT, {"messages": [reply | {"prefix": True}]}, "messages"),
        (CHAT, chat(allowed_token_ids=[10**6]), "allowed_token_ids"),
        (COMPLETIONS, {"prompt": "x", "thinking_token_budget": 1}, "thinking_token_budget"),
    ]:
        status, answer = server.ask(path, wrong)
        assert (status, answer["error"]["param"]) == (400, key)


def test_allowed_tokens_truncation_sides_and_the_tokenizers_description(server):
    body = {"prompt": "xyzw", "max_tokens": 3, "allowed_token_ids": ids("q"), "add_special_tokens": False}
    for side, kept in (("left", "zw"), ("right", "xy")):
        answer = server.answer(COMPLETIONS, body | {"truncate_prompt_tokens": 2, "truncation_side": side, "echo": True})
        assert answer["choices"][0]["text"] == kept + "qqq"
    info = server.answer("/tokenizer_info", None)
    assert (info["eos_token"], info["chat_template"]) == (TOKENIZER.eos_token, TEMPLATE)
