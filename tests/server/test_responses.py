"""`/v1/responses` with OpenAI's own client, on threads of this process."""

import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from server.in_process import serving
from server.running import MODEL, Client

from support.checkpoints import save_tiny
from support.plain import Generator

TEMPLATE = (
    "{# <think> </think> #}{{ tools | tojson if tools }}{% for each in messages %}"
    "<{{ each.role }}>{{ each.reasoning_content }}{{ each.content }}"
    "{% for call in each.tool_calls or [] %}<tool_call>{{ call.function | tojson }}{% endfor %}{% endfor %}<assistant>"
)
EVENTS = pydantic.TypeAdapter(ResponseStreamEvent)
USUAL = {"model": MODEL, "temperature": 0}


class Switch(pydantic.BaseModel):
    on: bool


TOOLS = [{"type": "function", "name": "flip", "strict": True, "parameters": Switch.model_json_schema()}]
TOOLS[0]["parameters"]["additionalProperties"] = False


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    folder = tmp_path_factory.mktemp("responses")
    save_tiny(folder, max_position_embeddings=2048)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    with serving(Generator.from_pretrained(folder, device="cpu")) as server, server.client() as client:
        yield client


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
        assert "".join(pieces) == (item.arguments if item.type == "function_call" else item.content[0].text)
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
    forced = {"structured_outputs": {"choice": ["<think>Hm</think>Yes"]}}
    with pytest.MonkeyPatch.context() as patch:  # a constraint leaves reasoning free, but here it must write it
        patch.setattr("optimum_gen.text.conversation.Chat.params", lambda _, params: params)
        response = both_ways(client, input="Hi", max_output_tokens=40, extra_body=forced)
    assert [(item.type, item.content[0].text) for item in response.output] == [("reasoning", "Hm"), ("message", "Yes")]
    assert response.usage.output_tokens_details.reasoning_tokens == len("<think>Hm")


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("previous_response_id", "resp_1"),
        ("store", True),
        ("background", True),
        ("conversation", "conv_1"),
        ("truncation", "auto"),
        ("n", 2),
        ("tools", [{"type": "web_search"}]),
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


def test_what_is_repeated_of_the_request_stays_json(client):
    body = b'{"input": "a", "max_output_tokens": 1, "metadata": {"a": 1e999}}'
    assert Client(client.base_url.port).answer("/v1/responses", body)["metadata"] == {"a": None}
