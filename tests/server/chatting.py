"""A served model whose template shows all of a chat, and ways to read its prompts and to dictate its replies."""

import contextlib
from unittest import mock

from server.in_process import serving

from optimum_gen.errors import GenerationError
from optimum_gen.request import Output
from optimum_gen.server.request_parser import RequestParser
from optimum_gen.server.submission import Submission
from optimum_gen.text.conversation import Chat
from support.checkpoints import save_tiny
from support.plain import Generator

CONTEXT = 2048
TEMPLATE = (
    "{# <think> </think> #}{{ tools | tojson if tools }}{% for each in messages %}"
    "<{{ each.role }}>{{ each.reasoning_content }}{{ each.content }}{% for call in each.tool_calls or [] %}"
    '<tool_call>{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}</tool_call>'
    "{% endfor %}{% endfor %}{% if add_generation_prompt %}<assistant>{{ '<think>' if enable_thinking }}{% endif %}"
)


@contextlib.contextmanager
def serving_chats(folder, **settings):
    save_tiny(folder, max_position_embeddings=CONTEXT)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    with serving(Generator.from_pretrained(folder, device="cpu"), **settings) as server:
        yield server


@contextlib.contextmanager
def replying(text):
    """In this block, the model writes `text` whatever it is asked."""
    with mock.patch.object(
        Chat, "params", lambda _, params: params.updated(choices=[text], thinking_token_budget=None)
    ):
        yield


def failing(cause):
    """In this block, a request fails once it has been accepted."""
    receive = Submission.receive

    def receive_error(submission, index, output):
        receive(submission, index, Output(output.id, error=GenerationError(cause)))

    return mock.patch.object(Submission, "receive", receive_error)


def prompt_of(server, path, body):
    """The text that the model gets for this request."""
    with mock.patch.object(RequestParser, "encode", autospec=True, side_effect=RequestParser.encode) as encode:
        server.answer(path, body)
    return str(encode.call_args.args[1])


def call_text(name, arguments):
    return f'<tool_call>{{"name": "{name}", "arguments": {arguments}}}</tool_call>'
