"""Every kind of block, event and error of `/v1/messages`, against the types of Anthropic's SDK. The model is tiny."""

import anthropic
import pydantic
import pytest
from anthropic.types import ErrorResponse, Message, MessageTokensCount, RawMessageStreamEvent
from server.chatting import call_text, failing, replying, serving_chats
from server.running import MODEL

ASKED = {
    "model": MODEL,
    "messages": [{"role": "user", "content": "Hi"}],
    "tools": [{"name": "flip", "input_schema": {"type": "object"}}],
    "thinking": {"type": "adaptive"},
}
REPLY = "Hm</think>Well." + call_text("flip", '{"on": true}')


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with (
        serving_chats(tmp_path_factory.mktemp("types"), api_key="right") as server,
        anthropic.Anthropic(base_url=server.url, api_key="right", max_retries=0) as client,
    ):
        yield client


def validated(kind, answer):
    """The client builds its objects without checking them."""
    checked = pydantic.TypeAdapter(kind).validate_python(answer.to_dict())
    assert not checked.model_extra
    return checked


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({}, "tool_use"),
        ({"max_tokens": REPLY.index("true")}, "max_tokens"),
        ({"stop_sequences": ["."]}, "stop_sequence"),
    ],
)
def test_a_message_and_its_events(client, keys, reason):
    body = ASKED | {"max_tokens": 200} | keys
    with replying(REPLY):
        whole = validated(Message, client.messages.create(**body))
        for event in client.messages.create(**body, stream=True):
            validated(RawMessageStreamEvent, event)
        with client.messages.stream(**body) as stream:
            streamed = stream.get_final_message()
    assert whole.stop_reason == streamed.stop_reason == reason
    for block, other in zip(whole.content, streamed.content, strict=True):
        assert block.to_dict() | {"id": None} == other.to_dict(exclude_none=True) | {"id": None}
    assert whole.usage == streamed.usage
    assert validated(MessageTokensCount, client.messages.count_tokens(**ASKED)).input_tokens == whole.usage.input_tokens


def test_errors(client):
    with pytest.raises(anthropic.AuthenticationError) as refused:
        client.with_options(api_key="wrong").messages.create(**ASKED, max_tokens=1)
    assert ErrorResponse.model_validate(refused.value.body).error.type == "authentication_error"
    with failing("The logits are NaN."), pytest.raises(anthropic.APIStatusError, match="NaN") as failed:
        list(client.messages.create(**ASKED, max_tokens=1, stream=True))
    assert ErrorResponse.model_validate(failed.value.body).error.type == "api_error"
