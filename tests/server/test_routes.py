"""What each route answers and refuses, on one server."""

import itertools
import json

import openai
import pytest
import torch
from server.running import CHAT, COMPLETIONS, GENERATE, MODEL, Server, read_events
from server.traffic import params

from support.checker import plain_greedy

pytestmark = pytest.mark.filterwarnings("ignore:deprecated$")  # the client says so of /v1/completions

KEY = "a-key-for-these-tests"
PROMPT = "The quick brown fox"
MESSAGES = [{"role": "user", "content": "Hello there"}]
BOS, EOS = 1, 2


@pytest.fixture(scope="module")
def server(folder):
    limits = ("--max_length", 128, "--max_new_tokens", 100, "--max_body_size", 200_000, "--max_all_probs", 50_000)
    with Server(folder, "--device", "cpu", "--batch_size", 4, *limits, key=KEY) as server:
        yield server.ready()


@pytest.fixture(scope="module")
def client(server):
    with server.client() as client:
        yield client


@pytest.fixture(scope="module")
def ends_early(alone):
    """A prompt whose greedy continuation reaches EOS after a few tokens."""
    for number in range(500):
        [completion] = alone.generate([f"{number} ends"], params(10))
        if completion.finish_reason == "eos" and len(completion.token_ids) > 2:
            return f"{number} ends", completion
    raise AssertionError("no prompt reaches EOS")


def plain_logprobs(model, tokens):
    """The distribution of each token from the second on, and what it gives that token."""
    table = model(torch.tensor([tokens[:-1]])).logits[0].log_softmax(-1)
    return table, table[range(len(table)), tokens[1:]].tolist()


def counts(usage):
    """Not the cached tokens, which depend on earlier requests."""
    return usage.prompt_tokens, usage.completion_tokens, usage.total_tokens


def close_to(values):
    return pytest.approx(values, abs=1e-4)


def inner_string(text):
    """Two plain characters that first occur some way into `text`."""
    pairs = (text[at : at + 2] for at in range(3, len(text) - 3))
    return next(pair for pair in pairs if pair.isascii() and text.index(pair) >= 3)


@pytest.mark.quick
def test_greedy_completion_equals_transformers(client, alone, plain_model):
    prompt = alone.processor.encode(PROMPT)
    expected = alone.tokenizer.decode(plain_greedy(plain_model, prompt, 16), skip_special_tokens=True)
    for given in (PROMPT, [PROMPT], prompt, [prompt]):
        answer = client.completions.create(model=MODEL, prompt=given, temperature=0)
        assert [(each.text, each.finish_reason, each.logprobs) for each in answer.choices] == [
            (expected, "length", None)
        ]
        assert counts(answer.usage) == (19, 16, 35)
    assert (answer.object, answer.model) == ("text_completion", MODEL)


def test_n_choices_take_successive_seeds_for_each_prompt(client, alone):
    answer = client.completions.create(model=MODEL, prompt=["one", "three"], n=3, seed=7, max_tokens=8)
    expected = [
        alone.generate([prompt], params(8, do_sample=True, seed=seed))[0]
        for prompt in ("one", "three")
        for seed in (7, 8, 9)
    ]
    assert [(each.index, each.text) for each in answer.choices] == list(enumerate(each.text for each in expected))
    assert len({each.text for each in expected}) == 6
    assert answer.usage.prompt_tokens == 8
    assert answer.usage.completion_tokens == sum(len(each.token_ids) for each in expected)


def test_seeds_repeat_and_their_absence_does_not(client):
    def text(**seed):
        return client.completions.create(model=MODEL, prompt=PROMPT, extra_body={"ignore_eos": True}, **seed).choices

    assert text(seed=-5) == text(seed=-5)
    assert text() != text()


def test_further_sampling_parameters_act(client, alone, ends_early):
    prompt, short = ends_early
    longer = client.completions.create(model=MODEL, prompt=prompt, temperature=0, extra_body={"min_tokens": 12})
    assert len(short.token_ids) < 12 <= longer.usage.completion_tokens
    extra = {"top_k": 20, "min_p": 0.3, "repetition_penalty": 1.5}
    answer = client.completions.create(model=MODEL, prompt=PROMPT, seed=1, top_p=0.9, extra_body=extra)
    [expected] = alone.generate([PROMPT], params(16, do_sample=True, seed=1, top_p=0.9, **extra))
    assert answer.choices[0].text == expected.text


def test_stop_is_cut_and_never_streamed(client, alone):
    whole = alone.generate([PROMPT], params(60))[0].text
    stop = inner_string(whole)
    request = {"model": MODEL, "prompt": PROMPT, "temperature": 0, "max_tokens": 60, "stop": stop}
    [choice] = client.completions.create(**request).choices
    assert (choice.text, choice.finish_reason) == (whole[: whole.index(stop)], "stop")
    pieces = [chunk.choices[0] for chunk in client.completions.create(**request, stream=True)]
    assert "".join(piece.text for piece in pieces) == choice.text
    assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + ["stop"]


def test_echo_scores_prompt_and_continuation_as_transformers_does(client, alone, plain_model):
    prompt = alone.processor.encode("né <user>x")
    tokens = prompt + plain_greedy(plain_model, prompt, 3)
    table, expected = plain_logprobs(plain_model, tokens)
    request = {"model": MODEL, "temperature": 0, "echo": True, "logprobs": 2}
    for given in ("né <user>x", prompt):
        [choice] = client.completions.create(**request, prompt=given, max_tokens=3).choices
        scores = choice.logprobs
        assert choice.text == "né <user>x" + alone.generate([prompt], params(3))[0].text
        assert scores.tokens[:6] == ["n", "bytes:\\xc3", "bytes:\\xa9", " ", "<user>", "x"]
        assert scores.text_offset[:7] == [0, 1, 1, 2, 3, 9, 10]
        assert scores.token_logprobs == close_to([None, *expected])
        assert scores.top_logprobs[0] is None
        for index, alternatives in enumerate(scores.top_logprobs[1:]):
            assert list(alternatives.values())[:2] == close_to(table[index].topk(2).values.tolist())
            assert alternatives[scores.tokens[index + 1]] == scores.token_logprobs[index + 1]

    [scored] = client.completions.create(**request, prompt=prompt, max_tokens=0).choices
    assert (scored.text, scored.logprobs.token_logprobs) == ("né <user>x", close_to([None, *expected[:5]]))
    [single] = client.completions.create(**request, prompt="a", max_tokens=0).choices
    assert (single.text, single.logprobs.token_logprobs) == ("a", [None])


def test_a_prompt_of_the_full_length_can_be_scored(client):
    [choice] = client.completions.create(model=MODEL, prompt="a" * 128, max_tokens=0, echo=True, logprobs=0).choices
    assert len(choice.logprobs.token_logprobs) == 128


def test_a_stream_joins_to_the_whole_answer(client):
    request = {"model": MODEL, "prompt": [PROMPT, "b"], "n": 3, "seed": 3, "echo": True, "logprobs": 1}
    whole = client.completions.create(**request)
    *chunks, last = client.completions.create(**request, stream=True, stream_options={"include_usage": True})
    assert (last.choices, last.usage) == ([], whole.usage)
    assert len({chunk.id for chunk in chunks}) == 1
    for choice in whole.choices:
        pieces = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(piece.text for piece in pieces) == choice.text
        assert [piece.finish_reason for piece in pieces if piece.finish_reason] == [choice.finish_reason]
        for field in ("tokens", "text_offset", "token_logprobs"):
            joined = [value for piece in pieces for value in getattr(piece.logprobs, field)]
            assert joined == close_to(getattr(choice.logprobs, field))


def test_chat_uses_the_template(client, alone):
    messages = [
        {"role": "developer", "content": "Be brief"},
        {"role": "assistant", "content": "Yes", "refusal": None, "annotations": []},
        {"role": "user", "content": [{"type": "text", "text": "Hello"}, {"type": "text", "text": "there"}]},
    ]
    prompt = "<system>Be brief</s><assistant>Yes</s><user>Hello\nthere</s><assistant>"
    [expected] = alone.generate([prompt], params(12, top_logprobs=3, logprobs=True))
    answer = client.chat.completions.create(
        model=MODEL, messages=messages, temperature=0, max_completion_tokens=12, logprobs=True, top_logprobs=3
    )
    [choice] = answer.choices
    assert (answer.object, choice.message.role) == ("chat.completion", "assistant")
    assert (choice.message.content, answer.usage.prompt_tokens) == (expected.text, len(expected.prompt_token_ids))
    entries = choice.logprobs.content
    assert [entry.logprob for entry in entries] == close_to(expected.logprobs)
    spelled = bytes(byte for entry in entries for byte in entry.bytes).decode(errors="replace")
    assert spelled == alone.tokenizer.decode(expected.token_ids)
    for entry, alternatives in zip(entries, expected.top_logprobs, strict=True):
        assert [each.logprob for each in entry.top_logprobs] == close_to(list(alternatives.values()))


def test_the_clients_own_accumulator_rebuilds_a_chat_stream(client):
    request = {"model": MODEL, "messages": MESSAGES, "n": 2, "seed": 4, "stop": list("aeiou"), "logprobs": True}
    whole = client.chat.completions.create(**request)
    with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
        rebuilt = stream.get_final_completion()
    assert counts(rebuilt.usage) == counts(whole.usage)
    for mine, theirs in zip(rebuilt.choices, whole.choices, strict=True):
        assert (mine.message.role, mine.message.content) == ("assistant", theirs.message.content)
        assert mine.finish_reason == theirs.finish_reason == "stop"
        assert [each.token for each in mine.logprobs.content] == [each.token for each in theirs.logprobs.content]


def test_an_unset_budget_shrinks_to_what_is_allowed(server):
    def generated(path, **body):
        return server.answer(path, {"ignore_eos": True, **body})["usage"]["completion_tokens"]

    assert generated(CHAT, messages=MESSAGES) == 100
    assert generated(COMPLETIONS, prompt="a" * 125) == 3


def test_parameters_that_ask_for_nothing_are_accepted(server):
    plain = {"prompt": PROMPT, "seed": 1}
    idle = {"frequency_penalty": 0.0, "logit_bias": {}, "best_of": 1, "user": "u", "stop": None, "suffix": None}
    assert server.answer(COMPLETIONS, plain | idle)["choices"] == server.answer(COMPLETIONS, plain)["choices"]
    plain = {"messages": MESSAGES, "seed": 1, "n": 2, "max_tokens": 3}
    idle = {
        "verbosity": "medium",
        "reasoning_effort": "none",
        "best_of": 2,
        "num_beams": 1,
        "n": 2.0,
        "max_tokens": 3.0,
    }
    idle |= {"tools": [{"type": "function", "function": {"name": "f"}}], "tool_choice": "none"}
    idle |= {"response_format": {"type": "text"}, "structured_outputs": {"json": None, "disable_any_whitespace": False}}
    idle |= {"bad_words": [], "stop_token_ids": [], "chat_template_kwargs": {}, "echo": False, "priority": 0}
    idle |= {"use_beam_search": False, "length_penalty": 1.0, "stream_options": {"include_usage": False}}
    assert server.answer(CHAT, plain | idle)["choices"] == server.answer(CHAT, plain)["choices"]


def test_max_new_tokens_wins_over_the_default_that_lm_eval_sends_with_it(server):
    for path in (COMPLETIONS, CHAT):
        body = VALID[path] | {"max_tokens": 256, "max_new_tokens": 3, "ignore_eos": True}
        assert server.answer(path, body)["usage"]["completion_tokens"] == 3


def test_an_empty_or_null_prompt_starts_a_document(server, alone):
    [expected] = alone.generate([[BOS]], params(16))
    for prompt in (None, "", [""]):
        answer = server.answer(COMPLETIONS, {"prompt": prompt, "temperature": 0, "echo": True})
        assert (answer["choices"][0]["text"], answer["usage"]["prompt_tokens"]) == (expected.text, 1)
    assert server.ask(COMPLETIONS, {})[1]["error"]["param"] == "prompt"


def test_a_refusal_is_what_the_assistant_said(server):
    turns = ({"content": "No"}, {"content": None, "refusal": "No"}, {"content": [{"type": "refusal", "refusal": "No"}]})
    bodies = [{"messages": [{"role": "assistant", **turn}, *MESSAGES], "seed": 1, "max_tokens": 8} for turn in turns]
    plain, *refusals = (server.answer(CHAT, body)["choices"] for body in bodies)
    assert refusals == [plain] * 2


def test_extreme_settings_are_answered(server):
    def text(**keys):
        return server.answer(COMPLETIONS, {"prompt": "a", "max_tokens": 3, **keys})["choices"][0]["text"]

    assert text(temperature=5e-324) == text(top_p=5e-324) == text(min_p=1) == text(temperature=0)
    assert text(repetition_penalty=1.7e308, temperature=0) == text(repetition_penalty=1e6, temperature=0)
    assert text(repetition_penalty=5e-324, temperature=0) == text(repetition_penalty=1e-6, temperature=0)
    server.answer(COMPLETIONS, {"prompt": "a", "top_k": 2**64 - 1, "seed": 2**64 - 1, "n": 2})


def test_models(client):
    assert [model.id for model in client.models.list()] == [client.models.retrieve(MODEL).id] == [MODEL]
    with pytest.raises(openai.NotFoundError, match="not served here"):
        client.models.retrieve("org/other")
    with pytest.raises(openai.NotFoundError) as caught:
        client.completions.create(model="other", prompt=PROMPT)
    assert (caught.value.code, caught.value.param) == ("model_not_found", "model")


def test_lm_eval_scores_and_generates_as_in_process(server, folder, alone, monkeypatch):
    from lm_eval.api.instance import Instance
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    harness = LocalCompletionsAPI(
        base_url=server.url + COMPLETIONS,
        model=MODEL,
        tokenizer=str(folder),
        tokenizer_backend="huggingface",
        batch_size=3,
        max_length=128,
        max_retries=1,
    )

    def instances(kind, arguments):
        return [Instance(kind, {}, each, index) for index, each in enumerate(arguments)]

    contexts = [f"Question {number}:" for number in range(12)]
    greedy = [each.text for each in alone.generate(contexts, params(1))]
    pairs = [(context, text) for context, text in zip(contexts, greedy, strict=True) if text and text.isascii()]
    pairs += [("Paris is in", " France"), ("é" * 30, " ünïcode"), ("a", "b" * 100)]
    scores, expected = harness.loglikelihood(instances("loglikelihood", pairs)), alone.score(pairs)
    assert [logprob for logprob, _ in scores] == close_to([each.logprob for each in expected])
    assert [is_greedy for _, is_greedy in scores] == [each.is_greedy for each in expected]
    assert {each.is_greedy for each in expected} == {True, False}

    asked = [(context, {"until": ["e", "\n"], "max_gen_toks": 20}) for context in contexts[:4]]
    expected = alone.generate(contexts[:4], params(20, end_strings=["e", "\n"]))
    assert harness.generate_until(instances("generate_until", asked)) == [each.text for each in expected]


def test_nemo_defaults(server, alone):
    answer = server.answer(GENERATE, {"sentences": [PROMPT, PROMPT], "random_seed": 2**40 + 1, "unknown": 1})
    expected = [
        alone.generate([PROMPT], params(64, do_sample=True, top_p=0.9, seed=2**40 + row))[0].text for row in (1, 2)
    ]
    assert answer["sentences"] == [PROMPT + text for text in expected]
    assert set(answer) == {"sentences", "tokens", "token_ids", "offsets", "logprob"}
    assert answer["logprob"] is None
    assert "['unknown']" in server.log


def test_nemo_rows_have_their_own_budgets_and_one_length(server, alone, plain_model):
    sentences = [PROMPT, "né", ""]
    body = {"sentences": sentences, "tokens_to_generate": 5, "greedy": True, "add_BOS": True, "top_k": 0.0}
    answer = server.answer(GENERATE, body | {"compute_logprob": True, "all_probs": True, "neighbors": 2})
    for row, sentence in enumerate(sentences):
        prompt = [BOS, *alone.tokenizer(sentence)["input_ids"]]
        tokens = prompt + plain_greedy(plain_model, prompt, 5)
        filler = 25 - len(tokens)
        table, logprobs = plain_logprobs(plain_model, tokens)
        assert answer["token_ids"][row] == tokens + [EOS] * filler
        assert answer["tokens"][row] == [alone.tokenizer.decode([token]) for token in answer["token_ids"][row]]
        assert (
            answer["offsets"][row] == [0, *itertools.accumulate(token > 4 for token in answer["token_ids"][row])][:-1]
        )
        assert answer["logprob"][row] == close_to(logprobs + [0.0] * filler)
        padded = torch.nn.functional.pad(table, (0, 0, 0, filler))
        torch.testing.assert_close(torch.tensor(answer["full_logprob"][row]), padded, atol=1e-4, rtol=0)
    assert server.answer(GENERATE, body | {"all_probs": True})["full_logprob"] == answer["full_logprob"]


def test_nemo_end_strings(server, alone, ends_early):
    def continuation(prompt, **keys):
        answer = server.answer(GENERATE, {"sentences": [prompt], "greedy": True, **keys})
        return answer["sentences"][0].removeprefix(prompt), answer["token_ids"][0][len(prompt) :]

    [whole] = alone.generate([PROMPT], params(64))
    end = inner_string(whole.text)
    text, tokens = continuation(PROMPT, end_strings=["<|endoftext|>", "fox", end])
    assert text == whole.text[: whole.text.index(end)] + end
    assert tokens == whole.token_ids[: len(tokens)] and alone.tokenizer.decode(tokens).endswith(end)
    assert continuation(PROMPT, end_strings=[end], min_tokens_to_generate=500) == (text, tokens)
    assert continuation(PROMPT, end_strings=[end[0] + "never"])[0] == whole.text
    assert continuation(PROMPT, end_strings=[""])[1] == whole.token_ids[:1]

    prompt, short = ends_early
    assert continuation(prompt, end_strings=[]) == continuation(prompt) == (short.text, short.token_ids)
    assert len(continuation(prompt, min_tokens_to_generate=12)[1]) >= 12


VALID = {COMPLETIONS: {"prompt": "a"}, CHAT: {"messages": MESSAGES}, GENERATE: {"sentences": ["a"]}}
BAD_VALUES = {
    GENERATE: {
        "sentences": [None, [], "text", [1], [[1]], [""], ["a"] * 129, ["a" * 129]],
        "tokens_to_generate": [0, True, 1.5, "3", 101, 10**30],
        "min_tokens_to_generate": [-1],
        "temperature": [0, 101, True, float("nan")],
        "top_k": [-1, 2.5, float("inf")],
        "top_p": [1.1],
        "repetition_penalty": [0.9],
        "greedy": [1, "true"],
        "end_strings": ["x", [1], ["x"] * 33, ["x" * 129]],
        "random_seed": [-1, 0.5, 2**64],
        "neighbors": [-1],
        "task_ids": [[0]],
    },
    COMPLETIONS: {
        "prompt": [
            [],
            [[]],
            5,
            [True],
            [1.0],
            [261],
            [-1],
            [10**30],
            [1, "a"],
            {},
            ["a"] * 129,
            "a" * 40_000,
        ],
        "max_tokens": [0, -1, True],
        "n": [0, 129, 1.5, 10**4000],
        "temperature": [-1, 2.1, float("nan")],
        "top_p": [2],
        "seed": [1.5, 2**64, -(2**63) - 1],
        "stop": ["", [""], 3, ["x"] * 33],
        "logprobs": [21, True],
        "stream": ["yes"],
        "stream_options": [1, {"include_usage": 1}],
        "min_tokens": [17],
        "best_of": [2],
        "num_beams": [2],
        "max_new_tokens": [0],
        "suffix": ["end"],
        "frequency_penalty": [2.5],
        "presence_penalty": [-3],
        "logit_bias": [{"5": 101}, {"5": True}, {"a": 1}, {"261": 1}, [1], dict.fromkeys(map(str, range(1025)), 1)],
        "stop_token_ids": [[261], [-1], [True], [5] * 1025],
        "bad_words": ["a", [""], ["a" * 129], ["a"] * 257],
        "prompt_logprobs": [-1, 21],
        "truncate_prompt_tokens": [0, -2, 129],
        "structured_outputs": [{"regex": "a", "choice": ["a"]}, {"choice": [1]}, {"json": 1}, {"structural_tag": "a"}],
        "guided_choice": [[], ["a"] * 10_001],
        "temprature": [0],
    },
    CHAT: {
        "messages": [
            [],
            ["hi"],
            [{"role": "user"}],
            [{"role": "user", "content": [{"type": "refusal", "refusal": "No"}]}],
            [{"role": "tool", "content": "x"}],
            [{"role": "user", "content": [{"type": "input_audio", "input_audio": {}}]}],
            [{"role": "assistant", "content": "", "tool_calls": [{"id": "1"}]}],
            [{"role": "user", "content": "a" * 128}],
            [{"role": "assistant", "tool_calls": [{"name": "f", "arguments": json.dumps({"\ud800": "a" * 5000})}]}],
        ],
        "max_completion_tokens": [0],
        "top_logprobs": [2],
        "tools": [[{"type": "function"}], [{"function": {"name": f"f{number}"}} for number in range(129)]],
        "tool_choice": ["required"],
        "verbosity": ["low"],
        "reasoning_effort": ["some"],
        "response_format": [{"type": "json_schema"}, {"type": "xml"}],
        "chat_template": ["{{ 1 }}"],
        "chat_template_kwargs": [[1], {"chat_template": "{{ 1 }}"}],
        "echo": [True],
    },
}


@pytest.mark.parametrize(("path", "key"), [(path, key) for path, keys in BAD_VALUES.items() for key in keys])
def test_a_bad_value_is_refused_by_name(server, path, key):
    for value in BAD_VALUES[path][key]:
        status, answer = server.ask(path, VALID[path] | {key: value})
        assert status == 400, value
        error = answer["error"]
        assert (error["param"], error["type"]) == (key, "invalid_request_error") and key in error["message"], value


def test_limits_that_depend_on_several_keys(server):
    def refusal(path, **keys):
        status, answer = server.ask(path, VALID[path] | keys)
        return status, answer["error"]["param"], answer["error"]["code"]

    for length, fits in ((100, 28), (1, 100)):  # by --max_length, and by --max_new_tokens
        body = {"prompt": [5] * length, "max_tokens": 101, "ignore_eos": True}
        assert server.answer(COMPLETIONS, body)["usage"]["completion_tokens"] == fits
    assert refusal(GENERATE, sentences=["a"] * 3, all_probs=True) == (400, "all_probs", None)
    assert refusal(CHAT, max_tokens=3, max_completion_tokens=4) == (400, "max_tokens", None)
    filling = [{"role": "user", "content": "a" * 125}]
    assert refusal(CHAT, messages=filling) == (400, "messages", "context_length_exceeded")


def test_a_huge_text_is_refused_on_its_beginning(server):
    text = "a" * 150_000
    for path, body in ((COMPLETIONS, {"prompt": text}), (CHAT, {"messages": [{"role": "user", "content": text}]})):
        assert "has more than 256 tokens" in server.ask(path, body)[1]["error"]["message"]


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"null", b"\xff", b'{"prompt": "\\ud800"}', b"[" * 50_000], ids=lambda body: body[:12]
)
def test_a_body_that_is_no_json_object_is_refused(server, body):
    for path in VALID:
        status, answer = server.ask(path, body)
        assert status == 400 and "JSON" in answer["error"]["message"]


def test_a_large_body_is_refused_with_or_without_a_stated_length(server):
    fits = json.dumps(VALID[COMPLETIONS]).encode().ljust(200_000)
    assert server.ask(COMPLETIONS, fits)[0] == server.ask(COMPLETIONS, iter([fits]))[0] == 200
    assert server.ask(COMPLETIONS, fits + b" ")[0] == server.ask(COMPLETIONS, iter([fits, b" "]))[0] == 413
    unsent = {"Authorization": f"Bearer {KEY}", "Content-Length": str(10**12)}
    assert server.ask(COMPLETIONS, b"", headers=unsent)[0] == 413


def test_unknown_routes_and_methods_get_the_same_error_shape(server):
    for expected, (status, answer) in ((404, server.ask("/docs")), (405, server.ask(GENERATE, {}, method="POST"))):
        assert status == expected and "PUT /generate" in answer["error"]["message"]


def test_the_key_guards_every_route_but_health(server):
    for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": KEY}, {"Authorization": "Bearer é"}):
        for path in (*VALID, "/v1/models", f"/v1/models/{MODEL}", "/metrics", "/other"):
            status, answer = server.ask(path, VALID.get(path), headers=headers)
            assert (status, answer["error"]["code"]) == (401, "invalid_api_key")
    assert server.ask("/health", headers={}) == (200, {"status": "ready"})
    with server.client("wrong") as client, pytest.raises(openai.AuthenticationError):
        client.models.list()


def test_metrics_count_tokens_and_their_latencies(server):
    server.await_idle()
    before = server.metrics()
    read_events(
        server.send(COMPLETIONS, {"prompt": "abc", "n": 2, "max_tokens": 5, "ignore_eos": True, "stream": True})
    )
    after = server.metrics()
    names = ("prompt_tokens_total", "generated_tokens_total", "first_token_seconds_count", "per_token_seconds_count")
    assert [after[name] - before[name] for name in names] == [6, 10, 2, 8]
    assert after["per_token_seconds_sum"] > before["per_token_seconds_sum"]
    assert (after["batch_size"], after["abandoned_requests_total"]) == (4, 0)


def test_metrics_come_in_the_format_that_the_scraper_accepts(server):
    for accepted in ("text/plain; version=0.0.4", "application/openmetrics-text; version=1.0.0"):
        connection = server.send("/metrics", headers={"Authorization": f"Bearer {KEY}", "Accept": accepted})
        assert connection.getresponse().getheader("content-type").startswith(accepted)
        connection.close()


def test_the_log_holds_no_key_no_prompt_and_no_traceback(server):
    server.answer(f"{COMPLETIONS}?api_key={KEY}", {"prompt": "a private matter"})
    server.ask(f"/{KEY}")
    server.await_idle()
    assert f"path={COMPLETIONS} client=key-1 status=200" in server.log
    assert not any(text in server.log for text in (KEY, "a private matter", PROMPT, "Traceback"))
