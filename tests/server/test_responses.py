"""`/v1/responses` with OpenAI's own client, on threads of this process."""

import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from server.chatting import CONTEXT, call_text, failing, prompt_of, replying, serving_chats
from server.running import MODEL

RESPONSES = "/v1/responses"
MAX_BODY_SIZE = 1 << 16
EVENTS = pydantic.TypeAdapter(ResponseStreamEvent)
USUAL = {"model": MODEL, "temperature": 0}


class Switch(pydantic.BaseModel):
    on: bool


TOOLS = [{"type": "function", "name": "flip", "strict": True, "parameters": Switch.model_json_schema()}]
TOOLS[0]["parameters"]["additionalProperties"] = False


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving_chats(tmp_path_factory.mktemp("responses"), max_body_size=MAX_BODY_SIZE) as server:
        server.key = "first"
        yield server


@pytest.fixture(scope="module")
def client(server):
    with server.client() as client:
        yield client


def prompt(server, **keys):
    return prompt_of(server, RESPONSES, {"max_output_tokens": 1, **keys})


def user(text):
    return {"role": "user", "content": text}


def text_of(item):
    if item.type in ("message", "reasoning"):
        return item.content[0].text
    return item.arguments if item.type == "function_call" else item.input


def both_ways(client, **keys):
    """The response, once the stream has given the same in events that fit OpenAI's types."""
    whole = Response.model_validate_json(client.responses.with_raw_response.create(**USUAL, **keys).content)
    events = [EVENTS.validate_python(each.to_dict()) for each in client.responses.create(**USUAL, **keys, stream=True)]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", f"response.{whole.status}")
    streamed = events[-1].response
    assert [event.item for event in events if event.type == "response.output_item.done"] == streamed.output
    for index, (item, other) in enumerate(zip(whole.output, streamed.output, strict=True)):
        assert item.model_dump(exclude={"id", "call_id"}) == other.model_dump(exclude={"id", "call_id"})
        pieces = [event.delta for event in events if event.type.endswith(".delta") and event.output_index == index]
        assert "".join(pieces) == text_of(item)
    assert streamed.usage.output_tokens_details == whole.usage.output_tokens_details
    return whole


def test_text_is_that_of_the_chat_route(client):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    chat = client.chat.completions.create(**USUAL, messages=messages, max_tokens=6, logprobs=True)
    for given in ("Hi", [{"role": "user", "content": [{"type": "input_text", "text": "Hi"}]}]):
        response = both_ways(client, instructions="Be brief.", input=given, max_output_tokens=6, store=False)
        assert response.output_text == chat.choices[0].message.content
        assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
        assert (response.usage.input_tokens, response.usage.output_tokens) == (chat.usage.prompt_tokens, 6)
    scored = client.responses.create(
        **USUAL, input=messages, max_output_tokens=6, include=["message.output_text.logprobs"]
    )
    logprobs = [each.logprob for each in scored.output[0].content[0].logprobs]
    assert logprobs == pytest.approx([each.logprob for each in chat.choices[0].logprobs.content], abs=1e-4)


def test_a_format_is_parsed_plain_and_streamed(client):
    keys = USUAL | {"input": "Hi", "text_format": Switch, "max_output_tokens": 200}
    with client.responses.stream(**keys) as stream:
        assert stream.get_final_response().output_parsed == (parsed := client.responses.parse(**keys).output_parsed)
    assert isinstance(parsed, Switch)


def test_a_tool_loop_reads_as_the_same_chat(client):
    asked = [{"role": "user", "content": "Hi"}]
    keys = {"tools": TOOLS, "tool_choice": {"type": "function", "name": "flip"}, "max_output_tokens": 200}
    [call] = both_ways(client, input=asked, **keys).output
    assert (call.name, call.status, json.loads(call.arguments).keys()) == ("flip", "completed", {"on"})
    with client.responses.stream(**USUAL, input=asked, **keys) as stream:
        assert stream.get_final_response().output[0].parsed_arguments == json.loads(call.arguments)

    thought = {"type": "reasoning", "id": "rs", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm"}]}
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "done"}
    response = both_ways(client, input=[*asked, thought, call, result], tools=TOOLS, max_output_tokens=5)
    made = {"id": call.call_id, "type": "function", "function": {"name": "flip", "arguments": call.arguments}}
    turn = {"role": "assistant", "reasoning_content": "Hm", "tool_calls": [made]}
    messages = [*asked, turn, {"role": "tool", "tool_call_id": call.call_id, "content": "done"}]
    tools = [{"type": "function", "function": {key: TOOLS[0][key] for key in ("name", "strict", "parameters")}}]
    chat = client.chat.completions.create(**USUAL, messages=messages, tools=tools, max_tokens=5)
    assert response.usage.input_tokens == chat.usage.prompt_tokens
    assert response.output_text == chat.choices[0].message.content


def test_reasoning_is_an_item_of_its_own(client):
    with replying("<think>Hm</think>Yes"):
        response = both_ways(client, input="Hi", max_output_tokens=40)
    assert [(item.type, item.content[0].text) for item in response.output] == [("reasoning", "Hm"), ("message", "Yes")]


def test_reasoning_is_counted(client):
    limited = {"thinking_token_budget": 3, "structured_outputs": {"choice": ["Yes"]}}
    response = both_ways(client, input="Hi", reasoning={"effort": "low"}, extra_body=limited)
    assert response.usage.output_tokens_details.reasoning_tokens == 3 + len("</think>")


def test_a_call_that_is_cut_is_incomplete(client):
    written = call_text("flip", '{"on": true}') + call_text("flip", '{"on": false}')
    with replying(written):
        response = both_ways(client, input="Hi", tools=TOOLS, max_output_tokens=written.index("false"))
    assert response.status == "incomplete"
    assert [item.status for item in response.output] == ["completed", "incomplete"]


def test_a_request_of_codex_gets_calls_of_each_kind_of_tool(server, client):
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
    tools = [
        {"type": "custom", "name": "patch", "format": grammar},
        {"type": "namespace", "name": "lamp", "description": "A lamp.", "tools": [TOOLS[0] | {"strict": False}]},
        {"type": "web_search"},
    ]
    keys = {"tools": tools, "text": {"verbosity": "low"}, "include": ["reasoning.encrypted_content"], "store": False}
    keys |= {"reasoning": {"summary": "auto"}, "extra_body": {"client_metadata": {"installation": "1"}}}
    written = call_text("patch", r'{"input": "a\n\"b\""}') + call_text("lamp__flip", '{"on": true}')
    with replying(written):
        response = both_ways(client, input="Hi", max_output_tokens=200, **keys)
    patch, flip = response.output
    assert (patch.type, patch.name, patch.input) == ("custom_tool_call", "patch", 'a\n"b"')
    assert (flip.type, flip.namespace, flip.name) == ("function_call", "lamp", "flip")
    assert [tool.type for tool in response.tools] == ["custom", "namespace"]

    results = [{"type": f"{call.type}_output", "call_id": call.call_id, "output": "ok"} for call in (patch, flip)]
    shown = prompt(server, input=[user("Hi"), patch.to_dict(), flip.to_dict(), *results], tools=tools)
    assert "start: /.+/" in shown
    assert shown.endswith(f"<user>Hi<assistant>{written}<tool>ok<tool>ok<assistant>")


def test_only_an_allowed_tool_is_called(client):
    tools = [TOOLS[0] | {"name": name} for name in ("a", "b", "c")]
    for name in "bc":
        listed = [{"type": "function", "name": name}, {"type": "web_search"}]
        choice = {"type": "allowed_tools", "mode": "required", "tools": listed}
        keys = {"tools": tools, "tool_choice": choice, "parallel_tool_calls": False, "max_output_tokens": 200}
        assert [call.name for call in both_ways(client, input="Hi", **keys).output] == [name]


@pytest.mark.parametrize("streams", [False, True])
def test_a_stored_response_reads_as_its_items(server, client, streams):
    keys = USUAL | {"input": "Hi", "instructions": "Only now.", "tools": TOOLS}
    with replying("<think>Hm</think>So." + call_text("flip", '{"on": true}')):
        answer = client.responses.create(**keys, stream=streams)
        first = list(answer)[-1].response if streams else answer
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "done"}
    sent_back = [item.to_dict() for item in first.output]
    expected = prompt(server, input=[user("Hi"), *sent_back, result])
    assert "<assistant>HmSo.<tool_call>" in expected
    assert prompt(server, previous_response_id=first.id, input=[result]) == expected
    for form in ({"type": "item_reference"}, {}):
        references = [form | {"id": item.id} for item in first.output]
        assert prompt(server, input=[user("Hi"), *references, result]) == expected
    with replying("Done."):
        second = client.responses.create(**USUAL, previous_response_id=first.id, input=[result])
    assert prompt(server, previous_response_id=second.id, input="Thanks") == f"{expected}Done.<user>Thanks<assistant>"


def test_a_response_is_kept_only_for_its_key_and_only_if_it_may_be(server, client):
    kept, unkept = (client.responses.create(**USUAL, input="Hi", max_output_tokens=1, store=on) for on in (True, False))
    for response, key in ((kept, "second"), (kept, ""), (unkept, server.key)):
        for keys in ({"previous_response_id": response.id}, {"input": [{"id": response.output[0].id}]}):
            status, answer = server.ask(RESPONSES, {"input": "Hi"} | keys, headers={"Authorization": f"Bearer {key}"})
            assert (status, answer["error"]["param"]) == (400, *keys)
            assert "Set store to false" in answer["error"]["message"]


def test_references_cannot_outgrow_a_body(server, client):
    with replying("a" * 100):
        [item] = client.responses.create(**USUAL, input="Hi").output
    status, answer = server.ask(RESPONSES, {"input": [{"id": item.id}] * (MAX_BODY_SIZE // 100)})
    assert status == 400
    assert f"limit of {MAX_BODY_SIZE} bytes" in answer["error"]["message"]


def test_truncation_drops_the_oldest_turns_and_keeps_the_instructions(server):
    def step(name):
        call = {"type": "function_call", "call_id": name, "name": "flip", "arguments": "{}"}
        return [call, {"type": "function_call_output", "call_id": name, "output": name * (CONTEXT // 4)}]

    old = [user("Old"), {"role": "assistant", "content": "Yes"}]
    steps = [item for name in "abcde" for item in step(name)]
    keys = {"instructions": "Be brief.", "truncation": "auto"}
    assert "Old" in prompt(server, input=[*old, user("Task"), *steps[-6:]], **keys)
    cut = prompt(server, input=[*old, user("Task"), *steps], **keys)
    assert cut == prompt(server, input=[user("Task"), *steps[-6:]], instructions="Be brief.")
    status, answer = server.ask(RESPONSES, {"input": [*old, user("a" * CONTEXT)], **keys})
    assert (status, answer["error"]["code"]) == (400, "context_length_exceeded")


def test_a_stream_that_fails_says_so_in_typed_events(server, client):
    with failing("The logits are NaN."):
        with pytest.raises(openai.APIError, match="NaN"):
            list(client.responses.create(**USUAL, input="Hi", stream=True))
        with client.responses.with_streaming_response.create(**USUAL, input="Hi", stream=True) as raw:
            events = [EVENTS.validate_json(line[6:]) for line in raw.iter_lines() if line.startswith("data: ")]
    assert [event.type for event in events[-2:]] == ["error", "response.failed"]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("previous_response_id", "resp_1"),
        ("background", True),
        ("conversation", "conv_1"),
        ("reasoning", {"mode": "pro"}),
        ("text", {"tone": "dry"}),
        ("moderation", {"model": "m"}),
        ("n", 2),
        ("tool_choice", {"type": "web_search"}),
        ("input", [{"type": "item_reference", "id": "msg_1"}]),
        ("input", [{"role": "user", "content": [{"type": "input_image", "image_url": "x"}]}]),
        ("input", "long" * 600),
        ("temperature", 3),
    ],
    ids=lambda value: str(value)[:20],
)
def test_refusals_name_the_key(client, key, value):
    with pytest.raises(openai.BadRequestError) as raised:
        client.responses.create(model=MODEL, input="Hi", extra_body={key: value})
    assert raised.value.param == key
    assert key in raised.value.body["message"]


def test_a_schema_that_cannot_be_compiled_is_blamed_on_the_format(client):
    unfit = {"type": "json_schema", "name": "n", "schema": {"type": "string", "pattern": "("}}
    with pytest.raises(openai.BadRequestError) as raised:
        client.responses.create(model=MODEL, input="Hi", text={"format": unfit})
    assert raised.value.param == "text.format"


def test_what_is_repeated_of_the_request_stays_json(server):
    body = b'{"input": "a", "max_output_tokens": 1, "metadata": {"a": 1e999}}'
    assert server.answer(RESPONSES, body)["metadata"] == {"a": None}
