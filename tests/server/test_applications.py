"""What applications written for OpenAI or vLLM send, through their own clients."""

import asyncio
import json
import re
import threading
from typing import Literal

import openai
import pydantic
import pytest
import torch
from server.in_process import serving
from server.running import CHAT, COMPLETIONS, MODEL, read_events, read_json
from server.traffic import params
from tokenizers import processors

from optimum_gen.inputs.processor import InputProcessor
from optimum_gen.server import token_count
from support.adapters import write_adapter
from support.checker import plain_greedy
from support.checkpoints import byte_tokenizer
from support.plain import Generator
from support.scripted import scripted_model

BOS, EOS, USER = 1, 2, 3
KEY, ORIGIN = "a-key", "http://localhost:3000"
PROMPT = {"prompt": "The quick brown fox", "temperature": 0, "max_tokens": 12}
HELLO = {"messages": [{"role": "user", "content": "Hello"}], "temperature": 0, "max_tokens": 12}

TEMPLATE = (
    "{# </think> #}{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}{{ suffix }}"
    "{% for m in messages %}{{ m.content }}{% for call in m.tool_calls or [] %}"
    "{{ call.function.arguments | tojson }}{% endfor %}{% endfor %}"
)
NUMBERS = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": NUMBERS}}]
CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 2, "b": 3}}\n</tool_call>'
# By the prompt, of which the model sees only the length. Each piece is a token.
SCRIPTS = {
    "addSum?": [CALL[:3], CALL[3:8], CALL[8:]],  # later cuts would fall where a strict tool forces the tokens
    "addTwo sums?": [CALL, "\n" + CALL],
    'addSum?{"a": 2, "b": 3}5': ["It is", " five."],
    "Think, and take your time over it.": ["<think>", "Hm, well.", "</think>", "Done."],
}


@pytest.fixture(scope="module")
def generator(plain_model):
    tokenizer = byte_tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    return Generator(plain_model, tokenizer, device="cpu")


@pytest.fixture(scope="module")
def server(generator):
    with serving(generator, api_key=KEY, allowed_origins=[ORIGIN]) as server:
        server.key = KEY
        yield server


@pytest.fixture(scope="module")
def caller():
    """Serves a model that follows SCRIPTS."""
    pieces = list(dict.fromkeys(piece for script in SCRIPTS.values() for piece in script))
    tokenizer = byte_tokenizer(pieces)
    tokenizer.chat_template, first = TEMPLATE, len(tokenizer) - len(pieces)
    scripts = {len(prompt): [*(first + pieces.index(each) for each in said), EOS] for prompt, said in SCRIPTS.items()}
    model = scripted_model(scripts, len(tokenizer))
    with serving(Generator(model, tokenizer, device="cpu", tool_format="hermes")) as server:
        yield server


def choice(server, body, **keys):
    return server.answer(CHAT if "messages" in body else COMPLETIONS, body | keys | {"return_token_ids": True})[
        "choices"
    ][0]


def ask(server, streams, messages, **keys):
    request = {"model": MODEL, "messages": messages, "temperature": 0, **keys}
    with server.client() as client:
        if not streams:
            return client.chat.completions.create(**request).choices[0]
        with client.chat.completions.stream(**request) as stream:
            return stream.until_done().current_completion_snapshot.choices[0]


def user(text):
    return [{"role": "user", "content": text}]


@pytest.mark.parametrize("streams", [False, True])
def test_a_tool_loop_of_two_turns(caller, streams):
    first = ask(caller, streams, user("Sum?"), tools=TOOLS)
    [call] = first.message.tool_calls
    assert (first.finish_reason, first.message.content, call.function.name) == ("tool_calls", None, "add")
    result = {
        "role": "tool",
        "tool_call_id": call.id,
        "content": str(sum(json.loads(call.function.arguments).values())),
    }
    second = ask(caller, streams, [*user("Sum?"), first.message, result], tools=TOOLS)
    assert (second.finish_reason, second.message.content, second.message.tool_calls) == ("stop", "It is five.", None)


@pytest.mark.parametrize("streams", [False, True])
def test_several_calls_one_call_and_none(caller, streams):
    def calls(**keys):
        return ask(caller, streams, user("Two sums?"), tools=TOOLS, **keys).message.tool_calls

    assert len({call.id for call in calls()}) == 2 and len(calls(parallel_tool_calls=False)) == 1
    text = ask(caller, streams, user("Sum?"), tools=TOOLS, tool_choice="none")
    assert (text.finish_reason, text.message.content or "", text.message.tool_calls) == ("stop", "", None)
    cut = ask(caller, streams, user("Sum?"), tools=TOOLS, max_tokens=2)
    assert (cut.finish_reason, cut.message.content, cut.message.tool_calls) == ("length", CALL[:8], None)


@pytest.mark.parametrize("streams", [False, True])
def test_reasoning_is_split_from_the_answer(caller, streams):
    body = {"chat_template_kwargs": {"suffix": "Think, "}}
    said = ask(caller, streams, user("and take your time over it."), extra_body=body).message
    assert (said.reasoning, said.reasoning_content, said.content) == ("Hm, well.", "Hm, well.", "Done.")
    said = ask(caller, streams, user("and take your time over it."), extra_body=body | {"include_reasoning": False})
    assert (said.message.content, said.message.model_extra) == ("Done.", {})


def test_pydantic_ai_finishes_a_tool_loop(caller):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    asked = []

    def add(a: int, b: int) -> int:
        asked.append((a, b))
        return a + b

    async def run():
        http = openai.DefaultAsyncHttpxClient(trust_env=False)
        async with openai.AsyncOpenAI(base_url=f"{caller.url}/v1", api_key="none", http_client=http) as client:
            model = OpenAIChatModel(MODEL, provider=OpenAIProvider(openai_client=client))
            agent = Agent(model, tools=[add], model_settings={"temperature": 0})
            async with agent.run_stream("Sum?") as stream:
                return [await stream.get_output(), (await agent.run("Sum?")).output]

    assert asyncio.run(run()) == ["It is five."] * 2 and asked == [(2, 3)] * 2


def test_tokenize_and_detokenize(server, generator, monkeypatch):
    text, length = "né " * 400, generator.processor.max_length
    tokens = byte_tokenizer().encode(text)
    expected = {"count": 1601, "max_model_len": length, "tokens": [BOS, *tokens], "token_strs": None}
    assert server.answer("/tokenize", {"model": MODEL, "prompt": text}) == expected and length < 1601
    assert server.answer("/detokenize", {"tokens": [BOS, *tokens]}) == {"prompt": "<s>" + text}
    assert server.answer("/tokenize", {"prompt": "", "add_special_tokens": False})["tokens"] == []
    assert server.answer("/detokenize", {"tokens": []}) == {"prompt": ""}
    chat = server.answer("/tokenize", {"messages": user("a"), "return_token_strs": True})
    assert chat["token_strs"] == ["<user>", "a", "</s>", "<assistant>"]
    monkeypatch.setattr(token_count, "MAX_TOKENIZED", 1000)
    for path, key, values in (
        ("/tokenize", "prompt", [None, 5, text, text * 100]),
        ("/tokenize", "chat_template", ["{{ 1 }}"]),
        ("/detokenize", "tokens", [None, [261], [-1], [True], ["a"], tokens]),
    ):
        for value in values:
            status, answer = server.ask(path, {"prompt": "a", key: value})
            assert (status, answer["error"]["param"]) == (400, key)


def test_version_and_model_length(server, generator):
    assert re.fullmatch(r"\d+\.\d+.*", server.ask("/version")[1]["version"])
    assert [each["max_model_len"] for each in server.ask("/v1/models")[1]["data"]] == [generator.processor.max_length]


def test_keys_that_shape_the_prompt(server):
    def prompt(body, **keys):
        answer = server.answer(CHAT if "messages" in body else COMPLETIONS, body | keys | {"return_token_ids": True})
        return byte_tokenizer().decode((answer if "messages" in body else answer["choices"][0])["prompt_token_ids"])

    assert prompt(PROMPT, prompt="ab") == "<s>ab" and prompt(PROMPT, prompt="ab", add_special_tokens=False) == "ab"
    assert prompt(PROMPT, prompt="a" * 99_999 + "bc", truncate_prompt_tokens=4) == "<s>abc"
    assert prompt(PROMPT, prompt=[USER] * 999 + [EOS], truncate_prompt_tokens=2) == "<user></s>"
    assert choice(server, PROMPT, truncate_prompt_tokens=4, echo=True, max_tokens=0)["text"] == "<s>fox"
    length = server.ask("/v1/models")[1]["data"][0]["max_model_len"]
    assert prompt(PROMPT, prompt="a" * 9999, truncate_prompt_tokens=-1) == "<s>" + "a" * (length - 13)
    assert prompt(HELLO, truncate_prompt_tokens=4) == "lo</s><assistant>"
    assert prompt(HELLO, add_special_tokens=True, add_generation_prompt=False) == "<s><user>Hello</s>"
    begun = [*user("a"), {"role": "assistant", "content": "So"}]
    assert prompt(HELLO, messages=begun, continue_final_message=True) == "<user>a</s><assistant>So"


def test_token_ids_stream_as_they_come_whole(server):
    for path, body in ((COMPLETIONS, PROMPT), (CHAT, HELLO)):
        whole = server.answer(path, body := body | {"return_token_ids": True})
        *chunks, _ = read_events(server.send(path, body | {"stream": True}))
        tokens = [token for chunk in chunks for token in chunk["choices"][0]["token_ids"]]
        assert tokens == whole["choices"][0]["token_ids"] and len(tokens) == whole["usage"]["completion_tokens"]
        holders = [each if path == CHAT else each["choices"][0] for each in (whole, *chunks)]
        assert [len(each["prompt_token_ids"]) for each in holders[:2]] == [whole["usage"]["prompt_tokens"]] * 2
        assert not any("prompt_token_ids" in each for each in holders[2:])


def test_prompt_logprobs_are_transformers(server, plain_model):
    chat = server.answer(CHAT, HELLO | {"prompt_logprobs": 2, "n": 2, "return_token_ids": True})
    echoed = choice(server, PROMPT, prompt_logprobs=2, echo=True, logprobs=5)
    assert {len(each) for each in echoed["logprobs"]["top_logprobs"][1:]} <= {5, 6}
    for holder in (chat, echoed):
        prompt, (first, *entries) = holder["prompt_token_ids"], holder["prompt_logprobs"]
        table = plain_model(torch.tensor([prompt[:-1]])).logits[0].log_softmax(-1)
        assert first is None
        for token, row, entry in zip(prompt[1:], table, entries, strict=True):
            best = row.topk(2).indices.tolist()
            expected = {str(each): row[each].item() for each in (token, *best)}
            assert {key: each["logprob"] for key, each in entry.items()} == pytest.approx(expected, abs=1e-4)
            assert [entry[str(each)]["rank"] for each in best] == [1, 2]
    assert echoed["prompt_logprobs"][1][str(echoed["prompt_token_ids"][1])]["decoded_token"] == "T"


def test_bad_words_and_a_kept_stop(server):
    keys = {"max_tokens": 60, "temperature": 1, "seed": 1}
    text = choice(server, PROMPT, **keys)["text"]
    letter = re.search("[a-z]", text)[0]
    assert letter not in choice(server, PROMPT, bad_words=[letter], **keys)["text"]
    kept = choice(server, PROMPT, stop=letter, include_stop_str_in_output=True, **keys)["text"]
    assert kept == text[: text.index(letter) + 1]


def test_only_named_origins_get_cors(server, caller):
    def allowed(server, origin, method, **headers):
        connection = server.send(CHAT, b"{}", method, {"Origin": origin} | headers)
        response = connection.getresponse()
        connection.close()
        return response.status, response.getheader("access-control-allow-origin")

    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization, content-type"}
    assert allowed(server, ORIGIN, "OPTIONS", **asking) == (200, ORIGIN)
    assert allowed(server, ORIGIN, "POST") == allowed(server, ORIGIN, "OPTIONS") == (401, ORIGIN)
    assert allowed(server, "http://localhost:3001", "OPTIONS", **asking) == (400, None)
    assert allowed(caller, ORIGIN, "OPTIONS", **asking) == (403, None)


def test_penalties_biases_and_stop_tokens_act(server, alone):
    settings = {"presence_penalty": -1.5, "frequency_penalty": -0.5, "logit_bias": {"70": 0.5}}
    plain, penalized = choice(server, PROMPT), choice(server, PROMPT, **settings)
    [expected] = alone.generate([plain["prompt_token_ids"]], params(12, **settings))
    assert plain["token_ids"] != penalized["token_ids"] == expected.token_ids
    stopped = choice(server, PROMPT, stop_token_ids=plain["token_ids"][:1])
    assert (stopped["finish_reason"], stopped["token_ids"]) == ("stop", plain["token_ids"][:1])
    forced = {"logit_bias": {str(USER): 100}, "max_tokens": 2}
    assert [choice(server, PROMPT, **forced, skip_special_tokens=each)["text"] for each in (True, False)] == [
        "",
        "<user>" * 2,
    ]


def test_model_picks_the_adapter_that_generates_and_scores(plain_model, tmp_path):
    references = {MODEL: plain_model, "org/tuned": write_adapter(plain_model, tmp_path / "tuned", 4)}
    generator = Generator(plain_model, byte_tokenizer(), device="cpu", adapters={"org/tuned": tmp_path / "tuned"})
    prompt, texts = [USER, 70, 80], []
    with serving(generator) as server:
        listed = server.ask("/v1/models")[1]
        assert [(each["id"], each["parent"]) for each in listed["data"]] == [(MODEL, None), ("org/tuned", MODEL)]
        assert server.ask("/v1/models/org/tuned")[1] == listed["data"][1]
        assert server.ask(CHAT, HELLO | {"model": str(tmp_path / "tuned")})[0] == 404
        for name, reference in references.items():
            answer = choice(server, PROMPT, model=name, prompt=prompt, echo=True, logprobs=0, ignore_eos=True)
            assert answer["token_ids"] == plain_greedy(reference, prompt, 12)
            first = reference(torch.tensor([prompt[:1]])).logits[0, 0].log_softmax(-1)[prompt[1]].item()
            assert answer["logprobs"]["token_logprobs"][1] == pytest.approx(first, abs=1e-4)
            chat = server.answer(CHAT, HELLO | {"model": name, "return_token_ids": True, "ignore_eos": True})
            texts.append(chat["choices"][0]["token_ids"])
            assert (chat["model"], texts[-1]) == (name, plain_greedy(reference, chat["prompt_token_ids"], 12))
    assert texts[0] != texts[1]


class Verdict(pydantic.BaseModel):
    ok: bool
    size: Literal["S", "é"]


def test_a_random_model_fills_a_pydantic_model_and_calls_a_named_tool(server):
    spaces = dict.fromkeys(map(str, byte_tokenizer().encode(" \n\t")), -20)  # the context is short
    request = {"model": MODEL, "messages": user("a"), "seed": 1, "n": 2, "logit_bias": spaces}
    with server.client() as client:
        answer = client.chat.completions.parse(**request, response_format=Verdict)
        assert [type(each.message.parsed) for each in answer.choices] == [Verdict] * 2
        with pytest.raises(openai.LengthFinishReasonError):
            client.chat.completions.parse(**request, response_format=Verdict, max_tokens=5)
        tools = [openai.pydantic_function_tool(Verdict, name="v")]
        named = {
            "tool_choice": {"type": "function", "function": {"name": "v"}},
            "extra_body": {"truncate_prompt_tokens": 4},
        }
        for each in client.chat.completions.parse(**request, tools=tools, **named).choices:
            assert [type(call.function.parsed_arguments) for call in each.message.tool_calls] == [Verdict]


def test_vllms_constraints_on_both_routes(server):
    for kind, value, pattern in (
        ("regex", "[0-9]{3}", "[0-9]{3}"),
        ("choice", ["yes", "no"], "yes|no"),
        ("grammar", 'root ::= "a" "b"', "ab"),
        ("json", '{"const": 7}', "7"),
    ):
        assert re.fullmatch(pattern, choice(server, PROMPT, structured_outputs={kind: value})["text"])
        assert re.fullmatch(pattern, choice(server, HELLO, **{f"guided_{kind}": value})["message"]["content"])
    assert choice(server, PROMPT, response_format={"type": "json_object"})["text"].startswith("{")


def test_what_cannot_be_compiled_is_refused_by_its_key(server):
    schema = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema, "strict": True}}]
    for key, value, cause in (
        ("response_format", {"type": "json_schema", "json_schema": {"schema": schema}}, "uniqueItems"),
        ("tools", tools, "uniqueItems"),
        ("structured_outputs", {"regex": "("}, "regex"),
    ):
        status, answer = server.ask(CHAT, HELLO | {key: value, "stream": True, "truncate_prompt_tokens": 4})
        assert (status, answer["error"]["param"]) == (400, key) and cause in answer["error"]["message"]


def test_a_slow_grammar_holds_up_no_other_request(server, monkeypatch):
    started, released, real = threading.Event(), threading.Event(), InputProcessor.request

    def request(processor, prompt, settings, **keywords):
        if settings.regex == "slow":
            started.set()
            released.wait()
        return real(processor, prompt, settings, **keywords)

    monkeypatch.setattr(InputProcessor, "request", request)
    slow = server.send(COMPLETIONS, PROMPT | {"guided_regex": "slow"})
    try:
        assert started.wait(60)
        assert choice(server, PROMPT)["token_ids"] and choice(server, PROMPT, guided_regex="quick")["text"] == "quick"
    finally:
        released.set()
    assert read_json(slow)[1]["choices"][0]["text"] == "slow"
