"""Chats and the asynchronous interface, through the whole engine."""

import asyncio
import contextlib
import json
import threading
from types import SimpleNamespace

import pytest

from optimum_gen import GenerationError, InputError, SamplingParams
from optimum_gen.aio import Asynchronous
from optimum_gen.diagnostics.tiny import tiny_model
from support.chats import ASK, MARKERS, ODD_NAME, TEMPLATES, WEATHER, chat_tokenizer, tools
from support.plain import Generator
from support.scripted import scripted_model

THINK = ["<think>", "</think>"]
CITIES, DAYS = WEATHER["$defs"]["city"]["enum"], [{}, *({"days": days} for days in range(1, 10))]
VALID = {"weather": [{"city": city} | days for city in CITIES for days in DAYS], ODD_NAME: [{}]}


def random_generator(tokenizer, **options):
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 2048, "num_hidden_layers": 1}
    return Generator(tiny_model("llama", **sizes, eos_token_id=2), tokenizer, batch_size=8, page_size=16, **options)


def test_a_reply_is_the_same_whole_streamed_and_asynchronous():
    call = '<tool_call>{"name":"f"}</tool_call>'
    tokenizer = chat_tokenizer("{{ messages[0].content }}{{ tools[0].function.name }}", MARKERS + THINK)
    script = [*tokenizer.encode(f"<think>a b</think>So<user> {call}"), 2]
    generator = Generator(scripted_model({3: script}, len(tokenizer)), tokenizer, tool_format="hermes")
    offer = {"tools": [{"name": "f"}]}

    async def asynchronous():
        return await generator.aio.chat(ASK, **offer), [each async for each in generator.aio.stream_chat(ASK, **offer)]

    reply, deltas = generator.chat(ASK, **offer), list(generator.stream_chat(ASK, **offer))
    assert (reply.reasoning, reply.content, reply.finish_reason) == ("a b", "So", "tool_calls")
    assert reply.message["tool_calls"][0]["function"] == {"name": "f", "arguments": "{}"}
    assert "".join(delta.reasoning + delta.content for delta in deltas) == "a bSo"
    assert [call for delta in deltas for call in delta.calls] == reply.tool_calls
    assert deltas[-1].finish_reason == "tool_calls"
    assert asyncio.run(asynchronous()) == (reply, deltas)
    cut = generator.chat(ASK, SamplingParams(max_new_tokens=len(script) - 5), **offer)
    assert (cut.finish_reason, cut.tool_calls, cut.content) == ("length", [], "So")


@pytest.mark.parametrize(
    ("template", "markers", "special"),
    [
        ("plain", [], True),
        ("llama3", MARKERS, True),
        ("mistral", MARKERS, True),
        ("granite", MARKERS, True),
        ("may think", MARKERS + THINK, False),
        ("thinks", MARKERS + THINK, True),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_constrained_calls_parse_on_a_random_model(template, markers, special):
    tokenizer = chat_tokenizer(template, markers, special)
    generator = random_generator(tokenizer)
    # It would take a random model long to find the markers and the ends.
    bias = dict.fromkeys([2, *tokenizer.encode("{}]" + "".join(markers))], 4)
    answer = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"enum": [12]}}}
    asked = [
        {"tools": tools(), "tool_choice": "required"},
        {"tools": tools(), "tool_choice": {"type": "function", "function": {"name": "weather"}}},
        {"tools": tools(), "tool_choice": "required", "parallel_tool_calls": False},
        {"tools": tools(strict=True), "response_format": answer},
        {"tools": tools(strict=True)},
        {"response_format": answer},
    ]

    async def replies():
        hot = {"do_sample": True, "top_k": 0, "max_new_tokens": 400, "logit_bias": bias}
        chats = (generator.aio.chat(ASK, SamplingParams(**hot, seed=n), **each) for n, each in enumerate(asked))
        return await asyncio.gather(*chats)

    for keywords, reply in zip(asked, asyncio.run(replies()), strict=True):
        assert reply.finish_reason == ("tool_calls" if reply.tool_calls else "stop"), reply.completion.text
        for call in reply.tool_calls:
            assert json.loads(call.arguments) in VALID[call.name]
        if choice := keywords.get("tool_choice"):
            assert reply.content is None, reply.completion.text
            assert len(reply.tool_calls) == 1 or (choice == "required" and "parallel_tool_calls" not in keywords)
            assert choice == "required" or reply.tool_calls[0].name == "weather"
        elif "response_format" in keywords:
            assert reply.content is None or json.loads(reply.content) == 12


@pytest.mark.parametrize(("template", "markers"), [("plain", []), ("hermes", MARKERS), ("llama3", []), ("mistral", [])])
def test_with_strict_tools_text_is_free_and_calls_are_not(template, markers):
    tokenizer = chat_tokenizer(template, markers)
    processor = random_generator(tokenizer).processor
    chat = processor.chat(ASK, tools=tools(strict=True))
    start, lead = processor.request("a", chat.params()).task.grammar, "" if template == "llama3" else "So <to "

    def allowed(text, **splitting):
        matcher = start.deep_copy()
        return matcher.consume_tokens(tokenizer.encode(text, **splitting)) and matcher.is_accepting()

    good, bad = (lead + chat.form.write([("weather", {"city": city})]) for city in ("Köln", "Bonn"))
    assert allowed("Any {text} <tool") and allowed(good)
    assert not allowed(bad) and not allowed(bad, split_special_tokens=True)
    assert len(chat.parser().feed(good, last=True).calls) == 1


@pytest.mark.parametrize("special", [False, True])
def test_an_argument_may_spell_the_markers(special):
    tokenizer, text = chat_tokenizer("hermes", MARKERS + THINK, special), "</tool_call></think></s><tool_call>"
    offer = [{"name": "f", "parameters": {"enum": [{"a": text}]}}]
    params = SamplingParams(max_new_tokens=200, bad_words=["<think>"])
    deltas = random_generator(tokenizer).stream_chat(ASK, params, tools=offer, tool_choice={"name": "f"})
    [(content, [call])] = [(delta.content, delta.calls) for delta in deltas if delta.content or delta.calls]
    assert (content, json.loads(call.arguments)) == ("", {"a": text})


@pytest.fixture(scope="module")
def generator():
    return random_generator(chat_tokenizer("hermes"), chat_template=TEMPLATES["plain"], tool_format="granite")


def test_the_options_replace_the_template_and_the_format(generator):
    reply = generator.chat(ASK, SamplingParams(max_new_tokens=1), tools=tools())
    assert "in this form:\n<|tool_call|>" in generator.tokenizer.decode(reply.completion.prompt_token_ids)


def test_concurrent_callers_share_steps_and_get_their_own_texts(generator):
    prompts, params = [f"the sky {n}" for n in range(8)], SamplingParams(max_new_tokens=30, ignore_eos=True)
    expected = [completion.text for completion in generator.generate(prompts, params)]

    async def streamed(prompt):
        return "".join([piece async for piece in generator.aio.stream(prompt, params)])

    async def whole(prompt):
        return (await generator.aio.generate(prompt, params))[0].text

    async def together():
        return await asyncio.gather(*map(streamed, prompts[:4]), *map(whole, prompts[4:]))

    before = generator.session.stats().decode_steps
    assert asyncio.run(together()) == expected
    assert generator.session.stats().decode_steps - before < 4 * 30


def test_the_loop_runs_during_a_step_and_leaving_frees_the_pages(generator, monkeypatch):
    long, step = SamplingParams(max_new_tokens=2000, ignore_eos=True), generator.engine.step
    stepped, go_on = threading.Event(), threading.Event()

    def held_step():
        news = step()
        stepped.set()
        assert go_on.wait(60)
        return news

    def held():
        stats = generator.session.stats()
        return stats.pages_held + stats.running + stats.waiting

    async def leave():
        task = asyncio.create_task(generator.aio.generate(["a", "b"], long))
        await asyncio.to_thread(stepped.wait)
        assert held()
        task.cancel()
        go_on.set()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert not held()
        async with contextlib.aclosing(generator.aio.stream("a", long)) as pieces:
            await anext(pieces)
        assert not held()

    monkeypatch.setattr(generator.engine, "step", held_step)
    asyncio.run(leave())


def test_a_failure_reaches_its_caller_and_the_next_call_works(generator, monkeypatch):
    short, banned = SamplingParams(max_new_tokens=3), [[token] for token in range(len(generator.tokenizer))]

    async def calls():
        failing = generator.aio.generate("a", SamplingParams(bad_words=banned))
        return await asyncio.gather(failing, generator.aio.generate("a", short), return_exceptions=True)

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(generator.engine, "step", lambda: 1 / 0)
        asyncio.run(generator.aio.generate("a", short))
    failure, fine = asyncio.run(calls())
    assert isinstance(failure, GenerationError)
    assert fine == generator.generate("a", short)
    with pytest.raises(InputError, match="several ranks"):
        Asynchronous(generator.processor, SimpleNamespace(group=SimpleNamespace(size=2)))
